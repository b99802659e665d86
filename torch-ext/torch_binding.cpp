// Registration with torch. This is the only file that knows the operator namespace, TORCH_EXTENSION_NAME.
#include <stdexcept>
#include <string>

#include "binding/torch_abi.h"

#define STRINGIFY_EXPANDED(name) #name
#define STRINGIFY(name) STRINGIFY_EXPANDED(name)

namespace megablocks {
namespace {

constexpr uint64_t kAbiVersion = uint64_t{2} << 56 | uint64_t{10} << 48;  // torch 2.10

// Never freed: the operators live as long as the process.
struct Libraries {
  TorchLibraryHandle schemas, gpu_kernels, host_kernels;

  Libraries() {
    const char* name = STRINGIFY(TORCH_EXTENSION_NAME);
    // `cuda_library` has no kernel. Python looks for its name to learn that the CUDA operators are there.
    if (aoti_torch_library_init_fragment(name, __FILE__, __LINE__, &schemas) ||
        aoti_torch_library_init_impl(name, "CUDA", __FILE__, __LINE__, &gpu_kernels) ||
        aoti_torch_library_init_impl(name, "CompositeExplicitAutograd", __FILE__, __LINE__, &host_kernels) ||
        aoti_torch_library_def(schemas, "cuda_library() -> ()")) {
      throw std::runtime_error(std::string("could not open the operator namespace ") + name);
    }
  }
};

}  // namespace

bool register_operator(const std::string& schema, bool on_gpu, BoxedFunction function) {
  static const Libraries libraries;
  const std::string name = schema.substr(0, schema.find('('));
  if (aoti_torch_library_def(libraries.schemas, schema.c_str()) ||
      torch_library_impl(on_gpu ? libraries.gpu_kernels : libraries.host_kernels, name.c_str(), function, kAbiVersion)) {
    throw std::runtime_error("could not register " + schema);
  }
  return true;
}

}  // namespace megablocks

// The hub's builder supplies this header, and imports the library as a Python module.
#if __has_include("registration.h")
#include "registration.h"
REGISTER_EXTENSION(TORCH_EXTENSION_NAME)
#endif

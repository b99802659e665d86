// Turns a plain function into a torch operator:
//
//   void cuda_scale(const Tensor& x, const OptionalTensor& bias, double factor, const Tensor& out) { ... }
//   MEGABLOCKS_OPERATOR(cuda_scale, "Tensor x, Tensor? bias, float factor, Tensor! out");
//
// The function runs with its tensors' device current. A schema that disagrees with its parameters does not compile.
// A `std::tuple` stands for its members, as a parameter and as a result; the device of a tensor in one is not checked.
#pragma once

#include <cudaTypedefs.h>

#include <cstring>
#include <string_view>
#include <tuple>
#include <vector>

#include "binding/tensor.h"
#include "common/runtime.h"

#define MEGABLOCKS_OPERATOR(function, arguments) MEGABLOCKS_REGISTER(function, arguments, true)
// For a function that does not touch the GPU. Its tensors, if it has any, may lie anywhere.
#define MEGABLOCKS_HOST_OPERATOR(function, arguments) MEGABLOCKS_REGISTER(function, arguments, false)

#define MEGABLOCKS_REGISTER(function, arguments, on_gpu)                                                       \
  static_assert(::megablocks::boxing::matches(arguments, function), "the schema and the parameters disagree"); \
  [[maybe_unused]] static const bool function##_is_registered = ::megablocks::register_operator(               \
      #function "(" arguments ") -> (" + ::megablocks::boxing::result_of(function) + ")", on_gpu,              \
      ::megablocks::boxing::boxed<function, on_gpu>)

namespace megablocks::boxing {

// For each parameter type: how a schema spells it, and how it lies on the dispatcher's stack.
// `unbox` takes ownership of whatever the value points to.
template <class T>
struct Parameter {
  static_assert(std::is_same_v<T, int64_t> || std::is_same_v<T, double> || std::is_same_v<T, bool>);
  static constexpr std::string_view kType = std::is_same_v<T, bool> ? "bool" : std::is_integral_v<T> ? "int" : "float";
  static constexpr char kSuffix = ' ';
  static T unbox(StableIValue value) {
    T scalar;
    std::memcpy(&scalar, &value, sizeof(T));
    return scalar;
  }
};

template <>
struct Parameter<Tensor> {
  static constexpr std::string_view kType = "Tensor";
  static constexpr char kSuffix = ' ';
  static Tensor unbox(StableIValue value) { return Tensor(reinterpret_cast<AtenTensorHandle>(value)); }
};

template <class T>
struct Parameter<std::optional<T>> {
  static constexpr std::string_view kType = Parameter<T>::kType;
  static constexpr char kSuffix = '?';
  static std::optional<T> unbox(StableIValue value) {
    const std::unique_ptr<StableIValue> cell(reinterpret_cast<StableIValue*>(value));
    return cell ? std::optional<T>(Parameter<T>::unbox(*cell)) : std::nullopt;
  }
};

template <class T>
struct Parameter<std::vector<T>> {
  static constexpr std::string_view kType = Parameter<T>::kType;
  static constexpr char kSuffix = '[';
  static std::vector<T> unbox(StableIValue value) {
    const auto list = reinterpret_cast<StableListHandle>(value);
    size_t size;
    check_torch(torch_list_size(list, &size));
    std::vector<T> items;
    for (size_t i = 0; i < size; ++i) {
      check_torch(torch_list_get_item(list, i, &value));
      items.push_back(Parameter<T>::unbox(value));
    }
    check_torch(torch_delete_list(list));
    return items;
  }
};

// Takes a T from the stack.
template <class T>
T pop(Tag<T>, const StableIValue*& stack) {
  return Parameter<T>::unbox(*stack++);
}

template <class... Members>
std::tuple<Members...> pop(Tag<std::tuple<Members...>>, const StableIValue*& stack) {
  return {pop(Tag<Members>{}, stack)...};
}

// Consumes the next argument of a schema, and says whether it has type T. Marks of mutation are skipped.
template <class T>
constexpr bool consume(Tag<T>, std::string_view& schema) {
  const size_t start = schema.find_first_not_of(", ");
  if (start == schema.npos) return false;
  schema.remove_prefix(start);
  const std::string_view type = schema.substr(0, schema.find_first_of("(!?[ "));
  const char suffix = schema[schema.find_first_of("?[ ")];
  schema.remove_prefix(std::min(schema.find(','), schema.size()));
  return type == Parameter<T>::kType && suffix == Parameter<T>::kSuffix;
}

template <class... Members>
constexpr bool consume(Tag<std::tuple<Members...>>, std::string_view& schema) {
  return (consume(Tag<Members>{}, schema) && ...);
}

template <class Result, class... Parameters>
constexpr bool matches(std::string_view schema, Result (*)(Parameters...)) {
  return consume(Tag<std::tuple<std::decay_t<Parameters>...>>{}, schema) && schema.empty();
}

// For each result type: how a schema spells it, and how it goes onto the stack.
template <class T>
struct Result;

template <>
struct Result<void> {
  static std::string type() { return ""; }
};

template <>
struct Result<bool> {
  static std::string type() { return "bool"; }
  static void push(bool value, StableIValue*& stack) { *stack++ = value; }
};

template <>
struct Result<std::string> {
  static std::string type() { return "str"; }
  static void push(const std::string& text, StableIValue*& stack) {
    StringHandle handle;
    check_torch(torch_new_string_handle(text.data(), text.size(), &handle));
    *stack++ = reinterpret_cast<StableIValue>(handle);
  }
};

template <>
struct Result<OptionalTensor> {
  static std::string type() { return "Tensor?"; }
  static void push(OptionalTensor tensor, StableIValue*& stack) {
    *stack++ = tensor ? reinterpret_cast<StableIValue>(new StableIValue(StableIValue(tensor->release()))) : 0;
  }
};

template <class First, class... Others>
struct Result<std::tuple<First, Others...>> {
  static std::string type() { return (Result<First>::type() + ... + (", " + Result<Others>::type())); }
  static void push(std::tuple<First, Others...> members, StableIValue*& stack) {
    std::apply([&](auto&... each) { (Result<std::decay_t<decltype(each)>>::push(std::move(each), stack), ...); },
               members);
  }
};

template <class T, class... Parameters>
std::string result_of(T (*)(Parameters...)) {
  return Result<T>::type();
}

// Makes the device of the tensors shown to it current, and refuses a tensor that lies elsewhere.
class DeviceGuard {
 public:
  DeviceGuard() = default;
  DeviceGuard(const DeviceGuard&) = delete;
  ~DeviceGuard() {
    if (guard_) aoti_torch_delete_device_guard(guard_);
  }

  void show(const Tensor& tensor) {
    require(tensor.is_cuda() && (!guard_ || tensor.device() == device_), "expected all tensors on one CUDA device");
    if (guard_) return;
    device_ = tensor.device();
    check_torch(aoti_torch_create_device_guard(device_, &guard_));
    // Torch does nothing when the index is already right, which leaves autograd's thread with no context. A thread that
    // has one keeps it: it may be a green context.
    static const auto get_context = driver_function<PFN_cuCtxGetCurrent_v4000>("cuCtxGetCurrent");
    CUcontext context = nullptr;
    get_context(&context);
    if (!context) check_cuda(cudaSetDevice(device_), "cudaSetDevice");
  }
  void show(const OptionalTensor& tensor) {
    if (tensor) show(*tensor);
  }
  template <class NotATensor>
  void show(const NotATensor&) {}

 private:
  DeviceGuardHandle guard_ = nullptr;
  int device_ = -1;
};

template <class T, class... Parameters>
T call(T (*function)(Parameters...), const StableIValue* stack, bool on_gpu) {
  auto arguments = pop(Tag<std::tuple<std::decay_t<Parameters>...>>{}, stack);
  DeviceGuard guard;
  if (on_gpu) std::apply([&](const auto&... each) { (guard.show(each), ...); }, arguments);
  return std::apply(function, std::move(arguments));
}

template <auto kFunction, bool kOnGpu>
void boxed(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  using T = decltype(call(kFunction, stack, kOnGpu));
  if constexpr (std::is_void_v<T>) call(kFunction, stack, kOnGpu);
  else Result<T>::push(call(kFunction, stack, kOnGpu), stack);
}

}  // namespace megablocks::boxing

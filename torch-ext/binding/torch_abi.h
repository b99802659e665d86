// The part of libtorch's stable C ABI (2.10 and later) that we call. Declaring it here lets the library build
// without torch. The tests compile this file beside torch's own headers, which refuses a wrong prototype.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#pragma GCC visibility push(default)
extern "C" {

using AOTITorchError = int32_t;  // 0 is success
using StableIValue = uint64_t;
using AtenTensorHandle = struct AtenTensorOpaque*;
using DeviceGuardHandle = struct DeviceGuardOpaque*;
using StableListHandle = struct StableListOpaque*;
using StringHandle = struct StringOpaque*;
using TorchLibraryHandle = struct TorchLibraryOpaque*;

AOTITorchError aoti_torch_library_init_fragment(const char* ns, const char* file, uint32_t line, TorchLibraryHandle*);
AOTITorchError aoti_torch_library_init_impl(const char* ns, const char* key, const char* file, uint32_t line,
                                            TorchLibraryHandle*);
AOTITorchError aoti_torch_library_def(TorchLibraryHandle, const char* schema);
AOTITorchError torch_library_impl(TorchLibraryHandle, const char* name, void (*)(StableIValue*, uint64_t, uint64_t),
                                  uint64_t abi_version);

AOTITorchError aoti_torch_empty_strided(int64_t dims, const int64_t* sizes, const int64_t* strides, int32_t dtype,
                                        int32_t device_type, int32_t device_index, AtenTensorHandle*);
AOTITorchError aoti_torch_delete_tensor_object(AtenTensorHandle);
AOTITorchError aoti_torch_get_data_ptr(AtenTensorHandle, void**);
AOTITorchError aoti_torch_get_dim(AtenTensorHandle, int64_t*);
AOTITorchError aoti_torch_get_numel(AtenTensorHandle, int64_t*);
AOTITorchError aoti_torch_get_size(AtenTensorHandle, int64_t dim, int64_t*);
AOTITorchError aoti_torch_get_stride(AtenTensorHandle, int64_t dim, int64_t*);
AOTITorchError aoti_torch_is_contiguous(AtenTensorHandle, bool*);
AOTITorchError aoti_torch_get_dtype(AtenTensorHandle, int32_t*);
AOTITorchError aoti_torch_get_device_type(AtenTensorHandle, int32_t*);
AOTITorchError aoti_torch_get_device_index(AtenTensorHandle, int32_t*);

AOTITorchError torch_list_size(StableListHandle, size_t*);
AOTITorchError torch_list_get_item(StableListHandle, size_t index, StableIValue*);
AOTITorchError torch_delete_list(StableListHandle);
AOTITorchError torch_new_string_handle(const char* data, size_t length, StringHandle*);

int32_t aoti_torch_dtype_uint8();
int32_t aoti_torch_dtype_int8();
int32_t aoti_torch_dtype_int16();
int32_t aoti_torch_dtype_int32();
int32_t aoti_torch_dtype_int64();
int32_t aoti_torch_dtype_float16();
int32_t aoti_torch_dtype_bfloat16();
int32_t aoti_torch_dtype_float32();
int32_t aoti_torch_dtype_float64();
int32_t aoti_torch_dtype_float8_e4m3fn();
size_t aoti_torch_dtype_element_size(int32_t dtype);
int32_t aoti_torch_device_type_cuda();

AOTITorchError aoti_torch_create_device_guard(int32_t device_index, DeviceGuardHandle*);
AOTITorchError aoti_torch_delete_device_guard(DeviceGuardHandle);
// Weak: only a CUDA build of torch has these, and the library must load under any build.
__attribute__((weak)) AOTITorchError aoti_torch_get_current_cuda_stream(int32_t device_index, void**);
__attribute__((weak)) AOTITorchError aoti_torch_cuda_caching_allocator_raw_alloc(uint64_t bytes, void**);
__attribute__((weak)) AOTITorchError aoti_torch_cuda_caching_allocator_raw_delete(void*);

}  // extern "C"
#pragma GCC visibility pop

namespace megablocks {

using BoxedFunction = void (*)(StableIValue* stack, uint64_t inputs, uint64_t outputs);

// Defines an operator in `torch.ops.<namespace>`, with `function` as its kernel for CUDA tensors or for any.
bool register_operator(const std::string& schema, bool on_gpu, BoxedFunction function);

}  // namespace megablocks

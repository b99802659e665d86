// A torch tensor, as an operator's function sees it.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "binding/torch_abi.h"
#include "common/dtype.h"

namespace megablocks {

inline void check_torch(AOTITorchError status) {
  if (status != 0) throw std::runtime_error("megablocks: a call into libtorch failed");
}

class Tensor {
 public:
  // Takes over the handle.
  explicit Tensor(AtenTensorHandle handle) : handle_(handle) {}

  // `data<T>()` checks the dtype; `data()` is untyped.
  template <class T = void>
  T* data() const {
    if constexpr (!std::is_void_v<T>) visit<std::remove_const_t<T>>(dtype(), [](auto) {});
    return static_cast<T*>(get<void*>(aoti_torch_get_data_ptr));
  }

  int64_t dim() const { return get<int64_t>(aoti_torch_get_dim); }
  int64_t numel() const { return get<int64_t>(aoti_torch_get_numel); }
  // A negative `dim` counts from the end. Strides are in elements.
  int64_t size(int64_t dim) const { return get<int64_t>(aoti_torch_get_size, dim); }
  int64_t stride(int64_t dim) const { return get<int64_t>(aoti_torch_get_stride, dim); }
  bool is_contiguous() const { return get<bool>(aoti_torch_is_contiguous); }

  Dtype dtype() const {
    static const std::pair<int32_t, Dtype> kCodes[] = {
        {aoti_torch_dtype_bfloat16(), Dtype::kBFloat16}, {aoti_torch_dtype_int32(), Dtype::kInt32},
        {aoti_torch_dtype_float32(), Dtype::kFloat32},   {aoti_torch_dtype_float16(), Dtype::kFloat16},
        {aoti_torch_dtype_int64(), Dtype::kInt64},       {aoti_torch_dtype_uint8(), Dtype::kUInt8},
        {aoti_torch_dtype_int16(), Dtype::kInt16},       {aoti_torch_dtype_int8(), Dtype::kInt8},
        {aoti_torch_dtype_float64(), Dtype::kFloat64}};
    const int32_t code = get<int32_t>(aoti_torch_get_dtype);
    for (const auto& [known, dtype] : kCodes) {
      if (code == known) return dtype;
    }
    throw std::invalid_argument("megablocks: no kernel takes this dtype");
  }

  int element_size() const { return aoti_torch_dtype_element_size(get<int32_t>(aoti_torch_get_dtype)); }

  bool is_cuda() const { return get<int32_t>(aoti_torch_get_device_type) == aoti_torch_device_type_cuda(); }
  int device() const { return get<int32_t>(aoti_torch_get_device_index); }

  // Torch's current stream on this tensor's device.
  cudaStream_t stream() const {
    void* stream;
    check_torch(aoti_torch_get_current_cuda_stream(device(), &stream));
    return static_cast<cudaStream_t>(stream);
  }

  // Uninitialised and contiguous, with this tensor's shape, dtype and device. Nothing when memory has run out: only
  // Python can raise torch's own error for that.
  std::optional<Tensor> new_like() const {
    const int64_t dims = dim();
    std::vector<int64_t> numbers(2 * dims);
    int64_t *const sizes = numbers.data(), *const strides = sizes + dims;
    for (int64_t i = dims - 1, stride = 1; i >= 0; stride *= sizes[i--]) sizes[i] = size(i), strides[i] = stride;
    AtenTensorHandle handle;
    const AOTITorchError status = aoti_torch_empty_strided(dims, sizes, strides, get<int32_t>(aoti_torch_get_dtype),
                                                           get<int32_t>(aoti_torch_get_device_type), device(), &handle);
    return status ? std::nullopt : std::optional(Tensor(handle));
  }

  // Hands over the handle.
  AtenTensorHandle release() { return handle_.release(); }

 private:
  template <class Result, class Getter, class... Arguments>
  Result get(Getter getter, Arguments... arguments) const {
    Result result;
    check_torch(getter(handle_.get(), arguments..., &result));
    return result;
  }

  struct Release {
    void operator()(AtenTensorHandle handle) const { aoti_torch_delete_tensor_object(handle); }
  };
  std::unique_ptr<AtenTensorOpaque, Release> handle_;
};

using OptionalTensor = std::optional<Tensor>;

template <class T = void>
T* data_or_null(const OptionalTensor& tensor) {
  return tensor ? tensor->data<T>() : nullptr;
}

struct FreeScratch {
  void operator()(void* data) const { aoti_torch_cuda_caching_allocator_raw_delete(data); }
};
using Scratch = std::unique_ptr<void, FreeScratch>;

// From torch's allocator, for the current device and stream, without the cost of a tensor. Null if memory has run out.
inline Scratch new_scratch(int64_t bytes) {
  void* data;
  return Scratch(aoti_torch_cuda_caching_allocator_raw_alloc(bytes, &data) ? nullptr : data);
}

}  // namespace megablocks

// A torch tensor, as an operator's function sees it.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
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

// Torch's number for each `Dtype`.
inline const auto& dtype_codes() {
  constexpr int32_t kE8m0 = 44;  // the oldest ABI that we run on has no function for it
  static const std::array codes{aoti_torch_dtype_uint8(),    aoti_torch_dtype_int8(),    aoti_torch_dtype_int16(),
                                aoti_torch_dtype_int32(),    aoti_torch_dtype_int64(),   aoti_torch_dtype_float16(),
                                aoti_torch_dtype_bfloat16(), aoti_torch_dtype_float32(), aoti_torch_dtype_float64(),
                                aoti_torch_dtype_float8_e4m3fn(), kE8m0};
  return codes;
}

class Tensor {
 public:
  using Sizes = std::vector<int64_t>;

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
  bool is_aligned(int bytes) const { return reinterpret_cast<uintptr_t>(data()) % bytes == 0; }

  std::optional<Dtype> known_dtype() const {
    const auto found = std::find(dtype_codes().begin(), dtype_codes().end(), get<int32_t>(aoti_torch_get_dtype));
    return found == dtype_codes().end() ? std::nullopt : std::optional(Dtype(found - dtype_codes().begin()));
  }

  Dtype dtype() const {
    if (const auto known = known_dtype()) return *known;
    throw std::invalid_argument("megablocks: no kernel takes this dtype");
  }

  int element_size() const { return aoti_torch_dtype_element_size(get<int32_t>(aoti_torch_get_dtype)); }

  bool is_cuda() const { return device_type() == aoti_torch_device_type_cuda(); }
  int device() const { return get<int32_t>(aoti_torch_get_device_index); }
  bool lies_with(const Tensor& other) const {
    return device_type() == other.device_type() && device() == other.device();
  }

  // Torch's current stream on this tensor's device.
  cudaStream_t stream() const {
    void* stream;
    check_torch(aoti_torch_get_current_cuda_stream(device(), &stream));
    return static_cast<cudaStream_t>(stream);
  }

  // New, uninitialised tensors on this one's device. They throw `std::bad_alloc`.
  Tensor new_strided(const Sizes& sizes, const Sizes& strides, Dtype dtype) const {
    AtenTensorHandle handle;
    if (aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), dtype_codes()[int(dtype)], device_type(),
                                 device(), &handle))
      throw std::bad_alloc();
    return Tensor(handle);
  }

  Tensor new_empty(const Sizes& sizes, std::optional<Dtype> other_dtype = {}) const {
    Sizes strides(sizes.size(), 1);
    for (int i = int(sizes.size()) - 1; i > 0; --i) strides[i - 1] = strides[i] * sizes[i];
    return new_strided(sizes, strides, other_dtype ? *other_dtype : dtype());
  }

  Tensor new_like() const {
    Sizes sizes(dim());
    for (size_t i = 0; i < sizes.size(); ++i) sizes[i] = size(i);
    return new_empty(sizes);
  }

  // Hands over the handle.
  AtenTensorHandle release() { return handle_.release(); }

 private:
  int32_t device_type() const { return get<int32_t>(aoti_torch_get_device_type); }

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

inline bool is_one_of(std::optional<Dtype> dtype, std::initializer_list<Dtype> dtypes) {
  return std::count(dtypes.begin(), dtypes.end(), dtype);
}

}  // namespace megablocks

// Tensor maps, from which TMA learns the shape of an operand.
#pragma once

#include <cudaTypedefs.h>

#include <array>

#include "common/runtime.h"

namespace megablocks {

// A 3-D tensor, innermost dimension first. The strides of the other two are in bytes. Reads past an edge give zeros.
inline CUtensorMap tensor_map(const void* data, CUtensorMapDataType type, std::array<cuuint64_t, 3> sizes,
                              std::array<cuuint64_t, 2> strides, std::array<cuuint32_t, 3> box,
                              CUtensorMapSwizzle swizzle) {
  static const auto encode = driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  const cuuint32_t dense[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult status = encode(&map, type, 3, const_cast<void*>(data), sizes.data(), strides.data(), box.data(),
                                 dense, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                                 CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require(status == CUDA_SUCCESS, "TMA cannot describe an operand of this size, stride or alignment");
  return map;
}

}  // namespace megablocks

// The order in which the packed GEMM takes the columns of its rows, unless the weights are flipped.
//
// A lane unpacks eight neighbouring inputs, most cheaply as the pairs (i, i + 4), but wgmma expects other inputs of it.
// A dot product allows any order on which both sides agree, so the rows give way: within each 32 columns, place
// 8i + 2q + c holds input 8q + i + 4c. The weights stay as the checkpoint has them.
#pragma once

#include "packed/codecs.cuh"

namespace megablocks::packed {

// Called by a whole warp. Four neighbouring lanes hold 32 columns, and transpose their 4 x 4 pairs.
__device__ __forceinline__ uint4 shuffle_block(uint4 vector) {
  const auto swap = [](uint32_t& low, uint32_t& high, int distance) {
    const bool upper = threadIdx.x & distance;
    const uint32_t received = __shfl_xor_sync(kFullWarp, upper ? low : high, distance);
    low = upper ? received : low, high = upper ? high : received;
  };
  uint4 v = to_strided(vector);
  swap(v.x, v.z, 2), swap(v.y, v.w, 2);
  swap(v.x, v.y, 1), swap(v.z, v.w, 1);
  return v;
}

}  // namespace megablocks::packed

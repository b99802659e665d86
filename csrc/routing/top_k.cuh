// The largest of a warp's keys, one after another. Key `i * 32 + lane` is item i of its lane.
#pragma once

#include "common/numeric.cuh"

namespace megablocks {

// A float as an unsigned number that orders as `torch.sort` does: NaN is the largest, and the two zeros are equal.
using Key = unsigned;
constexpr Key kNoKey = 0;  // below every float's

__device__ inline Key to_key(float x) {
  const unsigned bits = __float_as_uint(__fadd_rn(x, 0.0f));  // makes -0 +0, and every NaN 0x7fffffff
  return bits ^ (int(bits) >> 31 | 0x80000000);
}

__device__ inline float from_key(Key key) { return __uint_as_float(key & 0x80000000 ? key ^ 0x80000000 : ~key); }

__device__ inline int lane_index() { return threadIdx.x % kWarpSize; }
__device__ inline int item_index(int item) { return item * kWarpSize + lane_index(); }

__device__ inline float warp_sum(float x) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) x += __shfl_xor_sync(kFullWarp, x, distance);
  return x;
}

// Lane k, for k < count, gets the index of the k-th largest key, and the others -1. The lowest index wins a tie.
// The chosen keys become kNoKey.
template <int kItems>
__device__ int take_top(Key (&keys)[kItems], int count) {
  int chosen = -1;
  for (int k = 0; k < count; ++k) {
    Key best = kNoKey;
#pragma unroll
    for (const Key key : keys) best = max(best, key);
    best = __reduce_max_sync(kFullWarp, best);
    int winner = INT32_MAX;
#pragma unroll
    for (int i = kItems - 1; i >= 0; --i) winner = keys[i] == best ? item_index(i) : winner;
    winner = __reduce_min_sync(kFullWarp, winner);
#pragma unroll
    for (int i = 0; i < kItems; ++i) keys[i] = item_index(i) == winner ? kNoKey : keys[i];
    if (lane_index() == k) chosen = winner;
  }
  return chosen;
}

}  // namespace megablocks

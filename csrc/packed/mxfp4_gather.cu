#include "packed/mxfp4_gather.h"

#include "packed/mxfp4.cuh"
#include "routing/counting_sort.cuh"

namespace megablocks::packed {
namespace {

// Four neighbouring lanes hold a block of 32 values. Vector b of the result is values b and b + 4 of each one's vector:
// a transposition of 4 x 4 words, which first swaps quarters and then single words.
__device__ uint4 shuffle_block(uint4 vector) {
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

// Copies the token of each lane that has a row. A token is read once for all the lanes that have it.
__device__ __noinline__ void copy_rows(const uint4* x, uint4* rows, int vectors, int token, int row) {
  constexpr int kLoads = 12;  // in flight
  const int lane = threadIdx.x % kWarpSize;
  for (unsigned waiting = __ballot_sync(kFullWarp, row >= 0); waiting;) {
    const int source = __shfl_sync(kFullWarp, token, __ffs(waiting) - 1);
    const unsigned sharing = waiting & __ballot_sync(kFullWarp, token == source);
    waiting &= ~sharing;
    for (int first = 0; first < vectors; first += kLoads * kWarpSize) {
      const auto column = [&](int i) { return first + i * kWarpSize + lane; };
      uint4 values[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) values[i] = x[int64_t{source} * vectors + min(column(i), vectors - 1)];
#pragma unroll
      for (uint4& value : values) value = shuffle_block(value);
      for (unsigned lanes = sharing; lanes; lanes &= lanes - 1) {
        uint4* const target = rows + int64_t{__shfl_sync(kFullWarp, row, __ffs(lanes) - 1)} * vectors;
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          if (column(i) < vectors) target[column(i)] = values[i];
        }
      }
    }
  }
}

__global__ void __launch_bounds__(counting_sort::kThreads, 1)
    sort_and_gather(const RowMap map, const counting_sort::Plan plan, const uint4* x, uint4* rows, int vectors) {
  counting_sort::sort<float>(map, plan, [&](int token, int row) { copy_rows(x, rows, vectors, token, row); });
}

}  // namespace

void row_map_and_gather(const RowMap& map, int* scratch, int64_t scratch_size, const void* x, void* rows, int hidden,
                        cudaStream_t stream) {
  // Runs as short as one slot, so that few rows still spread over many SMs.
  const auto [config, plan] = counting_sort::begin(map, 1, scratch, scratch_size, stream);
  launch(sort_and_gather, config, map, plan, static_cast<const uint4*>(x), static_cast<uint4*>(rows), hidden / 8);
}

}  // namespace megablocks::packed

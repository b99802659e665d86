// The packed GEMM's rows are gathered beforehand, so that TMA can load them, and shuffled on the way. Copies by
// cp.async, as the dense GEMM makes them, cost it a fifth of its speed.
#pragma once

#include "common/launch.cuh"
#include "common/numeric.cuh"
#include "grouped_gemm/problem.h"
#include "packed/shuffle.cuh"

namespace megablocks::packed {

inline constexpr int kGatherThreads = 256;

// A warp copies a row. `sources` may be null.
__global__ void __launch_bounds__(kGatherThreads)
    gather_rows(gemm::Matrix from, const int* sources, const int* live_rows, gemm::Matrix to, bool shuffle) {
  constexpr int kInFlight = 8;
  const int row = blockIdx.x * (kGatherThreads / kWarpSize) + threadIdx.x / kWarpSize;
  wait_for_previous_kernel();
  allow_next_kernel();
  if (row >= *live_rows) return;
  const int source = sources ? sources[row] : row;
  for (uint32_t start = 0; start < to.pitch; start += kInFlight * kWarpSize) {
    const uint32_t first = start + threadIdx.x % kWarpSize;
    uint4 vectors[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) vectors[i] = *from.at(source, min(first + i * kWarpSize, to.pitch - 1));
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (shuffle) vectors[i] = shuffle_block(vectors[i]);
      if (first + i * kWarpSize < to.pitch) __stcs(to.at(row, first + i * kWarpSize), vectors[i]);
    }
  }
}

}  // namespace megablocks::packed

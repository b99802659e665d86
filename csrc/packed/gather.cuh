// The packed GEMM's rows are gathered beforehand, so that TMA can load them, and shuffled on the way. Copies by
// cp.async, as the dense GEMM makes them, cost it a fifth of its speed.
#pragma once

#include "common/launch.cuh"
#include "common/numeric.cuh"
#include "grouped_gemm/problem.h"
#include "packed/shuffle.cuh"

namespace megablocks::packed {

inline constexpr int kGatherThreads = 256, kRowsInFlight = 4, kGatherRows = kRowsInFlight * kGatherThreads / kWarpSize;
inline constexpr int kGatherChunks = 2 * kWarpSize;

// A row of the grid copies 1 KB of every row, so that L2 serves a token's other K - 1 uses. `sources` may be null.
__global__ void __launch_bounds__(kGatherThreads)
    gather_rows(gemm::Matrix from, const int* sources, const int* live_rows, gemm::Matrix to, bool shuffle) {
  const int first = blockIdx.x * kGatherRows + threadIdx.x / kWarpSize * kRowsInFlight;
  wait_for_previous_kernel();
  allow_next_kernel();
  const int rows = *live_rows;
  if (first >= rows) return;
  for (uint32_t start = blockIdx.y * kGatherChunks; start < to.pitch; start += gridDim.y * kGatherChunks) {
    const auto chunk_of = [&](int i) { return start + i % 2 * kWarpSize + threadIdx.x % kWarpSize; };
    uint4 vectors[2 * kRowsInFlight];
#pragma unroll
    for (int i = 0; i < 2 * kRowsInFlight; ++i) {
      const int row = min(first + i / 2, rows - 1);
      vectors[i] = *from.at(sources ? sources[row] : row, min(chunk_of(i), to.pitch - 1));
    }
#pragma unroll
    for (int i = 0; i < 2 * kRowsInFlight; ++i) {
      if (shuffle) vectors[i] = shuffle_block(vectors[i]);
      if (first + i / 2 < rows && chunk_of(i) < to.pitch) __stcs(to.at(first + i / 2, chunk_of(i)), vectors[i]);
    }
  }
}

}  // namespace megablocks::packed

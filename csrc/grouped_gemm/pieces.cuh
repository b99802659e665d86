// Adding up the pieces of a long group's weight gradient.
#pragma once

#include "grouped_gemm/pipeline.cuh"

namespace megablocks::gemm {

// Called by a whole consumer warpgroup. True if its piece was the last to end: the accumulators then hold the total.
__device__ __forceinline__ bool join_pieces(const Pieces& pieces, const Tile& tile, int warp,
                                            float (&accumulators)[128]) {
  constexpr int kVectors = 32, kPlace = kTileM * kTileN / 4;
  const int group = warp / 4;
  float4* const first = pieces.sums + int64_t{tile.place()} * kPlace + 32 * kVectors * warp + ptx::thread_index() % 32;
  float4* const own = first + int64_t{tile.piece() * pieces.tiles} * kPlace;
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    const float* const d = accumulators + 4 * i;
    __stcg(own + 32 * i, float4{d[0], d[1], d[2], d[3]});
  }
  ptx::named_sync(1 + group, 128);
  const unsigned before =
      ptx::count_if(ptx::thread_index() % 128 == 0, pieces.arrivals + kBoxesA * tile.place() + group);
  if (!__shfl_sync(~0u, ptx::named_any(1 + group, 128, before == tile.pieces() - 1), 0)) return false;

#pragma unroll
  for (float& sum : accumulators) sum = 0.f;
#pragma unroll 1
  for (int piece = 0; piece < tile.pieces(); ++piece) {
    const float4* const terms = first + int64_t{piece * pieces.tiles} * kPlace;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const float4 term = __ldcg(terms + 32 * i);
      float* const d = accumulators + 4 * i;
      d[0] += term.x, d[1] += term.y, d[2] += term.z, d[3] += term.w;
    }
  }
  return true;
}

}  // namespace megablocks::gemm

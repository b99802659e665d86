// The sum over a tile's steps where both operands are FP8, and each step has scales of its own.
//
// There are no registers for a second accumulator. So the one is kept in units of the current step's scales, and is
// multiplied after each step by the factors of factors.h.
#pragma once

#include "grouped_gemm/reduction.cuh"

namespace megablocks::fp8 {

struct Reduction {
  static constexpr gemm::Form kForm = gemm::Form::kRowsKMajor;
  static constexpr bool kHasFactors = true, kMayHaveExtra = false;
  const gemm::Problem& problem;
  gemm::Shared shared;
  int warp;

  template <class Release>
  __device__ __forceinline__ void add(float (&accumulators)[128], gemm::Ring<gemm::kStages> ring,
                                      const gemm::Tile& tile, int step, Release&& release) const {
    if (step > 0) finish(accumulators, ring, tile, release);
    gemm::multiply_stage<__nv_fp8_e4m3, kForm>(accumulators, shared.a(ring.slot(), warp / 4), shared.b(ring.slot(), 0),
                                               tile.boxes, step > 0);
  }

  template <class Release>
  __device__ __forceinline__ void finish(float (&accumulators)[128], gemm::Ring<gemm::kStages> ring,
                                         const gemm::Tile& tile, Release&& release) const {
    const uint32_t factors = shared.factors(ring.previous_slot());
    const uint32_t row = factors + 16 + 4 * (tile.m % 4u + gemm::kWarpRows * warp + threadIdx.x % 32 / 4);
    const float rows[] = {ptx::load_shared(row), ptx::load_shared(row + 4 * 8)};
    const uint4 bits = ptx::load_shared16(factors);
    const float boxes[] = {__uint_as_float(bits.x), __uint_as_float(bits.y), __uint_as_float(bits.z),
                           __uint_as_float(bits.w)};
    ptx::wgmma_wait<0>();
    ptx::pin(accumulators);
    release(bits.x ^ __float_as_uint(rows[0]) ^ __float_as_uint(rows[1]));
#pragma unroll
    for (int i = 0; i < 128; ++i) accumulators[i] *= rows[i / 2 % 2] * boxes[i / 32];
  }
};

}  // namespace megablocks::fp8

// The drain of a bfloat16 pre-activation's gradient, whose tile is not a result and so need not be rounded like one.
//
// It passes through the slab as float16, which has three more bits than bfloat16. So that it fits that range, each row
// is in units of a power of two of its own.
#pragma once

#include "grouped_gemm/activation_epilogues.cuh"

namespace megablocks::gemm {

template <Gate kGate>
class ScaledDrain : public SlabDrain<__half, ActivationGrad<__nv_bfloat16, kGate, __half>> {
  using Base = SlabDrain<__half, ActivationGrad<__nv_bfloat16, kGate, __half>>;

 public:
  using Base::Base;

  __device__ void open(const Tile& tile) { Base::open(tile), boxes_ = tile.boxes; }

  __device__ void take(const float (&accumulators)[128]) {
    // The sum of a row's magnitudes bounds them, and takes half the cycles of their maximum.
    float sizes[2] = {};
#pragma unroll
    for (int box = 0; box < kBoxesB; ++box) {
      float of_box[2] = {};
#pragma unroll
      for (int i = 0; i < 32; ++i) of_box[i / 2 % 2] += fabsf(accumulators[32 * box + i]);
      if (box < boxes_) sizes[0] += of_box[0], sizes[1] += of_box[1];
    }
    // A lane has two rows, and shares them with three others. The unit is 2^-14 of their largest sum, rounded down.
    uint32_t exponents = __byte_perm(__float_as_uint(sizes[0]), __float_as_uint(sizes[1]), 0x7632) & 0x7f807f80;
#pragma unroll
    for (int distance = 1; distance < 4; distance *= 2)
      exponents = __vmaxu2(exponents, __shfl_xor_sync(~0u, exponents, distance));
    const uint32_t units = __vmaxu2(exponents, 15 * kOctave) - 14 * kOctave;
    const float2 factors = widen_pair<__nv_bfloat16>(254 * kOctave - units);

    float scaled[128];
#pragma unroll
    for (int i = 0; i < 128; ++i) scaled[i] = accumulators[i] * (i / 2 % 2 ? factors.y : factors.x);
    Base::take(scaled);
    const float2 of_rows = widen_pair<__nv_bfloat16>(__shfl_sync(~0u, units, 4 * (threadIdx.x % 8)));
    this->epilogue_.units = threadIdx.x & 8 ? of_rows.y : of_rows.x;
  }

 private:
  static constexpr uint32_t kOctave = 0x00800080;  // in each of two bfloat16 numbers

  int boxes_;  // the accumulators of the others hold anything
};

}  // namespace megablocks::gemm

// The epilogues that cast what they make, for the next product.
#pragma once

#include "fp8/blocks.cuh"
#include "grouped_gemm/activation_epilogues.cuh"

namespace megablocks::fp8 {

// A block's scale needs all 128 features of a row at once, so this slab's halves are 8 rows each: four boxes of 8
// lines.
struct WideSlab {
  static constexpr int kRows = gemm::kWarpRows;
  uint32_t base;

  __device__ static constexpr int pair(int half, int i) { return 2 * i + half; }
  __device__ static bool has_second(const gemm::Patch& patch, const gemm::Tile&) { return patch.rows > 8; }

  __device__ WideSlab(gemm::Shared shared, int warp) : base(shared.slab(warp)) {}
  __device__ uint32_t at(unsigned row, unsigned chunk) const {
    return base + 1024 * (chunk / 8) + gemm::swizzled(row, chunk % 8);
  }

  __device__ void fill(const uint32_t (&pairs)[32]) const {
    const unsigned lane = threadIdx.x % 32;
    const uint32_t first = at(lane % 8, lane / 8);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; ++i) ptx::store_matrices<false>((first ^ 64 * (i % 2)) + 1024 * (i / 2), pairs + 4 * i);
    __syncwarp();
  }
};

struct ActivateParams {
  gemm::Matrix preact;  // may have no data
  RowWriter activated;
  int chunks;  // in a row of `activated`, before the cast
  Activation activation;
};

// 16 lanes take a row, and a slice is one block of two rows. A lane has the gate and the up of eight features, if there
// is a gate; without one a row has two blocks.
template <Gate kGate>
struct Activate {
  using Params = ActivateParams;
  using Slab = WideSlab;
  static constexpr bool kGated = kGate != Gate::kNone, kInterleaved = kGate == Gate::kInterleaved;
  static constexpr int kBlocks = kGated ? 1 : 2, kSlices = 4 * kBlocks;
  static constexpr bool kTakesBias = true;
  const Params& p;

  __device__ void open(const gemm::Patch&) {}

  __device__ void run(const gemm::Patch& patch, const Slab& slab, unsigned slice) {
    const unsigned lane = threadIdx.x % 16 + 16 * (slice % kBlocks), row = slice / kBlocks * 2 + threadIdx.x / 16 % 2;
    const int m = patch.m + row, chunk = patch.block * 16 * kBlocks + lane;
    const bool real = int(row) < patch.rows && chunk < p.chunks;
    const unsigned first = kInterleaved ? 2 * lane : kGated ? lane + lane / 8 * 8 : lane;
    uint4 a = ptx::load_shared16(slab.at(row % 8, first)), b{};
    if constexpr (kGated) b = ptx::load_shared16(slab.at(row % 8, first + (kInterleaved ? 1 : 8)));
    uint4* const kept = p.preact.at(m, chunk << kInterleaved);
    gemm::store_if(real && p.preact.data, kept, a);
    gemm::store_if(kGated && real && p.preact.data, kept + (kInterleaved ? 1 : p.chunks), b);
    if constexpr (kInterleaved) gemm::deinterleave(a, b);
    p.activated.store(real, m, chunk, gemm::activate_vector<bfloat16, kGated>(p.activation, a, b));
  }
};

struct ActivationGradParams : gemm::ActivationGradParams {
  RowWriter cast;

  __device__ void also_store(bool real, int m, int chunk, uint4 vector) const { cast.store(real, m, chunk, vector); }
};

// A step is too short for the pre-activation to come from memory, so it is called into L2 a few slices before its load.
template <Gate kGate>
struct ActivationGrad : gemm::ActivationGrad<bfloat16, kGate, bfloat16, ActivationGradParams> {
  using Base = gemm::ActivationGrad<bfloat16, kGate, bfloat16, ActivationGradParams>;
  static constexpr int kAhead = 3;

  __device__ ActivationGrad(const ActivationGradParams& params) : Base{params} {}

  __device__ void open(const gemm::Patch& patch) {
    for (int slice = 1; slice < kAhead; ++slice) prefetch(patch, slice);
    Base::open(patch);
  }

  __device__ void run(const gemm::Patch& patch, const gemm::RowSlab& slab, unsigned slice) {
    prefetch(patch, slice + kAhead);
    Base::run(patch, slab, slice);
  }

  // Two lanes share a sector, so the even one asks for `a` and the odd one for `b`.
  __device__ void prefetch(const gemm::Patch& patch, unsigned slice) const {
    const auto [m, a, b, real_a, real_b] = this->place(patch, slice);
    const bool odd = threadIdx.x % 2;
    ptx::prefetch_l2_if(odd ? real_b : real_a, this->p.preact.at(m, odd ? b : a));
  }
};

}  // namespace megablocks::fp8

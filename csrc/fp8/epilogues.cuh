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

// 16 lanes take a row. A lane has the gate and the up of eight features; or without a gate, eight features of each of
// two blocks. A slice should not outlast a step, so two rows take two: to activate and to cast, or one for each block.
template <Gate kGate>
struct Activate {
  using Params = ActivateParams;
  using Slab = WideSlab;
  static constexpr int kSlices = 8;
  static constexpr bool kTakesBias = true;
  static constexpr bool kGated = kGate != Gate::kNone, kInterleaved = kGate == Gate::kInterleaved;
  const Params& p;
  uint4 activated{};

  __device__ void open(const gemm::Patch&) {}

  __device__ void run(const gemm::Patch& patch, const Slab& slab, unsigned slice) {
    const bool second = slice % 2;
    const unsigned lane = threadIdx.x % 16 + (kGated ? 0 : 16 * second), row = slice - second + threadIdx.x / 16 % 2;
    const int m = patch.m + row, chunk = patch.block * (kGated ? 16 : 32) + lane;
    const bool real = int(row) < patch.rows && chunk < p.chunks;
    if (!kGated || !second) {
      const unsigned first = kInterleaved ? 2 * lane : kGated ? lane + lane / 8 * 8 : lane;
      uint4 a = ptx::load_shared16(slab.at(row % 8, first)), b{};
      if constexpr (kGated) b = ptx::load_shared16(slab.at(row % 8, first + (kInterleaved ? 1 : 8)));
      uint4* const kept = p.preact.at(m, chunk << kInterleaved);
      gemm::store_if(real && p.preact.data, kept, a);
      gemm::store_if(kGated && real && p.preact.data, kept + (kInterleaved ? 1 : p.chunks), b);
      if constexpr (kInterleaved) gemm::deinterleave(a, b);
      activated = gemm::activate_vector<bfloat16, kGated>(p.activation, a, b);
    }
    if (!kGated || second) p.activated.store(real, m, chunk, activated);
  }
};

struct ActivationGradParams : gemm::ActivationGradParams {
  RowWriter cast;

  __device__ void also_store(bool real, int m, int chunk, uint4 vector) const { cast.store(real, m, chunk, vector); }
};

}  // namespace megablocks::fp8

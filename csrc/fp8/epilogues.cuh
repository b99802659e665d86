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

// A lane has the gate and the up of eight features; or without a gate, eight features of each of two blocks.
template <Gate kGate>
struct Activate {
  using Params = ActivateParams;
  using Slab = WideSlab;
  static constexpr int kSlices = 4;  // of 2 rows; 16 lanes take a row
  static constexpr bool kTakesBias = true;
  static constexpr bool kGated = kGate != Gate::kNone, kInterleaved = kGate == Gate::kInterleaved;
  const Params& p;

  __device__ void open(const gemm::Patch&) {}

  __device__ void run(const gemm::Patch& patch, const Slab& slab, unsigned slice) const {
    const unsigned lane = threadIdx.x % 16, row = 2 * slice + threadIdx.x / 16 % 2;
    const unsigned first = kInterleaved ? 2 * lane : kGated ? lane + lane / 8 * 8 : lane;
    uint4 a = ptx::load_shared16(slab.at(row % 8, first));
    uint4 b = ptx::load_shared16(slab.at(row % 8, first + (kInterleaved ? 1 : kGated ? 8 : 16)));
    const int m = patch.m + row, chunk = patch.block * (kGated ? 16 : 32) + lane;
    const bool real_a = int(row) < patch.rows && chunk < p.chunks, real_b = real_a && (kGated || chunk + 16 < p.chunks);
    if (p.preact.data) {
      uint4* const kept = p.preact.at(m, chunk << kInterleaved);
      gemm::store_if(real_a, kept, a);
      gemm::store_if(real_b, kept + (kInterleaved ? 1 : kGated ? p.chunks : 16), b);
    }
    if constexpr (kInterleaved) gemm::deinterleave(a, b);
#pragma unroll 1
    for (int i = 0; i < (kGated ? 1 : 2); ++i) {
      const uint4 activated = gemm::activate_vector<bfloat16, kGated>(p.activation, i ? b : a, b);
      p.activated.store(i ? real_b : real_a, m, chunk + 16 * i, activated);
    }
  }
};

struct ActivationGradParams : gemm::ActivationGradParams {
  RowWriter cast;

  __device__ void also_store(bool real, int m, int chunk, uint4 vector) const { cast.store(real, m, chunk, vector); }
};

}  // namespace megablocks::fp8

// The sum over a tile's steps where both operands are FP8, and each step has scales of its own.
//
// There are no registers for a second accumulator. So the one is kept in units of the current step's scales, and is
// multiplied after each step by the factors of factors.h.
#pragma once

#include "grouped_gemm/reduction.cuh"

namespace megablocks::fp8 {

// Left alone, the two warpgroups fall into step, and the tensor cores idle while both rescale. So they take turns: one
// may rescale and start a step only once the other has started its own. Each waits at a named barrier of its own.
class Turns {
 public:
  __device__ explicit Turns(int warpgroup) : own_(1 + warpgroup) {
    if (warpgroup == 1) ptx::named_arrive(other(), kThreads);
  }

  __device__ void take(const gemm::Tile& tile) const {
    if (has_both(tile)) ptx::named_sync(own_, kThreads);
  }
  __device__ void pass(const gemm::Tile& tile) const {
    if (has_both(tile)) ptx::named_arrive(other(), kThreads);
  }

 private:
  static constexpr int kThreads = 32 * gemm::kConsumerWarps;

  __device__ static bool has_both(const gemm::Tile& tile) { return tile.rows > gemm::kBox; }
  __device__ int other() const { return 3 - own_; }

  int own_;  // barrier 1 or 2, so these kernels cannot use `ColumnSlab` or `join_pieces`, which take the same two
};

class Reduction {
 public:
  static constexpr gemm::Form kForm = gemm::Form::kRowsKMajor;
  static constexpr bool kHasFactors = true, kMayHaveExtra = false;

  __device__ Reduction(const gemm::Problem&, gemm::Shared shared, int warp)
      : shared_(shared), warp_(warp), turns_(warp / 4) {}

  // ptxas waits at the top of a loop for the loads that its last round left in flight. `go_on` stands there, so that an
  // epilogue's loads have a whole step to arrive.
  template <class Release, class GoOn>
  __device__ __forceinline__ void add(float (&accumulators)[128], gemm::Ring<gemm::kStages>& ring,
                                      const gemm::Tile& tile, int steps, Release&& release, GoOn&& go_on) const {
    const auto multiply = [&](bool accumulate) {
      gemm::multiply_stage<__nv_fp8_e4m3, kForm>(accumulators, shared_.a(ring.slot(), warp_ / 4),
                                                 shared_.b(ring.slot(), 0), tile.boxes, accumulate);
      turns_.pass(tile);
    };
    ptx::wait(shared_.full(ring.slot()), ring.parity());
    turns_.take(tile);
    multiply(blockIdx.z);  // false; where ptxas can see that, it serialises every wgmma (C7511)
    for (int step = 0;;) {
      go_on(step);
      if (++step == steps) return;
      const Factors factors = load_factors(ring.previous_slot(), tile);
      ptx::wait(shared_.full(ring.slot()), ring.parity());
      turns_.take(tile);
      rescale(accumulators, factors, release);
      multiply(true);
    }
  }

  template <class Release>
  __device__ __forceinline__ void finish(float (&accumulators)[128], gemm::Ring<gemm::kStages> ring,
                                         const gemm::Tile& tile, Release&& release) const {
    rescale(accumulators, load_factors(ring.previous_slot(), tile), release);
  }

 private:
  struct Factors {
    float rows[2];  // this lane's two
    uint4 boxes;
  };

  __device__ Factors load_factors(int stage, const gemm::Tile& tile) const {
    const uint32_t factors = shared_.factors(stage);
    const uint32_t row = factors + 16 + 4 * (tile.m % 4u + gemm::kWarpRows * warp_ + threadIdx.x % 32 / 4);
    return {{ptx::load_shared(row), ptx::load_shared(row + 4 * 8)}, ptx::load_shared16(factors)};
  }

  // Waits for the step that is running, and releases its stage.
  template <class Release>
  __device__ __forceinline__ void rescale(float (&accumulators)[128], const Factors& factors, Release&& release) const {
    const auto& [rows, bits] = factors;
    const float boxes[] = {__uint_as_float(bits.x), __uint_as_float(bits.y), __uint_as_float(bits.z),
                           __uint_as_float(bits.w)};
    ptx::wgmma_wait<0>();
    ptx::pin(accumulators);
    release(bits.x ^ __float_as_uint(rows[0]) ^ __float_as_uint(rows[1]));
#pragma unroll
    for (int i = 0; i < 128; ++i) accumulators[i] *= rows[i / 2 % 2] * boxes[i / 32];
  }

  gemm::Shared shared_;
  int warp_;
  Turns turns_;
};

}  // namespace megablocks::fp8

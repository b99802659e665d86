// The sum over a tile's steps where both operands are FP8, and each step has scales of its own.
//
// There are no registers for a second accumulator. So the one is kept in units of the current step's scales: between
// two steps it is multiplied by old / new, while the other warpgroup has the tensor cores.
#pragma once

#include <cfloat>

#include "grouped_gemm/reduction.cuh"
#include "packed/scales.cuh"
#include "ptx/mbarrier.cuh"

namespace megablocks::fp8 {

// Each lane follows one run of scales: lanes 0 to 15 those of the warp's rows, and the others those of the four boxes.
class Reduction {
 public:
  static constexpr gemm::Form kForm = gemm::Form::kRowsKMajor;

  __device__ Reduction(const gemm::Problem& problem) : problem_(problem) {}

  __device__ void expect(const gemm::Tile& tile) {
    const gemm::StepScales& s = problem_.scales;
    const gemm::Shape& shape = problem_.shape;
    if (follows_row()) {
      const int warp = ptx::thread_index() / 32 - 4;
      const int row = tile.m + max(min(gemm::kWarpRows * warp + lane(), tile.rows - 1), 0);
      first_ = (problem_.gather.rows ? __ldg(problem_.gather.rows + row) : row) * shape.steps;
    } else {
      const int box = lane() % 4, part = shape.n.part(box);
      const int column = s.parts[part].first_output + min(shape.n.first(tile.block, box), shape.n.extent - 1);
      first_ = s.flipped ? s.scaling.index(tile.expert, 0, column) : s.scaling.index(tile.expert, column, 0);
    }
    load(0);
  }

  template <class Release>
  __device__ __forceinline__ void add(float (&accumulators)[128], uint32_t a, uint32_t b, const gemm::Tile& tile,
                                      int step, Release&& release) {
    const float old = scale_;
    if (step > 0) {
      turn();
      const Factors factors(__fdividef(old, scale_));
      ptx::wgmma_wait<0>();
      ptx::pin(accumulators);
      release();
      factors.apply(accumulators);
    }
    gemm::multiply_stage<__nv_fp8_e4m3, kForm>(accumulators, a, b, tile.boxes, step > 0);
    // The first step does not wait for its scales.
    if (step == 0) largest_ = 0.f, turn();
    load(min(step + 1, tile.steps - 1));
  }

  __device__ __forceinline__ void finish(float (&accumulators)[128]) const { Factors(scale_).apply(accumulators); }

 private:
  // The products of a lane's two rows' numbers with the four boxes'.
  struct Factors {
    float of[gemm::kBoxesB][2];

    __device__ __forceinline__ explicit Factors(float own) {
      const float rows[] = {__shfl_sync(~0u, own, lane() / 4), __shfl_sync(~0u, own, lane() / 4 + 8)};
#pragma unroll
      for (int box = 0; box < gemm::kBoxesB; ++box) {
        const float column = __shfl_sync(~0u, own, 16 + box);
        of[box][0] = rows[0] * column, of[box][1] = rows[1] * column;
      }
    }

    __device__ __forceinline__ void apply(float (&accumulators)[128]) const {
#pragma unroll
      for (int i = 0; i < 128; ++i) accumulators[i] *= of[i / 32][i / 2 % 2];
    }
  };

  __device__ static int lane() { return ptx::thread_index() % 32; }
  __device__ static bool follows_row() { return lane() < 16; }
  __device__ ScaleType type() const { return follows_row() ? ScaleType::kFloat32 : problem_.scales.scaling.type; }

  __device__ __forceinline__ void load(int step) {
    const gemm::StepScales& s = problem_.scales;
    const int k_part = step >= problem_.shape.part_steps, k = 128 * (step - k_part * problem_.shape.part_steps);
    const uint32_t along = s.flipped ? s.scaling.index(0, k, 0) : s.scaling.index(0, 0, k);
    const void* const of_weights = k_part | problem_.shape.n.part(lane()) ? s.parts[1].scales : s.parts[0].scales;
    next_ = load_scale(type(), follows_row() ? s.of_rows : of_weights, first_ + (follows_row() ? step : along));
  }

  // A scale far below the largest so far, such as that of a block of zeros, would make the sums overflow. It is raised
  // to 2^-45 of that one, which float32 could not tell from nothing either.
  __device__ __forceinline__ void turn() {
    const float scale = scale_value(type(), next_);
    largest_ = fmaxf(largest_, fabsf(scale));
    const float least = fmaxf(largest_ * 0x1p-45f, FLT_MIN);
    scale_ = fabsf(scale) < least ? least : scale;
  }

  const gemm::Problem& problem_;
  uint32_t first_ = 0, next_ = 0;  // the index of the first step's scale, and the bits of the next step's
  float scale_ = 1.f, largest_ = 0.f;
};

}  // namespace megablocks::fp8

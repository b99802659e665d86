#include "fp8/factors.h"

#include <cfloat>

#include "common/launch.cuh"
#include "fp8/fp8.h"
#include "packed/scales.cuh"

namespace megablocks::fp8 {
namespace {

constexpr int kThreads = 128, kInFlight = 8;

int64_t pitch_of(int64_t rows) { return round_up(rows, 4) + gemm::Factors::kRowsInStage; }
int64_t boxes_of(const gemm::Shape& shape) { return int64_t{gemm::kBoxesB} * shape.experts * shape.n.blocks(); }

// `load(step)` gives the bits of a scale.
template <class Load>
__device__ void follow(ScaleType type, int steps, Load&& load, float* out, int64_t stride) {
  float before = 0.f, least = FLT_MIN;
  for (int first = 0; first < steps; first += kInFlight) {
    uint32_t bits[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) bits[i] = load(min(first + i, steps - 1));
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      // A scale far below the largest so far, such as that of a block of zeros, would make the sums overflow. It is
      // raised to 2^-45 of that one, which float32 could not tell from nothing either.
      float scale = scale_value(type, bits[i]);
      least = fmaxf(least, fabsf(scale) * 0x1p-45f);
      if (fabsf(scale) < least) scale = least;
      if (first + i > 0 && first + i < steps) out[(first + i - 1) * stride] = __fdividef(before, scale);
      before = scale;
    }
  }
  out[(steps - 1) * stride] = before;
}

// A thread follows one box of the weights, or one row.
__global__ void __launch_bounds__(kThreads)
    tabulate(const gemm::Shape shape, const Rows x, const __grid_constant__ Weights weights, const gemm::Factors out,
             unsigned boxes) {
  const unsigned index = blockIdx.x * kThreads + threadIdx.x, box = index % gemm::kBoxesB;
  wait_for_previous_kernel();
  allow_next_kernel();
  if (index >= boxes) {
    const int row = index - boxes;
    if (row >= shape.offsets[shape.experts]) return;
    const float* const scales = x.scales + int64_t{x.gather ? x.gather[row] : row} * shape.steps;
    const auto load = [&](int step) { return __float_as_uint(scales[step]); };
    return follow(ScaleType::kFloat32, shape.steps, load, out.of_rows + row, out.pitch);
  }
  const unsigned column_of_tiles = index / gemm::kBoxesB, expert = column_of_tiles / shape.n.blocks();
  const int column = min(shape.n.first(column_of_tiles % shape.n.blocks(), box), shape.n.extent - 1);
  const Scaling& scaling = weights.scaling;
  const auto load = [&](int step) {
    const int k_part = step >= shape.part_steps, k = kBlock * (step - k_part * shape.part_steps);
    const Weights::Part& part = weights.parts[k_part | shape.n.part(box)];
    return load_scale(scaling.type, part.scales,
                      weights.flipped ? scaling.index(expert, k, column)
                                      : scaling.index(expert, part.first_output + column, k));
  };
  follow(scaling.type, shape.steps, load, out.of_boxes + int64_t{index - box} * shape.steps + box, gemm::kBoxesB);
}

}  // namespace

int64_t factors_bytes(const gemm::Shape& shape, int64_t rows) {
  return 4 * shape.steps * (pitch_of(rows) + boxes_of(shape));
}

gemm::Factors make_factors(const gemm::Shape& shape, const Rows& x, int64_t rows, const Weights& weights, void* memory,
                           cudaStream_t stream) {
  float* const of_rows = static_cast<float*>(memory);
  const gemm::Factors factors{of_rows, of_rows + shape.steps * pitch_of(rows), pitch_of(rows)};
  const unsigned blocks = ceil_div(boxes_of(shape) + rows, kThreads);
  launch(tabulate, {blocks, kThreads, 0, stream, Start::kEarly}, shape, x, weights, factors, boxes_of(shape));
  return factors;
}

}  // namespace megablocks::fp8

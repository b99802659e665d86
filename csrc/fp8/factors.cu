#include "fp8/factors.h"

#include <cfloat>

#include "common/launch.cuh"
#include "fp8/fp8.h"
#include "packed/scales.cuh"

namespace megablocks::fp8 {
namespace {

constexpr int kThreads = 256, kTeam = 4;  // a warp takes 8 runs of scales, and writes whole sectors

int64_t pitch_of(int64_t rows) { return round_up(rows, 4) + gemm::Factors::kRowsInStage; }
int64_t boxes_of(const gemm::Shape& shape) { return int64_t{gemm::kBoxesB} * shape.experts * shape.n.blocks(); }

// Called by a whole warp. The members of a team take every fourth step.
template <class Load>
__device__ void follow(bool real, int steps, Load&& scale_at, float* __restrict__ out, int64_t stride) {
  const int member = threadIdx.x % kWarpSize / 8;
  float largest = 0.f;
#pragma unroll 8
  for (int step = member; step < steps; step += kTeam) largest = fmaxf(largest, fabsf(scale_at(step)));
  for (int distance = 8; distance < kWarpSize; distance *= 2)
    largest = fmaxf(largest, __shfl_xor_sync(kFullWarp, largest, distance));

  // A scale far below the largest, such as that of a block of zeros, would make the sums overflow. It is raised to
  // 2^-30 of that one, which float32 could not tell from nothing either. A lower floor would cost small rows their
  // result: where both operands end in zeros, the last factor is the product of two floors, and must not underflow.
  const float least = fmaxf(largest * 0x1p-30f, FLT_MIN);
  const auto raised = [&](float scale) { return fabsf(scale) < least ? least : scale; };
#pragma unroll 4
  for (int step = member; step < steps; step += kTeam) {
    const float own = raised(scale_at(step)), next = raised(scale_at(min(step + 1, steps - 1)));
    if (real) out[step * stride] = step + 1 < steps ? __fdividef(own, next) : own;
  }
}

// A team follows one box of the weights, or one row. No warp has both.
template <ScaleType kType>
__global__ void __launch_bounds__(kThreads)
    tabulate(const gemm::Shape shape, const Rows x, const __grid_constant__ Weights weights, const gemm::Factors out,
             unsigned boxes) {
  const unsigned index = (blockIdx.x * kThreads + threadIdx.x) / kWarpSize * 8 + threadIdx.x % 8,
                 box = index % gemm::kBoxesB;
  wait_for_previous_kernel();
  allow_next_kernel();
  if (index >= round_up(boxes, 8)) {
    const int row = index - round_up(boxes, 8), rows = shape.offsets[shape.experts];
    if (row / 8 * 8 >= rows) return;
    const int source = row >= rows ? 0 : x.gather ? x.gather[row] : row;
    const auto scale_at = [&](int step) { return x.scales[int64_t{source} * shape.steps + step]; };
    return follow(row < rows, shape.steps, scale_at, out.of_rows + row, out.pitch);
  }
  const unsigned column_of_tiles = min(index, boxes - 1) / gemm::kBoxesB, expert = column_of_tiles / shape.n.blocks();
  const int column = min(shape.n.first(column_of_tiles % shape.n.blocks(), box), shape.n.extent - 1);
  const Scaling& scaling = weights.scaling;
  const Weights::Part& part = weights.parts[shape.n.part(box)];
  const auto scale_at = [&](int step) {
    const bool second = step >= shape.part_steps;
    const int k = kBlock * (step - second * shape.part_steps);
    const uint32_t at =
        weights.flipped ? scaling.index(expert, k, column) : scaling.index(expert, part.first_output + column, k);
    return scale_value(kType, load_scale(kType, second ? weights.parts[1].scales : part.scales, at));
  };
  follow(index < boxes, shape.steps, scale_at, out.of_boxes + int64_t{index - box} * shape.steps + box, gemm::kBoxesB);
}

}  // namespace

int64_t factors_bytes(const gemm::Shape& shape, int64_t rows) {
  return 4 * shape.steps * (pitch_of(rows) + boxes_of(shape));
}

gemm::Factors make_factors(const gemm::Shape& shape, const Rows& x, int64_t rows, const Weights& weights, void* memory,
                           cudaStream_t stream) {
  float* const of_rows = static_cast<float*>(memory);
  const gemm::Factors factors{of_rows, of_rows + shape.steps * pitch_of(rows), pitch_of(rows)};
  const unsigned blocks = ceil_div(round_up(boxes_of(shape), 8) + rows, kThreads / kTeam);
  constexpr decltype(&tabulate<ScaleType::kFloat32>) kByType[] = {
      tabulate<ScaleType::kFloat32>, tabulate<ScaleType::kBFloat16>, tabulate<ScaleType::kFloat16>,
      tabulate<ScaleType::kExponent>};
  launch(kByType[int(weights.scaling.type)], {blocks, kThreads, 0, stream, Start::kEarly}, shape, x, weights, factors,
         boxes_of(shape));
  return factors;
}

}  // namespace megablocks::fp8

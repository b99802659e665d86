#include "grouped_gemm/plan.h"

#include <algorithm>

#include "common/numeric.cuh"
#include "common/runtime.h"
#include "common/tensor_map.h"
#include "common/tickets.h"

namespace megablocks::gemm {
namespace {

constexpr int kLeastPiece = 32 * kBox;  // rows. Leaving its sums takes a piece about as long as five steps

constexpr int kRoundBytes = 12 << 20;  // stays in L2, either half of which keeps a copy

bool is_thin(Columns n) { return n.extent <= kBox && !n.paired; }

struct Axis {
  int64_t size, stride;
};

// A 3-D tensor of 16-bit values, moved in boxes of 64 columns.
CUtensorMap box_map(void* data, int64_t columns, Axis lines, Axis outer, cuuint32_t box_lines = kBox) {
  return tensor_map(data, CU_TENSOR_MAP_DATA_TYPE_UINT16,
                    {cuuint64_t(columns), cuuint64_t(lines.size), cuuint64_t(outer.size)},
                    {cuuint64_t(2 * lines.stride), cuuint64_t(2 * outer.stride)}, {kBox, box_lines, 1},
                    CU_TENSOR_MAP_SWIZZLE_128B);
}

CUtensorMap rows_map(const Rows& x) { return box_map(x.data, x.columns, {x.rows, x.pitch}, {1, x.pitch}); }

void map_parts(const Weights& weights, int experts, CUtensorMap (&maps)[2]) {
  for (int i = 0; i < weights.count; ++i) {
    const Weights::Part& part = weights.parts[i];
    const Axis outer{experts, part.expert_stride};
    maps[i] = weights.column_major ? box_map(part.values, weights.outputs, {weights.inputs, part.pitch}, outer)
                                   : box_map(part.values, weights.inputs, {weights.outputs, part.pitch}, outer);
  }
  if (weights.count == 1) maps[1] = maps[0];
}

// Line l of outer index r is row r + l. A box that starts at a negative line has zeros above row r, which is how a
// group's first step leaves out the rows of the group before.
CUtensorMap ragged_map(const Rows& x) { return box_map(x.data, x.columns, {kBox, x.pitch}, {x.rows, x.pitch}); }

// A store may not start at a negative line, but may run past the last. Here line l of outer index r is row
// r + l - kWarpRows, so the box at line kWarpRows - n of index m + n stores rows m to m + n and drops the others.
CUtensorMap ragged_store_map(const Rows& x) {
  void* const origin = static_cast<uint16_t*>(x.data) - kWarpRows * x.pitch;
  return box_map(origin, x.columns, {kWarpRows, x.pitch}, {x.rows + 1, x.pitch}, kWarpRows);
}

// The columns of `x` that belong to one of its `parts`.
Rows part_of(Rows x, int part, int parts) {
  x.columns /= parts;
  x.data = static_cast<uint16_t*>(x.data) + part % parts * x.columns;
  return x;
}

Plan start_plan(const Rows& x, const Groups& groups, Columns n, int64_t most_m_blocks, cudaStream_t stream) {
  Plan plan{};
  Problem& problem = plan.problem;
  if (x.gather) problem.gather = {matrix_of(x), x.gather, int(x.columns / 8)};
  problem.shape.offsets = groups.offsets;
  problem.shape.experts = groups.experts;
  problem.shape.n = n;
  problem.shape.rounds =
      x.gather && is_thin(n) ? std::min<int64_t>(ceil_div(2 * x.rows * x.columns, kRoundBytes), 32) : 1;
  problem.tickets = tickets_for(stream);
  const int64_t most_tiles = most_m_blocks * n.blocks() + groups.experts;
  require(most_tiles < 1 << 30, "grouped GEMM: expected a result of fewer than 2^30 tiles");
  plan.clusters = int(std::min<int64_t>(sm_budget() / 2, ceil_div(most_m_blocks * n.blocks(), 2)));
  return plan;
}

// Four warps of each tile that loads the same boxes take a strip of them.
Sums share_out(const GroupSums& sums, const Shape& shape) {
  const int warps = 4 * (sums.of_x ? shape.n.blocks() : ceil_div(shape.m, kTileM));
  int strip_chunks = 1;
  while (warps * strip_chunks < 8 * (sums.of_x ? kBoxesA : kBoxesB)) strip_chunks *= 2;
  return {static_cast<uint4*>(sums.out), sums.row_weights, sums.of_x, strip_chunks, 32 / strip_chunks};
}

}  // namespace

Plan plan_rows(const Product& product, Join join) {
  const auto& [dtype, x, weights, extra, groups, stream] = product;
  const bool paired = weights.count == 2 && join == Join::kPairedAlongN;
  const int64_t most_m_blocks = groups.rows / kTileM + std::min<int64_t>(groups.experts, groups.rows);
  Plan plan = start_plan(x, groups, {weights.outputs, paired}, most_m_blocks, stream);
  Problem& problem = plan.problem;
  Shape& shape = problem.shape;
  if (!x.gather) problem.a = rows_map(x);
  map_parts(weights, groups.experts, problem.b);
  shape.part_steps = int(ceil_div(weights.inputs, kBox));
  shape.steps = shape.base_steps = shape.part_steps * (paired ? 1 : weights.count);
  problem.part_columns = weights.inputs;
  if (extra.rows.data) {
    problem.extra_a = rows_map(extra.rows);
    map_parts(paired ? extra.weights.halves() : extra.weights, groups.experts, problem.extra_b);
    problem.extra_n_major = extra.weights.column_major;
    problem.extra_shallow = extra.rows.columns <= 16;
    shape.steps += int(ceil_div(extra.rows.columns, kBox));
  }
  return plan;
}

Plan plan_weight_grad(const Rows& x, const Rows& y, int parts, const Groups& groups, const GroupSums& sums,
                      cudaStream_t stream) {
  const Columns n{int(y.columns / parts), parts == 2};
  Plan plan = start_plan(x, groups, n, groups.experts * ceil_div(x.columns, kTileM), stream);
  Problem& problem = plan.problem;
  if (!x.gather) problem.a = ragged_map(x);
  for (int i = 0; i < 2; ++i) problem.b[i] = ragged_map(part_of(y, i, parts));
  problem.shape.m = int(x.columns);
  problem.sums = share_out(sums, problem.shape);

  // An SM's share of the work, in rows of one tile. It ignores the limit on SMs, which must not change any bits.
  const int tiles = round_up(ceil_div(x.columns, kTileM) * n.blocks(), 2);
  const int64_t share = groups.rows * tiles / sm_count(), least = std::max<int64_t>(share / 3, kLeastPiece);
  const int64_t longest = std::max(share + share / 8, 2 * least);
  problem.pieces = {nullptr, nullptr, tiles, int(longest), int(least)};
  // A gathered row is in a group once, as a rule. The sums over a group are not made in pieces.
  const bool has_enough_tiles = is_thin(n) && int64_t{groups.experts} * tiles >= sm_count();
  if (longest < std::min(x.rows, groups.rows) && !sums.out && !has_enough_tiles) {
    problem.shape.rounds = 1;
    plan.places = groups.rows / least * tiles;
    plan.clusters = std::max(plan.clusters, std::min(sm_budget(), plan.places) / 2);
  }
  return plan;
}

Destination destination_of(const Rows& out, Columns n) {
  Destination destination{{}, n, true};
  const int parts = out.data ? 1 + n.paired : 0;
  for (int i = 0; i < parts; ++i) destination.parts[i] = ragged_store_map(part_of(out, i, parts));
  return destination;
}

Destination destination_of(const Weights& out, int experts) {
  Destination destination{{}, {out.inputs, out.count == 2}, false};
  for (int i = 0; i < out.count; ++i) {
    const Weights::Part& part = out.parts[i];
    const Axis outer{experts, part.expert_stride};
    destination.parts[i] = out.column_major
                               ? box_map(part.values, out.outputs, {out.inputs, part.pitch}, outer)
                               : box_map(part.values, out.inputs, {out.outputs, part.pitch}, outer, kWarpRows);
  }
  return destination;
}

}  // namespace megablocks::gemm

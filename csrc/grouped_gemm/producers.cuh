// The four warps that feed the consumers: a scheduler, a TMA loader, and two that gather A.
#pragma once

#include "grouped_gemm/pipeline.cuh"
#include "grouped_gemm/schedule.cuh"

namespace megablocks::gemm {

// A cluster takes its next pair of tiles this many steps before it needs them: early enough to hide the atomic, and
// late enough that the work goes to whoever is about to be free.
inline constexpr int kLookahead = 6;

// One warp in the cluster's first CTA.
template <Form kForm>
__device__ void deal_tiles(const Problem& problem, Shared shared) {
  const int lane = threadIdx.x % 32, clusters = gridDim.x / kClusterSize;
  unsigned* const tickets = problem.tickets;
  Schedule<kForm> schedule(problem.shape, problem.pieces);
  Mailbox mailbox(shared);
  for (int pair = blockIdx.x / kClusterSize, round = 0;; ++round) {
    Tile first = schedule.find(2 * pair), second = schedule.find(2 * pair + 1);
    if (second.expert < 0) second = first, second.rows = 0;
    first.shared = second.shared = first.expert == second.expert && first.block == second.block;
    if (lane == 1) first = second;
    if (lane < kClusterSize) mailbox.post(first, lane);
    if (second.expert < 0) break;
    ptx::wait(shared.hungry(), round % 2);
    if (lane == 0) pair = clusters + (tickets ? atomicAdd(tickets, 1) : pair);
    pair = __shfl_sync(~0u, pair, 0);
  }
  // The last cluster to finish leaves both counters at zero for the next launch.
  if (lane == 0 && tickets && atomicInc(tickets + 1, clusters - 1) == clusters - 1) *tickets = 0;
}

// The same address in every lane. Behind a shuffle, ptxas cannot work it out anew for each use.
__device__ inline const CUtensorMap* worked_out(const CUtensorMap* map) {
  return reinterpret_cast<const CUtensorMap*>(__shfl_sync(~0u, uint64_t(map), 0));
}

// One warp. Its instructions lie between a stage's release and its next load, where they add to memory's latency. So
// the whole warp runs them, which keeps their values in uniform registers, and a step has little to work out.
//
// When the cluster shares B, each CTA fetches every other box for both.
template <class Reduction>
__device__ void load_by_tma(const Problem& problem, Shared shared) {
  constexpr Form kForm = Reduction::kForm;
  constexpr bool kWeightGrad = kForm == Form::kWeightGrad, kHasFactors = Reduction::kHasFactors;
  const Shape& shape = problem.shape;
  const int rank = ptx::cluster_rank();
  Mailbox mailbox(shared);
  Ring<kStages> ring;
  for (Tile tile; mailbox.receive(tile);) {
    const uint32_t hungry_at = ring.count + max(0, tile.steps - kLookahead);
    const float *of_rows = problem.factors.of_rows + (tile.m & -4), *of_boxes = problem.factors.of_boxes;
    if (kHasFactors) of_boxes += (tile.expert * shape.n.blocks() + tile.block) * int64_t{tile.steps} * kBoxesB;

    // The steps through one part of the weights, or an adapter's. `a` is null where it is gathered.
    const auto load_steps = [&](const CUtensorMap* a, int first_column, const CUtensorMap* b, bool n_major, int steps) {
      const int boxes_a = a ? (tile.rows + kBox - 1) / kBox : 0;
      const CUtensorMap* const maps[] = {worked_out(b + shape.n.part(rank)), worked_out(b + shape.n.part(rank ^ 1))};
      const int bytes = (boxes_a + tile.boxes) * kBoxBytes + kHasFactors * Shared::kFactorBytes;
#pragma unroll 1
      for (int k = 0; k < steps * kBox; k += kBox, ++ring) {
        // Weight gradient: the maps are ragged, [row, line, column] with one stride for rows and lines, so a negative
        // line is out of bounds and reads as zero.
        const int stage = ring.slot(), line = k == 0 ? -tile.skip : 0, row = tile.k + k - tile.skip - line;
        const uint32_t full = shared.full(stage);
        const auto load_b = [&](int side, auto load) {  // side 0 is this CTA's boxes
#pragma unroll
          for (int i = 0; i < kBoxesB / 2; ++i) {
            const int box = 2 * i + (rank ^ side), n = shape.n.first(tile.block, box);
            const int3 at = kWeightGrad ? int3{n, line, row} : int3{n_major ? n : k, n_major ? k : n, tile.expert};
            if (box < tile.boxes) load(shared.b(stage, box), maps[side], at, full);
          }
        };

        ptx::wait(shared.empty(stage), ring.parity() ^ 1);
        if (ptx::elect_one()) {
          ptx::arrive_expecting(full, bytes);
          if (tile.shared) load_b(0, ptx::tma_load_both);
          else load_b(0, ptx::tma_load), load_b(1, ptx::tma_load);
#pragma unroll
          for (int box = 0; box < kBoxesA; ++box) {
            const int m = tile.m + box * kBox;
            const int3 at = kWeightGrad ? int3{m, line, row} : int3{first_column + k, m, 0};
            if (box < boxes_a) ptx::tma_load(shared.a(stage, box), a, at, full);
          }
          if constexpr (kHasFactors) {
            ptx::bulk_load(shared.factors(stage), of_boxes, 16, full);
            ptx::bulk_load(shared.factors(stage) + 16, of_rows, Shared::kFactorBytes - 16, full);
          }
          if (rank == 0 && ring.count == hungry_at) ptx::arrive(shared.hungry());
        }
        if (kHasFactors) of_boxes += kBoxesB, of_rows += problem.factors.pitch;
      }
    };
    const CUtensorMap* const a = problem.gather.rows ? nullptr : &problem.a;
    if constexpr (kWeightGrad) {
      load_steps(a, 0, problem.b, true, tile.steps);
    } else {
#pragma unroll 1
      for (int part = 0; part * shape.part_steps < shape.base_steps; ++part)
        load_steps(a, part * problem.part_columns, problem.b + part, kForm == Form::kRowsNMajor, shape.part_steps);
    }
    if constexpr (Reduction::kMayHaveExtra)
      load_steps(&problem.extra_a, 0, problem.extra_b, problem.extra_n_major, tile.steps - shape.base_steps);
  }
}

// One warp for each box of A. A line of the box is a row of the operand: in the row forms the same 64 rows for a whole
// tile, in the weight gradient 64 new ones at each step. Eight lanes copy a line, so a lane serves every fourth.
template <Form kForm>
__device__ void load_by_gather(const Problem& problem, Shared shared, int box) {
  constexpr bool kNewRows = kForm == Form::kWeightGrad;
  const Gather& gather = problem.gather;
  const int lane = threadIdx.x % 32, first_line = lane / 8, chunk = lane % 8;
  Mailbox mailbox(shared);
  Ring<kStages> ring;
  // A stage is announced one step late, when its copies have landed and can be fenced for wgmma.
  const auto announce_previous = [&] {
    ptx::commit_cp_async();
    ptx::wait_for_cp_async<1>();
    ptx::fence_async_proxy();
    __syncwarp();
    if (ring.count > 0 && lane == 0) ptx::arrive(shared.full(ring.previous_slot()));
  };

  for (Tile tile; mailbox.receive(tile);) {
    const int m = tile.m + box * kBox, rows = tile.rows - box * kBox;
    const int begin = kNewRows ? tile.k : m, end = begin + (kNewRows ? tile.steps * kBox - tile.skip : rows);
    const auto source_of = [&](int row) { return row >= begin && row < end ? __ldg(gather.rows + row) : 0; };

    int row = begin + lane - (kNewRows ? tile.skip : 0);
    uint32_t low = source_of(row), high = source_of(row + 32);
    uint32_t sources[16];  // where this lane's lines start, in chunks
    const int steps = kNewRows ? tile.steps : problem.shape.base_steps;
    for (int step = 0; step < steps; ++step, ++ring) {
      if (kNewRows || step == 0) {
        low *= gather.source.pitch, high *= gather.source.pitch;
#pragma unroll
        for (int i = 0; i < 16; ++i) sources[i] = __shfl_sync(~0u, i < 8 ? low : high, first_line + 4 * (i % 8));
      }
      if (kNewRows) row += kBox, low = source_of(row), high = source_of(row + 32);
      const int column = chunk + (kNewRows ? m : problem.column_of(step)) / 8;
      // Lines before this one (weight gradient) or from it on (row forms) are zeros.
      int edge = (kNewRows ? (step == 0 ? tile.skip : 0) : rows) - first_line;
      if (column >= gather.chunks) edge = kNewRows ? kBox : 0;

      const uint32_t lines = shared.a(ring.slot(), box) + 128 * first_line;
      ptx::wait(shared.empty(ring.slot()), ring.parity() ^ 1);
      if (rows > 0) {
        // Each address is made just before its copy, which spreads the copies over the step. With the addresses ready
        // beforehand they leave in one burst, and that stalls the tensor cores for a tenth of the time.
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          const uint32_t destination = lines + 16 * (chunk ^ (first_line + 4 * (i % 2))) + 512 * i;
          ptx::cp_async(destination, gather.source.data + column + sources[i], (4 * i < edge) == kNewRows);
        }
      }
      announce_previous();
    }
    for (int step = steps; step < tile.steps; ++step, ++ring) {  // an adapter's rows come by TMA
      ptx::wait(shared.empty(ring.slot()), ring.parity() ^ 1);
      announce_previous();
    }
  }
  announce_previous();
}

}  // namespace megablocks::gemm

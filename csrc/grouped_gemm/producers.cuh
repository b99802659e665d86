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

// One thread. When the cluster shares B, each CTA fetches every other box for both.
template <class Reduction>
__device__ void load_by_tma(const Problem& problem, Shared shared) {
  constexpr Form kForm = Reduction::kForm;
  constexpr bool kHasFactors = Reduction::kHasFactors, kMayHaveExtra = Reduction::kMayHaveExtra;
  const Shape& shape = problem.shape;
  const int rank = ptx::cluster_rank();
  Mailbox mailbox(shared);
  Ring<kStages> ring;
  for (Tile tile; mailbox.receive(tile);) {
    const auto load_step = [&](int step, auto extra) {
      const bool n_major = extra ? problem.extra_n_major : kForm == Form::kRowsNMajor;
      const int stage = ring.slot(), boxes_a = problem.gather.rows && !extra ? 0 : (tile.rows + kBox - 1) / kBox;
      const uint32_t full = shared.full(stage);

      // Row forms: the part of the weights, and the place in it. Weight gradient: the maps are ragged, [row, line,
      // column] with one stride for rows and lines, so a negative line is out of bounds and reads as zero.
      const int k_part = kForm != Form::kWeightGrad && step >= shape.part_steps && !extra;
      const int k = (step - (extra ? shape.base_steps : k_part * shape.part_steps)) * kBox;
      const int line = step == 0 ? -tile.skip : 0, row = tile.k + k - tile.skip - line;

      ptx::wait(shared.empty(stage), ring.parity() ^ 1);
      ptx::arrive_expecting(full, (boxes_a + tile.boxes) * kBoxBytes + kHasFactors * Shared::kFactorBytes);
      if constexpr (kHasFactors) {
        const auto& [of_rows, of_boxes, pitch] = problem.factors;
        const int64_t boxes = (tile.expert * shape.n.blocks() + tile.block) * int64_t{tile.steps} + step;
        ptx::bulk_load(shared.factors(stage), of_boxes + kBoxesB * boxes, 16, full);
        ptx::bulk_load(shared.factors(stage) + 16, of_rows + step * pitch + (tile.m & -4), Shared::kFactorBytes - 16,
                       full);
      }
#pragma unroll
      for (int box = 0; box < kBoxesB; ++box) {
        if (box >= tile.boxes) break;
        const CUtensorMap* map = (extra ? problem.extra_b : problem.b) + (k_part | shape.n.part(box));
        const int n = shape.n.first(tile.block, box);
        const int3 at = kForm == Form::kWeightGrad ? int3{n, line, row}
                        : n_major                  ? int3{n, k, tile.expert}
                                                   : int3{k, n, tile.expert};
        if (!tile.shared) {
          ptx::tma_load(shared.b(stage, box), map, at, full);
        } else if (box % kClusterSize == rank) {
          ptx::tma_load_both(shared.b(stage, box), map, at, full);
        }
      }
#pragma unroll
      for (int box = 0; box < kBoxesA; ++box) {
        if (box >= boxes_a) break;
        const int m = tile.m + box * kBox;
        const int column = extra ? k : problem.column_of(step);
        const int3 at = kForm == Form::kWeightGrad ? int3{m, line, row} : int3{column, m, 0};
        ptx::tma_load(shared.a(stage, box), extra ? &problem.extra_a : &problem.a, at, full);
      }
      if (rank == 0 && step == max(0, tile.steps - kLookahead)) ptx::arrive(shared.hungry());
      ++ring;
    };
    // In two loops, since this thread's instructions lie between a stage's release and its next load.
    int step = 0;
    for (; step < (kMayHaveExtra ? shape.base_steps : tile.steps); ++step) load_step(step, std::false_type{});
    for (; kMayHaveExtra && step < tile.steps; ++step) load_step(step, std::true_type{});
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

// The grouped GEMM: one persistent kernel, in clusters of two CTAs. docs/kernels.md has the picture.
//
// Warpgroup 0 produces (producers.cuh). Warpgroups 1 and 2 consume: each multiplies 64 rows of the tile, and between
// the steps of that reduction drains the tile before (drain.cuh).
#pragma once

#include "common/launch.cuh"
#include "grouped_gemm/drain.cuh"
#include "grouped_gemm/operand_sums.cuh"
#include "grouped_gemm/pieces.cuh"
#include "grouped_gemm/producers.cuh"
#include "grouped_gemm/reduction.cuh"

namespace megablocks::gemm {

inline constexpr int kThreads = 128 + 32 * kConsumerWarps;
inline constexpr int kProducerRegisters = 56, kConsumerRegisters = 224;
static_assert(128 * kProducerRegisters + 32 * kConsumerWarps * kConsumerRegisters <= 65536);

// A tile's bias. It is loaded as the tile starts, a pair of each box to a lane: at the end L2 would take too long.
template <class T>
struct Bias {
  uint32_t held[kBoxesB];
  uint32_t pairs[32];  // of this thread's 64 columns, in the registers that the drain has just finished with

  __device__ void load(const T* bias, const Columns& n, const Tile& tile) {
#pragma unroll
    for (int box = 0; box < kBoxesB; ++box) {
      const int column = n.first(tile.block, box) + 2 * (threadIdx.x % 32);
      const T* const row = bias + (int64_t{tile.expert << n.paired} + n.part(box)) * n.extent;
      held[box] = column < n.extent ? __ldg(reinterpret_cast<const uint32_t*>(row + column)) : 0;
    }
  }

  __device__ void spread() {
#pragma unroll
    for (int i = 0; i < 32; ++i) pairs[i] = __shfl_sync(~0u, held[i / 8], 4 * (i % 8) + threadIdx.x % 4);
  }

  __device__ void add_to(float (&accumulators)[128]) const {
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const float2 pair = widen_pair<T>(pairs[i]);
      float* const d = accumulators + 4 * i;
      d[0] += pair.x, d[1] += pair.y, d[2] += pair.x, d[3] += pair.y;
    }
  }
};

template <class T, class Reduction, class Drain>
__device__ void consume(const Problem& problem, const T* bias, const typename Drain::Params& params, Shared shared,
                        int warp) {
  constexpr Form kForm = Reduction::kForm;
  const int lane = threadIdx.x % 32, box = warp / 4;
  const uint32_t empty = ptx::in_cta(shared.empty(0), lane % kClusterSize);
  const auto release = [&](int stage, uint32_t loaded = 0) {
    if (lane < kClusterSize) ptx::arrive_after(loaded, empty + 8 * stage);
  };
  const bool biased = kForm != Form::kWeightGrad && Drain::kTakesBias && bias;
  Mailbox mailbox(shared);
  Ring<kStages> ring;
  const auto release_previous = [&](uint32_t loaded = 0) { release(ring.previous_slot(), loaded); };
  const Reduction reduction{problem, shared, warp};
  Drain drain(params, shared, warp);
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 9
  float accumulators[128] = {};  // no wgmma reads these zeros, but without them this ptxas serialises all (C7515)
#else
  float accumulators[128];
#endif

  Tile tile;
  for (bool more = mailbox.receive(tile);;) {
    if (!more || tile.rows <= box * kBox) {
      // No rows for this warpgroup, so the other has the tensor cores to itself. The last tile ends here too.
      const int steps = more ? tile.steps : 1;
      for (int step = 0; step < steps; ++step, ++ring) {
        if (more) ptx::wait(shared.full(ring.slot()), ring.parity()), release(ring.slot());
        drain.advance(steps);
      }
      if (!more) return ptx::wait_for_tma_stores();
      more = mailbox.receive(tile);
      continue;
    }

    OperandSums<T> sums(problem, tile, warp);
    Bias<T> tile_bias;
    if (biased) tile_bias.load(bias, problem.shape.n, tile);
    drain.begin(tile);
    const int steps = Reduction::kMayHaveExtra ? problem.shape.base_steps : tile.steps;
    reduction.add(accumulators, ring, tile, steps, release_previous, [&](int step) {
      if constexpr (kForm == Form::kWeightGrad) sums.add(shared, ring.slot(), step);
      ++ring;
      drain.advance(steps);
    });
    if constexpr (kForm == Form::kWeightGrad) sums.store();

    // The tensor cores idle from the wait to the next tile's first step, so whatever can come before it does.
    Tile done = tile;
    more = mailbox.receive(tile);
    drain.open(done);
    const auto finish = [&] { reduction.finish(accumulators, ring, done, release_previous); };
    if (biased) {
      tile_bias.spread();
      finish();
      tile_bias.add_to(accumulators);
    } else {
      finish();
    }
    if (kForm == Form::kWeightGrad && done.cut && !join_pieces(problem.pieces, done, warp, accumulators)) {
      done.rows = 0;
      drain.open(done);
    }
    drain.take(accumulators);
  }
}

template <class T, class Reduction, class Drain>
__global__ __cluster_dims__(kClusterSize) __launch_bounds__(kThreads, 1) void grouped_gemm_kernel(
    const __grid_constant__ Problem problem, const T* bias, const __grid_constant__ typename Drain::Params params) {
  constexpr Form kForm = Reduction::kForm;
  extern __shared__ __align__(1024) char memory[];
  const Shared shared{uint32_t(__cvta_generic_to_shared(memory))};
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const bool gathered = problem.gather.rows;

  if (threadIdx.x == 0) shared.init_barriers(gathered);
  if (threadIdx.x == 32) {
    if (!gathered) ptx::prefetch_tensor_map(&problem.a);
    ptx::prefetch_tensor_map(&problem.b[0]);
    ptx::prefetch_tensor_map(&problem.b[1]);
  }
  __syncthreads();
  ptx::cluster_sync();
  wait_for_previous_kernel();
  allow_next_kernel();

  if (warp < 4) {
    ptx::shrink_registers<kProducerRegisters>();
    if (warp == 0) {
      if (ptx::cluster_rank() == 0) deal_tiles<kForm>(problem, shared);
    } else if (warp == 1) {
      load_by_tma<Reduction>(problem, shared);
    } else if (gathered) {
      load_by_gather<kForm>(problem, shared, warp - 2);
    }
    __syncwarp();
    ptx::cluster_sync();  // neither CTA may leave while the other can still signal it
  } else {
    ptx::grow_registers<kConsumerRegisters>();
    consume<T, Reduction, Drain>(problem, bias, params, shared, warp - 4);
    ptx::cluster_sync();
  }
}

}  // namespace megablocks::gemm

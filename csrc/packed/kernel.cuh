// The grouped GEMM for packed weights. They stay packed as far as shared memory, and are unpacked into registers.
//
// Only wgmma's first operand can come from registers, so the weights are that one, and the rows are the second.
// Warpgroup 0 loads, and the others take a strip each. They do not wait for one another, so while one unpacks or stores
// the others keep the tensor cores busy.
#pragma once

#include "common/launch.cuh"
#include "packed/epilogues.cuh"
#include "packed/fragments.cuh"
#include "packed/loaders.cuh"
#include "ptx/wgmma_from_registers.cuh"

namespace megablocks::packed {

inline constexpr int kProducerRegisters = 32;

template <Format kFormat, bool kFlipped, class Tiling>
class Consumer {
  using Fragments = packed::Fragments<kFormat, kFlipped>;
  using Sums = float[Tall::kRows / 2];        // as wgmma binds them; those that it does not use take no registers
  using Pairs = uint32_t[Tiling::kRows / 4];  // a lane's two columns of rows 8j + 2 * (lane % 4) + c, at 2j + c

 public:
  __device__ Consumer(const Problem& problem, const Results& results, int warp)
      : problem_(problem), results_(results), warp_(warp), fragments_(problem, warp) {}

  __device__ __forceinline__ void run() {
    Mailbox mailbox;
    const auto receive = [&] {
      const Tile tile = mailbox.receive();
      if (tile.expert >= 0) fragments_.aim(tile, 0);
      return tile;
    };
    for (Tile tile = receive(), next; tile.expert >= 0; tile = next) {
      if (tile.strip + warp_ / 4 >= problem_.strips) {
        stand_by(tile);
        next = receive();
        continue;
      }
      Pairs pairs;
      multiply<Tiling::kRows>(tile, pairs);
      next = receive();
      store(tile, pairs);
    }
  }

 private:
  // The last tile along the columns may have no strip for this warpgroup.
  __device__ void stand_by(const Tile& tile) {
    for (int part = 0; part < problem_.joined_parts(); ++part) {
      for (int k = 0, next_rows = 0; k < problem_.weights.inputs; k += kStep) {
        if (k % Fragments::kDepth == 0) weights_.wait_until_full(), weights_.release();
        if (k == next_rows) rows_.wait_until_full(), rows_.release(), next_rows += problem_.depth_at(tile, k);
      }
    }
    for (int k = 0; k < problem_.rank; k += kStep) rows_.wait_until_full(), rows_.release();
  }

  // The next stage of the rows, as wgmma takes it.
  __device__ __forceinline__ uint32_t await_rows() const {
    rows_.wait_until_full();
    return (address_of(shared().stages) + Tiling::kRowsAt) % 0x40000 / 16 + rows_.slot() * (kStageBytes / 16);
  }

  // Comes before the step at `k`, which may be past the end.
  __device__ __forceinline__ void begin_step(unsigned k) {
    if (k % Fragments::kSpan == 0) fragments_.turn(), fragments_.fetch(k + Fragments::kSpan);
    if (k % Fragments::kDepth == 0 && k < problem_.weights.inputs) weights_.wait_until_full();
  }

  template <int kRows>
  __device__ __forceinline__ void multiply(const Tile& tile, Pairs& pairs) {
    if constexpr (kRows > (std::is_same_v<Tiling, Broad> ? kChunk / 2 : kChunk)) {
      constexpr int kFewer = kRows > kChunk ? kRows - kChunk : kChunk / 2;
      if (tile.rows <= kFewer) return multiply<kFewer>(tile, pairs);
    }
    const int column = problem_.column_of(fragments_.place(tile));
    uint32_t bias = 0;
    if (!kFlipped && problem_.bias) {
      bias = __ldg(
          reinterpret_cast<const uint32_t*>(problem_.bias + int64_t{tile.expert} * problem_.strips * kStrip + column));
    }
    Sums sums;
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) sums[i] = 0.f;
#pragma unroll 1
    for (int part = 0; part < (kFlipped ? problem_.joined_parts() : 1); ++part) add_part<kRows>(tile, part, sums);

    const float2 biases = gemm::widen_pair<bfloat16>(bias);
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) {
      ptx::pin(sums[i]);
      sums[i] = fmaf(sums[i], Codec<kFormat>::kShortfall, i / 2 % 2 ? biases.y : biases.x);
    }
    if (problem_.rank) add_extra<kRows>(tile, column, sums);
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i)
      pairs[i] = gemm::round_pair<bfloat16>(sums[2 * i - i % 2], sums[2 * i - i % 2 + 2]);
  }

  // What is under way between two steps: the next one's first block unpacked, and its second loaded.
  struct Ahead {
    Block even;
    typename Fragments::Loaded loaded;
  };

  template <int kRows>
  __device__ __forceinline__ void add_part(const Tile& tile, int part, Sums& sums) {
    constexpr unsigned kDepth = depth_of(kRows);
    const unsigned inputs = problem_.weights.inputs;
    if (part) fragments_.aim(tile, part);
    begin_step(0);
    Ahead ahead{fragments_.unpack(fragments_.load(weights_.slot(), 0, 0)), fragments_.load(weights_.slot(), 0, 1)};
#pragma unroll 1
    for (unsigned stage = 0; stage < inputs / kDepth; ++stage) add_stage<kRows, kDepth>(stage * kDepth, ahead, sums);
    if constexpr (kDepth > kStep) {
#pragma unroll 1
      for (unsigned step = inputs / kDepth * (kDepth / kStep); step < inputs / kStep; ++step)
        add_stage<kRows, kStep>(step * kStep, ahead, sums);
    }
    if (inputs % Fragments::kDepth) weights_.release();
  }

  // While a block is multiplied, the next is unpacked and the one after it loaded. The last ones are loaded from past
  // the end, to save branches: the warp's own instructions set the pace. No product runs on into the next stage, or
  // ptxas would serialise them all.
  template <int kRows, unsigned kDepth>
  __device__ __forceinline__ void add_stage(unsigned k, Ahead& ahead, Sums& sums) {
    const auto add = [&](const Block& block, uint32_t rows) {
      const auto& [first, second] = block;
      ptx::wgmma_begin();
      ptx::wgmma_from_registers<kRows>(sums, {first.x, second.x, first.y, second.y}, rows);
      ptx::wgmma_from_registers<kRows>(sums, {first.z, second.z, first.w, second.w}, rows + 2);
      ptx::wgmma_commit();
    };
    const auto load = [&](unsigned step, int block) { ahead.loaded = fragments_.load(weights_.slot(), step, block); };
    constexpr int kStepUnits = 8 * (kRows < kChunk ? kChunk : kRows);  // of 16 bytes
    const uint32_t rows = await_rows();
#pragma unroll
    for (unsigned step = 0; step < kDepth / kStep; ++step) {
      const unsigned next = k + (step + 1) * kStep;
      add(ahead.even, rows + kStepUnits * step);
      if (step > 0) ptx::wgmma_wait<1>();
      const Block odd = fragments_.unpack(ahead.loaded);
      if (next % Fragments::kDepth == 0) weights_.release(ahead.loaded.words.x ^ ahead.loaded.words.z);
      begin_step(next);
      load(next, 0);
      add(odd, rows + kStepUnits * step + 4);
      ptx::wgmma_wait<1>();
      ahead.even = fragments_.unpack(ahead.loaded);
      load(next, 1);
    }
    ptx::wgmma_wait<0>();
    rows_.release();
  }

  template <int kRows>
  __device__ __forceinline__ void add_extra(const Tile& tile, int column, Sums& sums) {
    uint32_t rows = 0;
#pragma unroll 1
    for (int k = 0; k < problem_.rank;) {
      const uint4 fragment = extra_fragment(problem_, tile.expert, column, k);
      rows = k % kStep ? rows + 2 : await_rows();
      ptx::wgmma_begin();
      ptx::wgmma_from_registers<kRows>(sums, fragment, rows);
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>();
      if ((k += 16) % kStep == 0 || k >= problem_.rank) rows_.release();
    }
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) ptx::pin(sums[i]);
  }

  // A lane has columns and memory has rows, so each chunk turns round in shared memory.
  __device__ __forceinline__ void store(const Tile& tile, Pairs& pairs) {
    const int group = warp_ / 4, own_row = ptx::thread_index() % 128 / 4, quarter = lane() % 4,
              word = fragments_.column() / 2;
    const Epilogue<kFlipped> epilogue(problem_, results_, tile.strip + group);
    const auto load = [&](int row) { return epilogue.load(tile.m + min(row, tile.rows - 1)); };
    auto loaded = load(own_row);
#pragma unroll 1
    for (int first = 0;; first += kChunk) {
      const int row = first + own_row;
      auto& chunk = shared().results[group];
      ptx::named_sync(1 + group, 128);  // the chunk before has been read
#pragma unroll
      for (int i = 0; i < 8; ++i) chunk[i / 2 * 8 + 2 * quarter + i % 2][word] = pairs[i];
      ptx::named_sync(1 + group, 128);
      const auto vector = [&](int i) {
        return ptx::load_shared16(address_of(chunk[own_row] + 4 * epilogue.vector(i)));
      };
      const bool last = first + kChunk >= tile.rows;
      const auto current = loaded;
      if (!last) loaded = load(row + kChunk);
      epilogue.store(row < tile.rows, tile.m + row, vector(0), vector(1), current);
      if (last) return;
#pragma unroll
      for (int i = 0; i < Tiling::kRows / 4 - 8; ++i) pairs[i] = pairs[i + 8];  // registers have no index
    }
  }

  const Problem& problem_;
  const Results& results_;
  const int warp_;
  Fragments fragments_;
  WeightsRing weights_;
  RowsRing rows_;
};

template <Format kFormat, bool kFlipped, class Tiling>
__global__ __launch_bounds__(Tiling::kThreads, 1) void packed_gemm_kernel(const __grid_constant__ Problem problem,
                                                                          const __grid_constant__ Results results) {
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / kWarpSize, 0), i = threadIdx.x;
  if (i < kLetters) ptx::init_barrier(address_of(shared().posted + i), 1);
  if (i < kStages) {
    ptx::init_barrier(address_of(shared().of_weights.full + i), 1);
    ptx::init_barrier(address_of(shared().of_weights.empty + i), 4 * problem.width);
    ptx::init_barrier(address_of(shared().of_rows.full + i), 1);
    ptx::init_barrier(address_of(shared().of_rows.empty + i), 4 * problem.width);
    ptx::publish_barriers();
  }
  if (warp == 1 && lane() < 3) ptx::prefetch_tensor_map(lane() < 2 ? problem.maps + lane() : &problem.x);
  __syncthreads();
  if (warp > 0 || !problem.follows_rows) wait_for_previous_kernel(), allow_next_kernel();

  if (warp < 4) {
    ptx::shrink_registers<kProducerRegisters>();
    if (warp == 0) load_weights<kFormat, kFlipped, Tiling>(problem);
    if (warp == 1) load_rows<Tiling>(problem);
  } else {
    ptx::grow_registers<Tiling::kRegisters>();
    if (warp / 4 <= problem.width) Consumer<kFormat, kFlipped, Tiling>(problem, results, warp - 4).run();
  }
}

}  // namespace megablocks::packed

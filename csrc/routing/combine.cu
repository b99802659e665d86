// The combine gathers rather than scatters: a thread sums a few packs of one token's K rows, in ascending k.
// Nothing is shared between threads, so there are no atomics and results repeat bit for bit.
#include "routing/combine.h"

#include <cuda_fp8.h>

#include "routing/matrix.cuh"

namespace megablocks {
namespace {

using float8 = __nv_fp8_e4m3;

constexpr int kThreads = 128;
constexpr int kMinBlocks = 5;  // without a figure, ptxas saves registers by waiting for each load in turn
constexpr int kPartials = 4;   // that a thread of `sum_slot_rows` loads at once

// What a thread has in flight: kPacks packs of kPackSize elements, from each of kSlots rows.
template <int kSlots_, int kPacks_, int kPackSize_>
struct Tile {
  static constexpr int kSlots = kSlots_, kPacks = kPacks_, kPackSize = kPackSize_;
};

template <class T>
struct Slot {
  const T* row;    // null if the slot is skipped
  Wide<T> factor;  // then zero, whatever the weight
};

template <class T>
__device__ Slot<T> look_up(const Combine& problem, int64_t token, int k) {
  if (k >= problem.top_k) return {nullptr, 0};
  const int row = problem.slot_rows ? problem.slot_rows[token * problem.top_k + k] : k;
  const Wide<T> weight = problem.weights.data ? load_float<Wide<T>>(problem.weights, token, k) : 1;
  if (row < 0 || row >= problem.row_count) return {nullptr, 0};
  return {&TypedMatrix<T>(problem.rows)(row, 0) + token * problem.token_stride,
          problem.row_scales ? weight * problem.row_scales[row] : weight};
}

// A token has `lanes` threads, which take its packs in turn. They work in teams of kSlots: each member looks up one
// slot and tells the others.
template <class T, class Tile>
__global__ void __launch_bounds__(kThreads, kMinBlocks) combine_rows(const Combine problem, const int64_t lanes) {
  using Sum = Wide<T>;
  constexpr int kSlots = Tile::kSlots, kPacks = Tile::kPacks, kPackSize = Tile::kPackSize;
  const int64_t token = global_thread() / lanes, lane = global_thread() % lanes;
  const auto column = [&](int pack) { return (lane + pack * lanes) * kPackSize; };
  const int64_t column_stride = kPackSize > 1 ? 1 : problem.rows.column_stride;
  follow_previous_kernel();
  if (token >= problem.tokens) return;

  Sum sums[kPacks][kPackSize] = {};
  for (int first_k = 0; first_k < problem.top_k; first_k += kSlots) {
    const Slot<T> mine = look_up<T>(problem, token, first_k + threadIdx.x % kSlots);
    LoadedPack<T, kPackSize> packs[kSlots][kPacks];
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      const auto row = reinterpret_cast<const T*>(__shfl_sync(kFullWarp, uint64_t(mine.row), i, kSlots));
#pragma unroll
      for (int p = 0; p < kPacks; ++p) {
        if (!row || column(p) >= problem.hidden) continue;
        packs[i][p].template load<Caching::kStreaming>(row + column(p) * column_stride);
      }
    }
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      const Sum factor = __shfl_sync(kFullWarp, mine.factor, i, kSlots);
#pragma unroll
      for (int p = 0; p < kPacks; ++p) {
#pragma unroll
        for (int j = 0; j < kPackSize; ++j) sums[p][j] = fma(factor, packs[i][p][j], sums[p][j]);
      }
    }
  }

  const Sum scale = problem.out_scale ? *problem.out_scale : 1;
#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    if (column(p) >= problem.hidden) break;
#pragma unroll
    for (int j = 0; j < kPackSize; ++j) sums[p][j] *= scale;
    const auto store = [&](auto out) { store_pack(out, token, column(p), sums[p]); };
    if (problem.out.dtype == Dtype::kUInt8) store(TypedMatrix<float8>(problem.out));
    else with_floats(problem.out, store);
  }
}

template <class T, class Tile>
void launch_combine(const Combine& problem, cudaStream_t stream) {
  const int64_t lanes = round_up(ceil_div(problem.hidden, Tile::kPacks * Tile::kPackSize), Tile::kSlots);
  launch(combine_rows<T, Tile>, flat_launch(problem.tokens * lanes, kThreads, stream), problem, lanes);
}

// A slot has a team of 2^team_bits threads, which read its row side by side. That also bounds a thread's work: a grid
// that starts early gathers on the first SMs to fall free, and a few SMs must not be left with much to do.
template <class T>
__global__ void __launch_bounds__(kThreads) sum_slot_rows(const SlotSums problem, int team_bits) {
  const RowMap& map = problem.map;
  const TypedMatrix<T> partials(problem.partials);
  const int columns = problem.columns;
  const int team = 1 << team_bits, member = threadIdx.x & (team - 1);
  const int64_t slot = global_thread() >> team_bits;
  follow_previous_kernel();
  const int row = slot >= map.slots() ? -1
                  : map.slot_rows     ? map.slot_rows[slot]
                                      : (slot < map.offsets[map.experts] ? slot : -1);
  T sum = 0;
  if (problem.by_expert.data && row >= 0 && member == 0) {
    const int token = int(slot) / map.top_k, k = int(slot) % map.top_k;
    const int expert =
        map.slot_rows ? load_integer(map.expert_ids, token, k) : expert_of_row(map.offsets + 1, map.experts, row);
    sum = load_float<T>(problem.by_expert, token, expert);
  }
  for (int first = member; row >= 0 && first < columns; first += kPartials * team) {
    T terms[kPartials];
#pragma unroll
    for (int i = 0; i < kPartials; ++i) terms[i] = first + i * team < columns ? partials(row, first + i * team) : 0;
#pragma unroll
    for (const T term : terms) sum += term;
  }
  for (int distance = team / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(kFullWarp, sum, distance);
  if (slot < map.slots() && member == 0) store_float(problem.out, slot, 0, sum);
}

}  // namespace

void combine(const Combine& problem, cudaStream_t stream) {
  visit<bfloat16, float16, float, double, uint8_t>(problem.rows.dtype, [&](auto tag) {
    using Stored = typename decltype(tag)::type;
    using T = std::conditional_t<std::is_same_v<Stored, uint8_t>, float8, Stored>;
    constexpr int kPackSize = 16 / sizeof(T);
    const bool packed = holds_packs(problem.rows, problem.hidden, kPackSize) &&
                        holds_packs(problem.out, problem.hidden, kPackSize) && problem.token_stride % kPackSize == 0;
    if (!packed) launch_combine<T, Tile<4, 4, 1>>(problem, stream);
    else if (problem.top_k > 4) launch_combine<T, Tile<8, 1, kPackSize>>(problem, stream);
    else if (problem.top_k > 2) launch_combine<T, Tile<4, 2, kPackSize>>(problem, stream);
    else launch_combine<T, Tile<2, 4, kPackSize>>(problem, stream);
  });
}

void slot_sums(const SlotSums& problem, cudaStream_t stream) {
  int team_bits = 0;
  while ((kPartials << team_bits) < problem.columns && (1 << team_bits) < kWarpSize) ++team_bits;
  visit<float, double>(problem.partials.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    const int64_t threads = int64_t{problem.map.slots()} << team_bits;
    launch(sum_slot_rows<T>, flat_launch(threads, kThreads, stream), problem, team_bits);
  });
}

}  // namespace megablocks

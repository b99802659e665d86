// From a stage of packed weights to wgmma's first operand.
//
// Lane (line, quarter) = (lane / 4, lane % 4) supplies two neighbouring columns of the strip, from `column()` on. Of
// each 8 inputs it has 2 * quarter and the next. Scales come straight from global memory, a span ahead: each lane
// converts four, and the warp passes them round.
#pragma once

#include "grouped_gemm/drain.cuh"
#include "packed/codecs.cuh"
#include "packed/pipeline.cuh"

namespace megablocks::packed {

// A lane's share of 32 inputs: four pairs of each of its columns.
struct Block {
  uint4 first, second;
};

template <Format kFormat, bool kFlipped>
class Fragments {
  using Codec = megablocks::Codec<kFormat>;
  using Factors = typename Codec::Factors;
  static constexpr bool kBytes = kFormat == Format::kFp8;

 public:
  static constexpr int kDepth = depth_of(kFormat), kSpan = kFlipped ? 128 : 256;

  __device__ Fragments(const Problem& problem, int warp) : problem_(problem), warp_(warp) {}

  __device__ int column() const {
    const int warp = warp_ % 4, line = lane() / 4;
    return kFlipped && !kBytes ? 32 * (warp / 2) + 4 * line + 2 * (warp % 2) : 16 * warp + 2 * line;
  }

  __device__ Half place(const Tile& tile) const {
    const Half half = problem_.half(min(tile.strip + warp_ / 4, problem_.strips - 1), warp_ % 4 / 2);
    return {half.part, half.output + column() % (kStrip / 2)};
  }

  // Starts to load the scales of the span from `k` on. A quarter takes the two blocks of one step, for both columns;
  // or if flipped, a lane takes two inputs of each of the two steps.
  __device__ __forceinline__ void fetch(const Tile& tile, int joined_part, int k) {
    const Scaling& scaling = problem_.weights.scaling;
    const Half at = place(tile);
    const Weights::Part& part = problem_.weights.parts[joined_part | at.part];
    const int last = problem_.weights.inputs - 1;
    uint32_t indices[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      indices[i] = kFlipped ? scaling.index(tile.expert, min(k + kStep * (i / 2) + 2 * lane() + i % 2, last), at.output)
                            : scaling.index(tile.expert, part.first_output + at.output + i % 2,
                                            min(k + kStep * (lane() % 4) + 32 * (i / 2), last));
    }
    load_scales(Codec::scale_type(scaling), part.scales, indices, fetched_);
  }

  // The span that was fetched begins.
  __device__ __forceinline__ void turn() {
    const ScaleType type = Codec::scale_type(problem_.weights.scaling);
#pragma unroll
    for (int i = 0; i < 2; ++i) factors_[i] = Codec::factors(type, fetched_[2 * i], fetched_[2 * i + 1]);
  }

  // The first or the second block of the step at `k`.
  __device__ __forceinline__ Block read(int slot, unsigned k, int block) const {
    const uint32_t strip = address_of(shared().weights[slot][warp_ / 4]);
    if constexpr (kFlipped) return read_flipped(strip, k, block);
    const Factors both = from_lane(factors_[block], k / kStep, 4);
    const uint32_t quarter = lane() % 4, chunk = (k % kDepth / 32 + block) << kBytes;
    const auto of_column = [&](int i) {
      const uint32_t address = (strip + gemm::swizzled(column() + i, 0)) ^ 16 * chunk;
      const Factors factors = both.only(i);
      const uint4 words = ptx::load_shared16(address);
      if constexpr (kBytes) {
        const uint4 more = ptx::load_shared16(address ^ 16);
        const auto pair = [&](uint2 eight) { return Codec::pair(eight, 2 * quarter, 2 * quarter + 1, factors); };
        return uint4{pair({words.x, words.y}), pair({words.z, words.w}), pair({more.x, more.y}), pair({more.z, more.w})};
      } else {
        return Codec::in_order(words, quarter, factors);
      }
    };
    return {of_column(0), of_column(1)};
  }

 private:
  __device__ __forceinline__ static Factors from_lane(Factors factors, int source, int width = kWarpSize) {
    return factors.each([&](Pair term) { return as_pair(__shfl_sync(kFullWarp, as_bits(term), source, width)); });
  }

  // A transposing load gives a lane 16 bits of each of its two inputs: two columns, or four that two warps share.
  __device__ __forceinline__ Block read_flipped(uint32_t strip, unsigned k, int block) const {
    constexpr int kLineBytes = kStripBytes / kDepth;  // and the width of the swizzle
    const int chunk = (kBytes ? warp_ % 4 : warp_ % 4 / 2) ^ lane() * kLineBytes / 128 % (kLineBytes / 16);
    const uint4 words = ptx::load_transposed(strip + kLineBytes * (k % kDepth + 32 * block + lane()) + 16 * chunk);
    const Factors of_step = k / kStep % 2 ? factors_[1] : factors_[0];
    uint32_t pairs[2][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Factors factors = from_lane(of_step, 16 * block + 4 * i + lane() % 4);
      if constexpr (kBytes) {
        for (int c = 0; c < 2; ++c) pairs[c][i] = Codec::pair({word_of(words, i), 0}, c, 2 + c, factors);
      } else {
        const uint32_t codes = word_of(words, i) >> 8 * (warp_ % 2);
        pairs[0][i] = Codec::pair(codes & 0x000f000f, factors);
        pairs[1][i] = Codec::template pair<4>(codes & 0x00f000f0, factors);
      }
    }
    return {{pairs[0][0], pairs[0][1], pairs[0][2], pairs[0][3]}, {pairs[1][0], pairs[1][1], pairs[1][2], pairs[1][3]}};
  }

  const Problem& problem_;
  const int warp_;
  uint32_t fetched_[4];
  Factors factors_[2];
};

// 16 inputs of the extra steps, for the two columns from `column` on. Past the rank they are zeros.
__device__ __forceinline__ uint4 extra_fragment(const Problem& problem, int expert, int column, int k) {
  const auto [of_expert, of_column, of_input] = problem.factor_strides;
  const uint16_t* const first = problem.factor + expert * of_expert + column * of_column;
  const auto pair = [&](int i) {
    const int input = k + 8 * (i / 2) + 2 * (lane() % 4);
    const uint16_t* const low = first + i % 2 * of_column + input * of_input;
    return input < problem.rank ? __ldg(low) | uint32_t{__ldg(low + of_input)} << 16 : 0;
  };
  return {pair(0), pair(1), pair(2), pair(3)};
}

}  // namespace megablocks::packed

// From a stage of packed weights to wgmma's first operand.
//
// Lane (line, quarter) = (lane / 4, lane % 4) supplies two neighbouring columns of the strip, from `column()` on. Of
// each 8 places in the rows (shuffle.cuh) it has 2 * quarter and the next. Scales come straight from global memory, a
// span ahead: each lane converts four, and the warp passes them round.
#pragma once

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

  // Turns to a part of a tile's weights, and starts to load its first scales.
  __device__ __forceinline__ void aim(const Tile& tile, int joined_part) {
    const Scaling& scaling = problem_.weights.scaling;
    const Half at = place(tile);
    const Weights::Part& part = problem_.weights.parts[joined_part | at.part];
    scales_ = part.scales;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      first_scales_[i] = kFlipped ? scaling.index(tile.expert, 0, at.output)
                                  : scaling.index(tile.expert, part.first_output + at.output + i, 0);
    }
    fetch(0);
  }

  // Starts to load the scales of the span from `k` on. A quarter takes the two blocks of one step, for both columns;
  // or if flipped, a lane takes two inputs of each of the two steps.
  __device__ __forceinline__ void fetch(int k) {
    const Scaling& scaling = problem_.weights.scaling;
    const int last = problem_.weights.inputs - 1, first = k + (kFlipped ? 2 * lane() : kStep * quarter_);
    uint32_t indices[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      indices[i] = kFlipped ? first_scales_[0] + scaling.index(0, min(first + kStep * (i / 2) + i % 2, last), 0)
                            : first_scales_[i % 2] + scaling.index(0, 0, min(first + 32 * (i / 2), last));
    }
    load_scales(Codec::scale_type(scaling), scales_, indices, fetched_);
  }

  // The span that was fetched begins.
  __device__ __forceinline__ void turn() {
    const ScaleType type = Codec::scale_type(problem_.weights.scaling);
#pragma unroll
    for (int i = 0; i < 2; ++i) factors_[i] = Codec::factors(type, fetched_[2 * i], fetched_[2 * i + 1]);
  }

  // A lane's share of a block, still packed: 16 bits of each input, or if not flipped 8 inputs of each column.
  struct Loaded {
    uint4 words;
    Factors factors[kFlipped ? 4 : 1];
  };

  // The first or the second block of the step at `k`.
  __device__ __forceinline__ Loaded load(int slot, unsigned k, int block) const {
    const uint32_t first = first_ + slot * kStageBytes;
    const Factors early = factors_[0], late = factors_[1];
    Loaded loaded;
    if constexpr (kFlipped) {
      loaded.words = ptx::load_transposed(first + kLineBytes * (k % kDepth + 32 * block));
#pragma unroll
      for (int i = 0; i < 4; ++i)
        loaded.factors[i] = from_lane(k / kStep % 2 ? late : early, 16 * block + 4 * i + quarter_);
    } else {
      const uint32_t at = first ^ k % kDepth / 8 * bits_of(kFormat) ^ 4 * bits_of(kFormat) * block;
      const auto of_column = [&](int c) {
        const uint32_t address = (at ^ 16 * c) + kLineBytes * c;
        return kBytes ? ptx::load_shared8(address) : uint2{__float_as_uint(ptx::load_shared(address))};
      };
      const uint2 one = of_column(0), other = of_column(1);
      loaded = {{one.x, one.y, other.x, other.y}, {from_lane(block ? late : early, k / kStep, 4)}};
    }
    return loaded;
  }

  __device__ __forceinline__ Block unpack(const Loaded& loaded) const {
    const auto of_column = [&](int c) -> uint4 {
      const uint2 eight{word_of(loaded.words, 2 * c), word_of(loaded.words, 2 * c + 1)};
      const auto pair = [&](int i) {
        if constexpr (kFlipped && kBytes) {
          return Codec::pair({word_of(loaded.words, i), 0}, c, 2 + c, loaded.factors[i]);
        } else if constexpr (kFlipped) {
          const uint32_t codes = word_of(loaded.words, i) >> 8 * (warp_ % 2);
          return c ? Codec::template pair<4>(codes & 0x00f000f0, loaded.factors[i])
                   : Codec::pair(codes & 0x000f000f, loaded.factors[i]);
        } else if constexpr (kBytes) {
          return Codec::pair(eight, i, i + 4, loaded.factors[0].only(c));
        }
      };
      if constexpr (kFlipped || kBytes) return {pair(0), pair(1), pair(2), pair(3)};
      else return unpack_strided<Codec>(eight.x, loaded.factors[0].only(c));
    };
    return {of_column(0), of_column(1)};
  }

 private:
  static constexpr int kLineBytes = kFlipped ? kStripBytes / kDepth : 128;  // and the width of the swizzle

  __device__ __forceinline__ static Factors from_lane(Factors factors, int source, int width = kWarpSize) {
    return factors.each([&](Pair term) { return as_pair(__shfl_sync(kFullWarp, as_bits(term), source, width)); });
  }

  // Where a lane's loads start in a strip. If flipped it names a line for a transposing load, and gets 16 bits of each
  // of its two inputs: two columns, or four that two warps share.
  __device__ uint32_t first_offset() const {
    const int line = kFlipped ? lane() : column();
    const int byte = kFlipped ? 16 * (kBytes ? warp_ % 4 : warp_ % 4 / 2) : bits_of(kFormat) * quarter_;
    return kLineBytes * line + (byte ^ 16 * (line * kLineBytes / 128 % (kLineBytes / 16)));
  }

  const Problem& problem_;
  const int warp_;
  const uint32_t quarter_ = lane() % 4;
  const uint32_t first_ = address_of(shared().stages) + warp_ / 4 * kStripBytes + first_offset();
  const void* scales_;
  uint32_t first_scales_[2], fetched_[4];
  Factors factors_[2];
};

// 16 inputs of the extra steps, for the two columns from `column` on. Past the rank they are zeros.
__device__ __forceinline__ uint4 extra_fragment(const Problem& problem, int expert, int column, int k) {
  const int64_t of_column = problem.factor_strides[1], of_input = problem.factor_strides[2];
  const uint16_t* const first = problem.factor + expert * problem.factor_strides[0] + column * of_column;
  const auto pair = [&](int i) {
    const int input = k + 8 * (i / 2) + 2 * (lane() % 4);
    const uint16_t* const low = first + i % 2 * of_column + input * of_input;
    return input < problem.rank ? __ldg(low) | uint32_t{__ldg(low + of_input)} << 16 : 0;
  };
  return {pair(0), pair(1), pair(2), pair(3)};
}

}  // namespace megablocks::packed

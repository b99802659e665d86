// The vocabulary of the packed GEMM, its shared memory, and the three rings that tie its warps together.
//
// A strip is 64 columns of the result, and belongs to one consumer warpgroup. A tile is a few strips by up to 192 rows,
// and costs as much as it has rows, in chunks of 32. A step takes 64 inputs of the rows. A stage of the weights lasts
// several steps, so that memory is read in runs of 128 bytes.
#pragma once

#include "common/numeric.cuh"
#include "grouped_gemm/problem.h"
#include "ptx/copy.cuh"
#include "ptx/mbarrier.cuh"

namespace megablocks::packed {

inline constexpr int kStrip = 64, kStripBytes = 8192, kChunk = 32;
inline constexpr int kStep = 64, kStages = 4, kStageBytes = 48 * 1024;

// A kernel's largest tile, and the registers of a consumer.
template <int kStrips_, int kChunks_, int kRegisters_>
struct Tiling {
  static constexpr int kStrips = kStrips_, kChunks = kChunks_, kRegisters = kRegisters_;
  static constexpr int kRows = kChunk * kChunks, kThreads = 128 * (1 + kStrips);
  static constexpr int kRowsAt = kStrips * kStripBytes;  // in a stage
};
using Tall = Tiling<3, 6, 160>;
using Broad = Tiling<4, 2, 112>;  // under few rows a warp mostly waits for its own instructions, so more warps gain

// The inputs in a stage of the weights.
constexpr int depth_of(Format format) { return 8 * kStripBytes / kStrip / bits_of(format); }

// The inputs in a stage of the rows. Waiting for a stage is dear, so it takes as many steps as fit.
constexpr int depth_of(int rows) { return rows <= kChunk ? 4 * kStep : rows <= Tall::kRows / 2 ? 2 * kStep : kStep; }

struct alignas(16) Tile {
  int expert;  // negative when the work is over
  int strip, m, rows;
};

// Where 32 neighbouring columns of a strip lie in the weights.
struct Half {
  int part, output;
};

struct Problem {
  CUtensorMap maps[2];  // of the weights' parts
  CUtensorMap x, thin;  // [row, input]
  Weights weights;
  bool paired;        // a strip is 32 outputs of each part. Otherwise the parts are joined along their inputs
  int strips, width;  // in all, and in a tile
  Groups groups;
  bool follows_rows;  // the kernel before is ours, has waited for all before it, and writes neither groups nor weights
  const bfloat16* bias;

  // The extra steps.
  int rank;
  const uint16_t* factor;
  int64_t factor_strides[3];  // of [expert, column, rank]

  __device__ int joined_parts() const { return paired ? 1 : weights.count; }
  __device__ Half half(int strip, int side) const {
    return paired ? Half{side, kStrip / 2 * strip} : Half{0, kStrip * strip + kStrip / 2 * side};
  }
  // Of the stage of a tile's rows from `k` on. What does not fill a deep one goes step by step.
  __device__ int depth_at(const Tile& tile, int k) const {
    return k + depth_of(tile.rows) <= weights.inputs ? depth_of(tile.rows) : kStep;
  }
  __device__ int column_of(Half half) const { return half.part * weights.outputs + half.output; }
};

// The loader of the weights posts the tiles, and is never more than kStages + 1 of them ahead of any warp. So a mailbox
// this long needs no barrier for reuse.
inline constexpr int kLetters = 2 * kStages;

struct Shared {
  uint8_t stages[kStages][kStageBytes];  // the strips; then the rows, step after step, under the 128-byte swizzle
  uint32_t results[Broad::kStrips][kChunk][kStrip / 2 + 4];  // pairs, padded against bank conflicts
  Tile letters[kLetters];
  struct Barriers {
    uint64_t full[kStages], empty[kStages];
  } of_weights, of_rows;
  uint64_t posted[kLetters];
};
static_assert(sizeof(Shared) <= 227 * 1024);

__device__ __forceinline__ Shared& shared() {
  extern __shared__ __align__(1024) char memory[];
  return *reinterpret_cast<Shared*>(memory);
}

__device__ __forceinline__ uint32_t address_of(const void* in_shared) { return __cvta_generic_to_shared(in_shared); }
__device__ __forceinline__ int lane() { return ptx::thread_index() % kWarpSize; }

// One warp's place in a ring of stages.
template <Shared::Barriers Shared::*kBarriers>
class Ring {
 public:
  __device__ int slot() const { return count_ % kStages; }
  __device__ uint32_t full() const { return address_of((shared().*kBarriers).full + slot()); }
  __device__ void wait_until_full() const { ptx::wait(full(), parity()); }
  __device__ void wait_until_empty() const { ptx::wait(empty(), parity() ^ 1); }
  __device__ void operator++() { ++count_; }

  // Moves on too. `loaded` depends on the last loads from the stage, unless a wgmma has taken them.
  __device__ void release(uint32_t loaded = 0) {
    if (ptx::elect_one()) ptx::arrive_after(loaded, empty());
    ++count_;
  }

 private:
  __device__ uint32_t parity() const { return count_ / kStages % 2; }
  __device__ uint32_t empty() const { return address_of((shared().*kBarriers).empty + slot()); }

  uint32_t count_ = 0;
};

using WeightsRing = Ring<&Shared::of_weights>;
using RowsRing = Ring<&Shared::of_rows>;

class Mailbox {
 public:
  __device__ void post(const Tile& tile) {
    const int slot = count_++ % kLetters;
    if (lane() == 0) shared().letters[slot] = tile, ptx::arrive(address_of(shared().posted + slot));
  }

  __device__ Tile receive() {
    const int slot = count_ % kLetters;
    ptx::wait(address_of(shared().posted + slot), count_++ / kLetters % 2);
    // The shuffles tell the compiler that what follows is uniform.
    const Tile tile = shared().letters[slot];
    const auto uniform = [](int value) { return __shfl_sync(kFullWarp, value, 0); };
    return {uniform(tile.expert), uniform(tile.strip), uniform(tile.m), uniform(tile.rows)};
  }

 private:
  uint32_t count_ = 0;
};

}  // namespace megablocks::packed

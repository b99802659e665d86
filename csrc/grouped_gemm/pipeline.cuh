// Shared memory, and the two rings that tie the warps together: tiles from the scheduler, stages from the loaders.
#pragma once

#include "grouped_gemm/problem.h"
#include "ptx/copy.cuh"
#include "ptx/mbarrier.cuh"

namespace megablocks::gemm {

inline constexpr int kClusterSize = 2;
inline constexpr int kConsumerWarps = 4 * kBoxesA;
inline constexpr int kStages = 4;
inline constexpr int kStageBytes = (kBoxesA + kBoxesB) * kBoxBytes;
inline constexpr int kSlabBytes = kWarpRows * kTileN / 2 * 2;  // half of one consumer warp's share of a tile

// The scheduler posts a tile only after the loader has begun the one before. By then every warp of the cluster has
// left the tile kStages before that, so a mailbox this long needs no barrier for reuse.
inline constexpr int kLetters = 2 * kStages;

// Offsets in dynamic shared memory, whose start has the 1,024-byte alignment that the swizzle needs.
struct Shared {
  static constexpr int kSlabs = kStages * kStageBytes;
  static constexpr int kFactors = kSlabs + kConsumerWarps * kSlabBytes,
                       kFactorBytes = 4 * (kBoxesB + Factors::kRowsInStage);
  static constexpr int kMailbox = kFactors + kStages * kFactorBytes;
  static constexpr int kBarriers = kMailbox + kLetters * sizeof(Tile);
  static constexpr int kBytes = kBarriers + 8 * (2 * kStages + kLetters + 1);

  static_assert(kBytes <= 227 * 1024);

  uint32_t base;

  __device__ uint32_t a(int stage, int box) const { return base + stage * kStageBytes + box * kBoxBytes; }
  __device__ uint32_t b(int stage, int box) const { return a(stage, kBoxesA + box); }
  __device__ uint32_t slab(int consumer_warp) const { return base + kSlabs + consumer_warp * kSlabBytes; }
  // FP8: a float for each box of B, and then for each row.
  __device__ uint32_t factors(int stage) const { return base + kFactors + stage * kFactorBytes; }
  __device__ uint32_t letter(int slot) const { return base + kMailbox + slot * sizeof(Tile); }

  // Consumers wait for this CTA's loaders, and for the bytes, some of which the other CTA sends.
  __device__ uint32_t full(int stage) const { return base + kBarriers + 8 * stage; }
  // Loaders wait for the consumer warps of both CTAs.
  __device__ uint32_t empty(int stage) const { return full(kStages + stage); }
  // Everyone waits for the scheduler.
  __device__ uint32_t posted(int slot) const { return full(2 * kStages + slot); }
  // The scheduler waits for its own CTA's TMA loader to near the end of a tile.
  __device__ uint32_t hungry() const { return posted(kLetters); }

  __device__ void init_barriers(bool gathered) const {
    for (int stage = 0; stage < kStages; ++stage) {
      ptx::init_barrier(full(stage), gathered ? 1 + kBoxesA : 1);
      ptx::init_barrier(empty(stage), kClusterSize * kConsumerWarps);
    }
    for (int slot = 0; slot < kLetters; ++slot) ptx::init_barrier(posted(slot), 1);
    ptx::init_barrier(hungry(), 1);
    ptx::publish_barriers();
  }
};

template <unsigned kLength>
struct Ring {
  uint32_t count = 0;

  __device__ int slot() const { return count % kLength; }
  __device__ int previous_slot() const { return (count - 1) % kLength; }
  __device__ uint32_t parity() const { return count / kLength % 2; }
  __device__ void operator++() { ++count; }
};

class Mailbox {
 public:
  __device__ explicit Mailbox(Shared shared) : shared_(shared) {}

  // Called by one thread for each CTA of the cluster.
  __device__ void post(const Tile& tile, uint32_t rank) {
    const uint32_t letter = ptx::in_cta(shared_.letter(ring_.slot()), rank);
    const uint32_t posted = ptx::in_cta(shared_.posted(ring_.slot()), rank);
    ptx::arrive_expecting(posted, sizeof(Tile));
    ptx::store_async(letter, {tile.expert, tile.m, tile.rows, tile.block}, posted);
    ptx::store_async(letter + 16, {tile.boxes, tile.steps, tile.k, tile.skip}, posted);
    ptx::store_async(letter + 32, {tile.shared, tile.cut}, posted);
    ++ring_;
  }

  // False when the work is over.
  __device__ bool receive(Tile& tile) {
    ptx::wait(shared_.posted(ring_.slot()), ring_.parity());
    tile = *static_cast<const Tile*>(__cvta_shared_to_generic(shared_.letter(ring_.slot())));
    ++ring_;
    return tile.expert >= 0;
  }

 private:
  Shared shared_;
  Ring<kLetters> ring_;
};

}  // namespace megablocks::gemm

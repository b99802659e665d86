// A block's own row map, in shared memory: for few slots that is quicker than a launch to make one for all.
//
// An expert's rows are cut into batches of at most `kBatch`, which is what one pass over its weights serves.
#pragma once

#include "decode/stream.h"
#include "routing/matrix.cuh"

namespace megablocks::decode {

// The expert of a slot, or -1 where it is skipped.
__device__ inline int expert_of(const Routing& routing, int token, int k) {
  int64_t id;
  with_integers(routing.expert_ids, [&](auto ids) { id = ids(token, k); });
  return id >= 0 && id < routing.experts ? id : -1;
}

template <int kBatch>
class SortedSlots {
  struct alignas(8) Batch {
    int16_t expert, first_row, rows;
    uint8_t place, siblings;  // it is number `place` of its expert's `siblings` batches, which lie side by side
  };
  static_assert(kMaxSlots / kBatch < 256);

 public:
  struct Work {
    int expert, tile, first_row, rows;
  };

  __host__ __device__ static int bytes(const Routing& routing) {
    return sizeof(Batch) * most_batches(routing) + 4 * (routing.experts + 1) +
           2 * max(4 * routing.slots(), kWarpSize * kBatch);
  }

  // The whole block takes part.
  __device__ SortedSlots(const Routing& routing, void* memory) {
    batches_ = static_cast<Batch*>(memory);
    starts_ = reinterpret_cast<uint32_t*>(batches_ + most_batches(routing));
    row_slots_ = reinterpret_cast<int16_t*>(starts_ + routing.experts + 1);
    if (routing.slots() > kWarpSize) count_and_place(routing);
    else if (threadIdx.x < kWarpSize) match_in_a_warp(routing);
    __syncthreads();
    count_ = first_batch(routing.experts);
  }

  __device__ int batches() const { return count_; }
  __device__ int slot(int row) const { return row_slots_[row]; }

  // Item `index` of batches x tiles. The batches of one tile are neighbours, so they run at once and share it in L2.
  __device__ Work work(unsigned index, unsigned tiles) const {
    const unsigned near = index / tiles;
    Batch batch = batches_[near];
    unsigned tile = index - near * tiles;
    if (batch.siblings > 1) {
      const unsigned first = near - batch.place, within = index - first * tiles;
      tile = within / batch.siblings;
      batch = batches_[first + within % batch.siblings];
    }
    return {batch.expert, int(tile), batch.first_row, batch.rows};
  }

 private:
  __host__ __device__ static int most_batches(const Routing& routing) {
    return min(routing.slots(), routing.experts + routing.slots() / kBatch);
  }

  __device__ int first_row(int expert) const { return starts_[expert] & 0xffff; }
  __device__ int first_batch(int expert) const { return starts_[expert] >> 16; }

  // A lane for each slot. The first slot of a batch is its head, and batches are numbered in the order of their heads.
  __device__ void match_in_a_warp(const Routing& routing) {
    const int slot = threadIdx.x;
    const int expert = slot < routing.slots() ? expert_of(routing, slot / routing.top_k, slot % routing.top_k) : -1;
    const unsigned alike = __match_any_sync(kFullWarp, expert), so_far = kFullWarp >> (31 - slot);
    const int rank = __popc(alike & so_far) - 1;
    const bool head = expert >= 0 && rank % kBatch == 0;
    const unsigned heads = __ballot_sync(kFullWarp, head);
    if (slot == 0) starts_[routing.experts] = __popc(heads) << 16;
    if (expert < 0) return;
    const int batch = __popc(heads << __clz(heads & alike & so_far)) - 1;
    row_slots_[batch * kBatch + rank % kBatch] = slot;
    if (head)
      batches_[batch] = {int16_t(expert), int16_t(batch * kBatch), int16_t(min(kBatch, __popc(alike) - rank)), 0, 1};
  }

  __device__ void count_and_place(const Routing& routing) {
    const int slots = routing.slots(), experts = routing.experts;
    int16_t *const ids = row_slots_ + slots, *const arrivals = ids + slots, *const unordered = arrivals + slots;
    const auto for_each = [](int count, auto&& body) {
#pragma unroll 1
      for (int i = threadIdx.x; i < count; i += blockDim.x) body(i);
    };
    const auto then_for_each_kept = [&](auto&& body) {
      __syncthreads();
      for_each(slots, [&](int slot) {
        if (ids[slot] >= 0) body(slot, ids[slot]);
      });
    };

    for_each(experts + 1, [&](int expert) { starts_[expert] = 0; });
    for_each(slots, [&](int slot) { ids[slot] = expert_of(routing, slot / routing.top_k, slot % routing.top_k); });
    then_for_each_kept([&](int slot, int expert) { arrivals[slot] = atomicAdd(starts_ + expert, 1); });
    __syncthreads();
    if (threadIdx.x < kWarpSize) counts_to_starts(experts + 1);
    then_for_each_kept([&](int slot, int expert) {
      const int row = first_row(expert) + arrivals[slot], place = arrivals[slot] / kBatch;
      unordered[row] = slot;
      if (arrivals[slot] % kBatch) return;
      batches_[first_batch(expert) + place] = {int16_t(expert), int16_t(row),
                                               int16_t(min(kBatch, first_row(expert + 1) - row)), uint8_t(place),
                                               uint8_t(first_batch(expert + 1) - first_batch(expert))};
    });
    // The order of arrival differs between blocks, which must agree on who is in which batch.
    then_for_each_kept([&](int slot, int expert) {
      int row = first_row(expert);
#pragma unroll 1
      for (int i = row, end = first_row(expert + 1); i < end; ++i) row += unordered[i] < slot;
      row_slots_[row] = slot;
    });
  }

  // One warp sums rows and batches at once, in the two halves of a word.
  __device__ void counts_to_starts(int count) {
    const int share = ceil_div(count, kWarpSize), begin = threadIdx.x * share, end = min(begin + share, count);
    const auto sizes = [&](int expert) { return starts_[expert] | ceil_div(starts_[expert], kBatch) << 16; };
    uint32_t own = 0;
#pragma unroll 1
    for (int expert = begin; expert < end; ++expert) own += sizes(expert);
    uint32_t start = own;
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const uint32_t before = __shfl_up_sync(kFullWarp, start, distance);
      if (threadIdx.x >= distance) start += before;
    }
    start -= own;
#pragma unroll 1
    for (int expert = begin; expert < end; ++expert) {
      const uint32_t size = sizes(expert);
      starts_[expert] = start;
      start += size;
    }
  }

  Batch* batches_;
  uint32_t* starts_;  // [E + 1]: an expert's first batch << 16 | its first row
  int16_t* row_slots_;
  int count_;
};

}  // namespace megablocks::decode

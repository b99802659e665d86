// A stable counting sort of slots by expert, with nothing to zero beforehand.
//
// The slots are cut into chunks, one for each block, and a chunk into runs, one for each warp. To learn where its slots
// of each expert begin, a block needs all chunks' counts. Up to `kSingleLaunchSlots` it makes them itself. Beyond
// that, an earlier launch makes each chunk's histogram, and the block adds those up.
//
// A skipped slot counts as expert E, which makes its row a spare one. Counters live in shared memory, so with many
// experts each blockIdx.y sorts one window of them, and lumps the experts below its window into bucket 0.
#pragma once

#undef NDEBUG  // the assertion below checks the caller's data
#include <cassert>
#include <cub/block/block_scan.cuh>

#include "routing/matrix.cuh"
#include "routing/row_map.h"

namespace megablocks::counting_sort {

inline constexpr int kBucketBits = 9;
inline constexpr int kThreads = 1 << kBucketBits;  // one for each bucket
inline constexpr int kWarps = kThreads / kWarpSize;
inline constexpr int kMaxChunks = 4 * kWarpSize;    // a warp reads a bucket's counts with one 16-byte load a lane
inline constexpr int kBatch = 4;                    // slots that a thread loads at once
inline constexpr int kSingleLaunchSlots = 1 << 15;  // here one launch takes an H100 as long as two
inline constexpr int kNoBucket = -1;

struct Plan {
  unsigned run;  // slots in a warp's run
  int buckets;   // bucket 0, then a window of experts
  int* counts;   // [windows, buckets, kMaxChunks]; null in a single launch

  __device__ int first_expert() const { return blockIdx.y * (buckets - 1); }
  __device__ int* counts_of(int bucket) const { return counts + (blockIdx.y * buckets + bucket) * kMaxChunks; }
  // Past the last bucket for an expert above this window.
  __device__ int bucket_of(int64_t id, int experts) const {
    return max(int(min(uint64_t(id), uint64_t(experts))) - first_expert() + 1, 0);
  }
};

// A thread's share of the next kBatch * 32 slots of its warp's run.
struct Batch {
  unsigned first_slot;
  int tokens[kBatch];
  int buckets[kBatch];

  __device__ unsigned slot(int i) const { return first_slot + i * kWarpSize; }
};

// Calls `body` for each batch of this warp's run, in order and with the whole warp.
template <class Body>
__device__ void for_each_batch(const RowMap& map, const Plan& plan, Body body) {
  const unsigned begin = (blockIdx.x * kWarps + threadIdx.x / kWarpSize) * plan.run;
  const unsigned end = min(begin + plan.run, unsigned(map.slots()));
  for (unsigned first = begin; first < end; first += kBatch * kWarpSize) {
    Batch batch{first + threadIdx.x % kWarpSize};
    int64_t ids[kBatch];
    with_integers(map.expert_ids, [&](auto expert_ids) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const unsigned slot = min(batch.slot(i), end - 1);
        batch.tokens[i] = slot / map.top_k;
        ids[i] = expert_ids(batch.tokens[i], slot % map.top_k);
      }
    });
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int bucket = plan.bucket_of(ids[i], map.experts);
      batch.buckets[i] = batch.slot(i) < end && bucket < plan.buckets ? bucket : kNoBucket;
    }
    body(batch);
  }
}

__device__ inline void count_run(const RowMap& map, const Plan& plan, int* histogram) {
  for_each_batch(map, plan, [&](const Batch& batch) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (batch.buckets[i] != kNoBucket) atomicAdd(&histogram[batch.buckets[i]], 1);
    }
  });
}

// A bucket's slots in the chunks before this block's, and in the others.
struct BucketSize {
  int earlier, rest;
};

// `sizes` starts as zeros. A thread keeps to one of the K choices, which spares it a division for each slot.
__device__ inline void count_all_chunks(const RowMap& map, const Plan& plan, BucketSize* sizes) {
  constexpr int kLoads = 16;  // in flight
  const int tokens = map.tokens, first_slot = blockIdx.x * kWarps * plan.run;
  const int width = min(map.top_k, kThreads), step = kThreads / width;
  if (threadIdx.x >= step * width) return;
  for (int k = threadIdx.x % width; k < map.top_k; k += width) {
    for (int first = threadIdx.x / width; first < tokens; first += kLoads * step) {
      int64_t ids[kLoads];
      with_integers(map.expert_ids, [&](auto expert_ids) {
#pragma unroll
        for (int i = 0; i < kLoads; ++i) ids[i] = expert_ids(min(first + i * step, tokens - 1), k);
      });
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int token = first + i * step, bucket = plan.bucket_of(ids[i], map.experts);
        if (token >= tokens || bucket >= plan.buckets) continue;
        atomicAdd(token * map.top_k + k < first_slot ? &sizes[bucket].earlier : &sizes[bucket].rest, 1);
      }
    }
  }
}

__device__ inline void add_up_chunks(const Plan& plan, BucketSize* sizes) {
  constexpr int kLoads = 9;  // in flight; one round serves 128 experts and the two extra buckets
  const int chunk = threadIdx.x % kWarpSize * 4;
  const auto sum_below = [chunk](int4 counts, int end) {
    return __reduce_add_sync(kFullWarp, (chunk < end ? counts.x : 0) + (chunk + 1 < end ? counts.y : 0) +
                                            (chunk + 2 < end ? counts.z : 0) + (chunk + 3 < end ? counts.w : 0));
  };
  for (int first = threadIdx.x / kWarpSize; first < plan.buckets; first += kLoads * kWarps) {
    int4 counts[kLoads] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int bucket = first + i * kWarps;
      if (bucket >= plan.buckets || chunk >= gridDim.x) continue;
      counts[i] = *reinterpret_cast<int4*>(plan.counts_of(bucket) + chunk);
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int bucket = first + i * kWarps;
      const int total = sum_below(counts[i], gridDim.x), earlier = sum_below(counts[i], blockIdx.x);
      if (bucket < plan.buckets && chunk == 0) sizes[bucket] = {earlier, total - earlier};
    }
  }
}

// The row of each `active` lane's slot: its bucket's cursor plus the number of lower lanes with the same bucket.
__device__ inline int take_row(int* cursors, int bucket, bool active) {
  unsigned peers = __ballot_sync(kFullWarp, active);
#pragma unroll
  for (int bit = 0; bit < kBucketBits; ++bit) {
    const bool set = bucket >> bit & 1;
    const unsigned lanes = __ballot_sync(kFullWarp, set);
    peers &= set ? lanes : ~lanes;
  }
  const int lane = threadIdx.x % kWarpSize;
  const int row = active ? cursors[bucket] + __popc(peers & ((1u << lane) - 1)) : 0;
  __syncwarp();  // all have read the cursor before the highest lane moves it
  if (active && peers >> lane == 1) cursors[bucket] = row + 1;
  __syncwarp();
  return row;
}

template <class Weight, class Placed>
__device__ void place_run(const RowMap& map, const Plan& plan, int* cursors, Placed placed) {
  for_each_batch(map, plan, [&](const Batch& batch) {
    Weight weights[kBatch] = {};
    if (map.row_weights) {
      with_floats(map.expert_weights, [&](auto expert_weights) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int k = batch.buckets[i] > 0 ? batch.slot(i) - batch.tokens[i] * map.top_k : 0;
          weights[i] = Weight(expert_weights(batch.tokens[i], k));
        }
      });
    }
    int rows[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int bucket = batch.buckets[i];
      const int row = take_row(cursors, bucket, bucket > 0);
      const bool kept = bucket > 0 && plan.first_expert() + bucket - 1 < map.experts;
      rows[i] = kept && row < map.rows ? row : -1;
      if (bucket <= 0) continue;
      map.slot_rows[batch.slot(i)] = rows[i];
      if (row >= map.rows) continue;
      map.row_tokens[row] = kept ? batch.tokens[i] : 0;
      if (map.row_weights) static_cast<Weight*>(map.row_weights)[row] = kept ? weights[i] : 0;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) placed(batch.tokens[i], rows[i]);
  });
}

// A kernel's whole body. Each warp calls `placed(token, row)` with all its lanes, and a negative row in those that have
// none. Every kept slot comes up once in the grid.
template <class Weight, class Placed>
__device__ void sort(const RowMap& map, const Plan& plan, Placed placed) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan_storage;
  __shared__ BucketSize sizes[kThreads];
  __shared__ int cursors[kWarps][kThreads];  // for each run and bucket: first its count, then its next row
  const int warp = threadIdx.x / kWarpSize, bucket = threadIdx.x;

  for (int b = threadIdx.x % kWarpSize; b < plan.buckets; b += kWarpSize) cursors[warp][b] = 0;
  sizes[bucket] = {};
  __syncthreads();
  follow_previous_kernel();
  count_run(map, plan, cursors[warp]);
  if (plan.counts) add_up_chunks(plan, sizes);
  else if (gridDim.x > 1) count_all_chunks(map, plan, sizes);
  __syncthreads();

  int run_sizes[kWarps];
  BucketSize size{0, 0};
  if (bucket < plan.buckets) {
#pragma unroll
    for (int w = 0; w < kWarps; ++w) size.rest += run_sizes[w] = cursors[w][bucket];
    if (gridDim.x > 1) size = sizes[bucket];
  }
  int row;
  Scan(scan_storage).ExclusiveSum(size.earlier + size.rest, row);
  if (0 < bucket && bucket < plan.buckets) {
    const int expert = plan.first_expert() + bucket - 1;
    if (blockIdx.x == 0 && expert <= map.experts) map.offsets[expert] = min(row, map.rows);
    if (blockIdx.x == 0 && expert < map.experts && map.group_sizes) map.group_sizes[expert] = size.rest;
    assert((blockIdx.x > 0 || expert != map.experts || row <= map.rows) &&
           "max_rows: expected at least as many as there are slots that are not skipped");
    row += size.earlier;
#pragma unroll
    for (int w = 0; w < kWarps; ++w) {
      cursors[w][bucket] = row;
      row += run_sizes[w];
    }
  }
  __syncthreads();

  place_run<Weight>(map, plan, cursors[warp], placed);
}

struct Launch {
  LaunchConfig config;
  Plan plan;
};

// Plans the launch that calls `sort`, and makes the one before it if there is one. Runs are multiples of `granule`.
Launch begin(const RowMap& map, int granule, int* scratch, int64_t scratch_size, cudaStream_t stream);

}  // namespace megablocks::counting_sort

#include "routing/row_map.h"

#include <algorithm>

#include "routing/counting_sort.cuh"

namespace megablocks {
namespace counting_sort {
namespace {

__global__ void __launch_bounds__(kThreads) count_chunks(const RowMap map, const Plan plan) {
  __shared__ int histogram[kThreads];
  histogram[threadIdx.x] = 0;
  __syncthreads();
  follow_previous_kernel();
  count_run(map, plan, histogram);
  __syncthreads();
  if (threadIdx.x < plan.buckets) plan.counts_of(threadIdx.x)[blockIdx.x] = histogram[threadIdx.x];
}

template <class Weight>
__global__ void __launch_bounds__(kThreads) place_slots(const RowMap map, const Plan plan) {
  sort<Weight>(map, plan, [](int, int) {});
}

}  // namespace

Launch begin(const RowMap& map, int granule, int* scratch, int64_t scratch_size, cudaStream_t stream) {
  const int windows = ceil_div(map.experts + 1, kThreads - 1);
  const int buckets = ceil_div(map.experts + 1, windows) + 1;
  require(scratch_size >= int64_t{windows} * buckets * kMaxChunks, "row_map: the scratch buffer is too small");
  const int chunks = std::clamp(ceil_div(map.slots(), kWarps * granule), 1, std::max(kMaxChunks / windows, 8));
  const unsigned run = round_up(ceil_div(map.slots(), chunks * kWarps), granule);
  const Plan plan{run, buckets, map.slots() > kSingleLaunchSlots ? scratch : nullptr};
  const LaunchConfig config{dim3(chunks, windows), kThreads, 0, stream, Start::kEarly};
  if (plan.counts) launch(count_chunks, config, map, plan);
  return {config, plan};
}

}  // namespace counting_sort

namespace {

template <class Unit>
__global__ void clear_rows_from(Unit* data, int64_t rows, int64_t row_units, const int* first_row) {
  follow_previous_kernel();
  const int64_t step = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = *first_row * row_units + global_thread(); i < rows * row_units; i += step) data[i] = Unit{};
}

}  // namespace

void row_map(const RowMap& map, int* scratch, int64_t scratch_size, cudaStream_t stream) {
  using namespace counting_sort;
  // A lone block counts only once, so one takes all the slots while that leaves its warps a single batch each.
  constexpr int kWholeBatch = kBatch * kWarpSize;
  const int granule = map.slots() <= kWarps * kWholeBatch ? kWholeBatch : kWholeBatch / 2;
  const auto [config, plan] = begin(map, granule, scratch, scratch_size, stream);
  launch(map.expert_weights.dtype == Dtype::kFloat64 ? place_slots<double> : place_slots<float>, config, map, plan);
}

void clear_spare_rows(void* data, int64_t rows, int64_t row_bytes, const int* used_rows, cudaStream_t stream) {
  const auto clear = [&](auto* units) {
    const int64_t row_units = row_bytes / sizeof(*units);
    const int64_t threads = std::min<int64_t>(rows * row_units, sm_count() * 1024);
    launch(clear_rows_from<std::decay_t<decltype(*units)>>, flat_launch(threads, 256, stream), units, rows, row_units,
           used_rows);
  };
  if (is_vector_aligned(data) && row_bytes % 16 == 0) clear(static_cast<uint4*>(data));
  else clear(static_cast<uint8_t*>(data));
}

}  // namespace megablocks

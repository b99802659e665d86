#include "routing/group_offsets.h"

#undef NDEBUG  // the assertion below checks the caller's data
#include <algorithm>
#include <cassert>
#include <cub/block/block_scan.cuh>

#include "routing/matrix.cuh"

namespace megablocks {
namespace {

constexpr int kThreads = 256;

template <class Unit>
__device__ void clear(void* data, int64_t begin_byte, int64_t end_byte) {
  const int64_t first = begin_byte / sizeof(Unit) + blockIdx.x * kThreads + threadIdx.x, end = end_byte / sizeof(Unit);
  for (int64_t i = first; i < end; i += gridDim.x * kThreads) static_cast<Unit*>(data)[i] = Unit{};
}

// Every block scans all the sizes, to learn where the spare rows start; the first also writes the offsets.
__global__ void __launch_bounds__(kThreads) scan_sizes(const GroupOffsets problem) {
  using Scan = cub::BlockScan<int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage storage;
  wait_for_previous_kernel();
  allow_next_kernel();

  const int64_t rows = problem.rows;
  int64_t total = 0;
  for (int first = 0; first <= problem.groups; first += kThreads) {
    const int group = first + threadIdx.x;
    const int64_t size = group < problem.groups ? load_integer(problem.sizes, 0, group) : 0;
    // A size out of range counts as one row too many, so that one check of the total covers it and no sum overflows.
    int64_t offset, sum;
    Scan(storage).ExclusiveSum(size < 0 || size > rows ? rows + 1 : size, offset, sum);
    if (blockIdx.x == 0 && group <= problem.groups) problem.offsets[group] = min(total + offset, rows);
    total += sum;
    __syncthreads();  // before the next scan reuses `storage`
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) {
    assert(total <= rows && "batch_sizes or counts: expected sizes of 0 or more that sum to at most the rows");
  }

  if (!problem.out || total >= rows) return;
  const int64_t begin = total * problem.row_bytes, end = rows * problem.row_bytes;
  if (is_vector_aligned(problem.out) && problem.row_bytes % sizeof(uint4) == 0) clear<uint4>(problem.out, begin, end);
  else clear<uint16_t>(problem.out, begin, end);
}

struct Packet {
  static constexpr int kSize = 1000;  // a kernel's arguments may take 4 KB
  int values[kSize];
};

__global__ void __launch_bounds__(Packet::kSize) unpack(const __grid_constant__ Packet packet, int* offsets) {
  wait_for_previous_kernel();
  allow_next_kernel();
  offsets[threadIdx.x] = packet.values[threadIdx.x];
}

}  // namespace

void group_offsets(const GroupOffsets& problem, cudaStream_t stream) {
  const LaunchConfig config{problem.out ? unsigned(sm_count()) : 1u, kThreads, 0, stream, Start::kEarly};
  launch(scan_sizes, config, problem);
}

void send_offsets(const int64_t* values, int count, int* offsets, cudaStream_t stream) {
  for (int first = 0; first < count; first += Packet::kSize) {
    const unsigned size = std::min(Packet::kSize, count - first);
    Packet packet{};
    std::copy_n(values + first, size, packet.values);
    launch(unpack, {1, size, 0, stream, Start::kEarly}, packet, offsets + first);
  }
}

}  // namespace megablocks

// From the sizes of consecutive groups of rows to the offsets that the grouped GEMMs take.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "routing/matrix.h"

namespace megablocks {

struct GroupOffsets {
  Matrix sizes;  // [1, groups]
  int groups;
  int rows;      // a negative size, or a total above this, fails an assertion on the device
  int* offsets;  // [groups + 1]
  void* out;     // null, or dense [rows, row_bytes]: the rows past the last group are zeroed
  int64_t row_bytes;
};

void group_offsets(const GroupOffsets& problem, cudaStream_t stream);

// Copies host values inside a launch's arguments, which neither waits nor leaves a CUDA graph a host pointer.
void send_offsets(const int64_t* values, int count, int* offsets, cudaStream_t stream);

}  // namespace megablocks

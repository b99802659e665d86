// Slots sorted by expert. backend/reference/row_map.py defines the results.
#pragma once

#include <cuda_runtime_api.h>

#include "operands.h"

namespace megablocks {

// Of sorted rows, only the offsets are made. More kept slots than `rows` fail an assertion on the device.
struct RowMap : Routing {
  int* offsets;       // [E + 1]
  int* row_tokens;    // [rows]
  void* row_weights;  // [rows], double if the weights are, else float; optional
  int* slot_rows;     // [T * K]
  int* group_sizes;   // [E], optional
};

constexpr int row_map_scratch_ints(int experts) { return 256 * (experts + 2); }

// `scratch` holds `scratch_size` ints, of any value.
void row_map(const RowMap& map, int* scratch, int64_t scratch_size, cudaStream_t stream);

// Zeroes a dense matrix from row `*used_rows` on.
void clear_spare_rows(void* data, int64_t rows, int64_t row_bytes, const int* used_rows, cudaStream_t stream);

}  // namespace megablocks

// The input of the MXFP4 GEMM, made in the launch that makes the row map.
#pragma once

#include "routing/row_map.h"

namespace megablocks::packed {

// As `row_map`, and copies each kept row's token from `x` to `rows`, with its columns in the order that the GEMM reads.
// Both are dense bfloat16, `hidden` wide.
void row_map_and_gather(const RowMap& map, int* scratch, int64_t scratch_size, const void* x, void* rows, int hidden,
                        cudaStream_t stream);

}  // namespace megablocks::packed

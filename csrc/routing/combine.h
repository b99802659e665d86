// From rows back to tokens. backend/reference/combine.py defines the results.
#pragma once

#include <cuda_runtime_api.h>

#include "routing/row_map.h"

namespace megablocks {

// out[t] = out_scale * the sum over k of weights[t, k] * row_scales[r] * rows[r], where r = slot_rows[t, k].
// In `rows` and `out`, Dtype::kUInt8 stands for float8 (e4m3).
struct Combine {
  Matrix rows;  // [row_count, H]
  int64_t row_count;
  const int* slot_rows;     // [T, K]; a slot whose row is not in [0, row_count) is skipped. If null, r = k
  int64_t token_stride;     // of `rows`, where each token has rows of its own
  Matrix weights;           // [T, K], optional
  const float* row_scales;  // [row_count], optional
  const float* out_scale;   // [1], optional
  Matrix out;               // [T, H]
  int64_t tokens;
  int64_t hidden;
  int top_k;
};

void combine(const Combine& problem, cudaStream_t stream);

// out[s] = the sum of slot s's row of `partials`, plus its entry of `by_expert`; zero for a skipped slot.
struct SlotSums {
  RowMap map;       // without `slot_rows`, a slot is its own row
  Matrix partials;  // [R, columns]
  int columns;
  Matrix by_expert;  // [T, E], optional
  Matrix out;        // [T * K, 1]
};

void slot_sums(const SlotSums& problem, cudaStream_t stream);

}  // namespace megablocks

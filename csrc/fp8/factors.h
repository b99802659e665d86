// From the scales of a product's operands to what its sums are multiplied by after each step: this step's scale over
// the next one's, and after the last step that one's scale.
#pragma once

#include "grouped_gemm/problem.h"

namespace megablocks::fp8 {

// The factors of `rows` rows and of all the weights lie in one piece of memory, of this size.
int64_t factors_bytes(const gemm::Shape& shape, int64_t rows);

// `x` and `weights` are FP8. Gate and up come as two parts.
gemm::Factors make_factors(const gemm::Shape& shape, const Rows& x, int64_t rows, const Weights& weights, void* memory,
                           cudaStream_t stream);

}  // namespace megablocks::fp8

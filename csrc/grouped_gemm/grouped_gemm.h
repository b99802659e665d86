// The grouped GEMMs for Hopper, in bfloat16 or float16. backend/reference/grouped_gemm.py says what each computes.
#pragma once

#include <cuda_runtime_api.h>

#include "operands.h"

namespace megablocks::gemm {

// Expert e owns rows offsets[e] to offsets[e + 1] of `rows`. Only the device reads the offsets.
struct Groups {
  const int* offsets;
  int experts;
  int64_t rows;
};

// `bias` is dense [experts, columns of the product]. It and `row_weights` may be null.
void matmul(Dtype dtype, const Rows& x, const Weights& weights, const void* bias, const float* row_weights,
            const Groups& groups, const Rows& out, cudaStream_t stream);

// Either output may have no data.
void activated_matmul(Dtype dtype, const Rows& x, const Projection& projection, const Groups& groups,
                      const Rows& preact, const Rows& activated, cudaStream_t stream);

constexpr int partials_in_row(int features) { return (features + 127) / 128; }

// `row_weights` may be null, for ones.
void activation_grad_matmul(Dtype dtype, const Rows& grad, const Weights& weights, const Groups& groups,
                            const Activation& activation, const Rows& preact, const float* row_weights,
                            const Rows& grad_preact, const Rows& weighted, float* partials, cudaStream_t stream);

// What is done with a weight's gradient. Only the last has elements of another type than the operands'.
enum class Write { kStore, kAdd, kAddToFloat32 };

struct Gradient : Weights {
  Write write;
};

// Each group's sum over the rows of x or of y.
struct GroupSums {
  void* out;                 // dense [experts, that operand's columns]; null if none is wanted
  const float* row_weights;  // optional
  bool of_x;
};

void weight_grad_matmul(Dtype dtype, const Rows& x, const Rows& y, const Groups& groups, const Gradient& out,
                        const GroupSums& sums, cudaStream_t stream);

}  // namespace megablocks::gemm

// The grouped GEMMs for Hopper, in bfloat16 or float16. backend/reference/grouped_gemm.py says what each computes.
#pragma once

#include "products.h"

namespace megablocks::gemm {

Matmul matmul;
ActivatedMatmul activated_matmul;
ActivationGradMatmul activation_grad_matmul;
inline constexpr Products kProducts{matmul, activated_matmul, activation_grad_matmul, 128};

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

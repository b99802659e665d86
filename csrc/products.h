// The three grouped products that read a weight. backend/reference/grouped_gemm.py says what each computes.
//
// Three families of Hopper kernels have them: `gemm` for dense weights, `packed`, and `fp8`.
#pragma once

#include <cuda_runtime_api.h>

#include "operands.h"

namespace megablocks {

// Each group's rows of x times its expert's weights, plus the extra steps and the bias.
struct Product {
  Dtype dtype;
  Rows x;
  Projection weights;  // the activation is the layer's, and `Matmul` ignores it
  Extra extra;
  Groups groups;
  cudaStream_t stream;
};

struct ActivationGradients {
  Rows preact;
  const float* row_weights;  // null for ones
  Rows grad_preact, weighted;
  float* partials;  // [rows, partials_in_row]
  Rows cast;        // grad_preact in FP8, which only `fp8` writes
};

// Two parts of the weights are joined along their inputs. `row_weights` may be null.
using Matmul = void(const Product&, const float* row_weights, const Rows& out);
// Two parts are gate and up. Either result may have no data.
using ActivatedMatmul = void(const Product&, const Rows& preact, const Rows& activated);
using ActivationGradMatmul = void(const Product&, const ActivationGradients&);

struct Products {
  Matmul* matmul;
  ActivatedMatmul* activated_matmul;
  ActivationGradMatmul* activation_grad_matmul;
  int partial_width;  // the features that one partial adds up

  constexpr int partials_in_row(int features) const { return (features + partial_width - 1) / partial_width; }
};

}  // namespace megablocks

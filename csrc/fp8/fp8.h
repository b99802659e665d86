// The products on FP8 tensor cores, for bfloat16 layers. backend/reference/fp8_gemm.py has the recipe.
//
// Each casts whichever operand does not come in FP8. The activated rows must be FP8, and there are no extra steps.
#pragma once

#include "products.h"

namespace megablocks::fp8 {

inline constexpr int kBlock = 128;  // the values of a row, and the rows of a weight, that share a scale

Matmul matmul;
ActivatedMatmul activated_matmul;
ActivationGradMatmul activation_grad_matmul;
inline constexpr Products kProducts{matmul, activated_matmul, activation_grad_matmul, 128};

// A box of 64 outputs must have one scale, and in backward gate and up must not share a block of their gradient.
inline bool suits(const Layer& layer, bool training) {
  const auto has_blocks = [](const Weights& w) {
    return w.format == Format::kDense || (w.format == Format::kFp8 && w.scaling.output_bits > 0);
  };
  return layer.dtype == Dtype::kBFloat16 && !layer.adapted() && has_blocks(layer.up) && has_blocks(layer.down) &&
         layer.down.outputs % 16 == 0 && layer.down.inputs % (training && layer.up.paired() ? kBlock : 64) == 0;
}

}  // namespace megablocks::fp8

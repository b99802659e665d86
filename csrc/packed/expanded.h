// The dense grouped products over packed weights, which are expanded to bfloat16 for a few experts at a time.
//
// That is one more pass over the weights, so it suits groups of many rows. The values are those that `packed` unpacks.
#pragma once

#include "grouped_gemm/grouped_gemm.h"

namespace megablocks::expanded {

Matmul matmul;
ActivatedMatmul activated_matmul;
ActivationGradMatmul activation_grad_matmul;
inline constexpr Products kProducts{matmul, activated_matmul, activation_grad_matmul, gemm::kProducts.partial_width};

}  // namespace megablocks::expanded

// The grouped products over packed weights, for any number of bfloat16 rows. Hopper only.
#pragma once

#include "products.h"

namespace megablocks::packed {

// `activation_grad_matmul` takes flipped weights, `activated_matmul` unflipped ones, and `matmul` either.
Matmul matmul;
ActivatedMatmul activated_matmul;
ActivationGradMatmul activation_grad_matmul;
inline constexpr Products kProducts{matmul, activated_matmul, activation_grad_matmul, 64};

// There are no partial steps or strips.
inline bool suits(const Layer& layer) { return (layer.down.outputs | layer.down.inputs) % 64 == 0; }

}  // namespace megablocks::packed

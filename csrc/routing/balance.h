// The load-balancing loss of several layers. backend/reference/balance.py defines the results.
#pragma once

#include <cuda_runtime_api.h>

#include "routing/matrix.h"

namespace megablocks {

struct Balance {
  static constexpr int kMaxLayers = 128;  // their addresses travel as a launch's arguments
  static constexpr int kMaxPartials = 1024;
  static constexpr int kScratch = kMaxLayers + 2 * kMaxPartials;  // floats

  struct {
    const int* counts;   // dense [E]
    const void* scores;  // dense [T, E]; not read by the gradient
  } layers[kMaxLayers];
  int layer_count, experts;
  float* factors;  // one for each layer. The loss writes them, and has its partial sums after kMaxLayers of them
};

void balancing_loss(const Balance& balance, Dtype scores_dtype, int64_t tokens, float factor, const Matrix& loss,
                    cudaStream_t stream);

// `rows` [layers, E]: the gradient of any one token's scores.
void balancing_gradient(const Balance& balance, const Matrix& grad_loss, const Matrix& rows, cudaStream_t stream);

}  // namespace megablocks

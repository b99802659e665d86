// A layer's forward and backward passes, as sequences of launches. backend/composed.py is their specification.
//
// Tokens and rows are dense. A result that is not wanted is null.
#pragma once

#include <cuda_runtime_api.h>

#include "experts/choose.h"
#include "routing/row_map.h"

namespace megablocks {

// What the passes of one call share.
struct Pass {
  Kernels kernels;
  Layer layer;
  RowMap map;  // for training, forward fills the caller's arrays; otherwise they are null
  cudaStream_t stream;
};

// The rows that forward makes for backward. The thin ones are those of the adapters.
struct Kept {
  void *preact, *up_thin, *down_thin;
};

// The gradient of the pre-activation, and from FP8 products its cast: see `fp8::rows_in`.
struct GradPreact {
  void *rows, *cast;
};

// Where the gradients of a projection's parameters go.
struct ParameterGradients {
  gemm::Gradient weights;
  void* bias;
  Adapter adapter;
};

void forward(const Pass& pass, void* x, const Kept& kept, void* out);

// `bias_dots` [T, E] is `grad` times the bias. The routing weights' gradient needs it, where there is a bias.
void down_backward(const Pass& pass, void* grad, const Kept& kept, const Matrix& bias_dots,
                   const GradPreact& grad_preact, const Matrix& grad_expert_weights,
                   const ParameterGradients& parameters);

// Up's backward is in two steps, so that the second's results can take the memory that the first has used. The first
// also makes the gradient of the adapter's thin rows.
void up_backward_to_tokens(const Pass& pass, const GradPreact& grad_preact, void* grad_thin, void* grad_x);
void up_backward_to_parameters(const Pass& pass, void* grad_preact, void* grad_thin, void* x, const Kept& kept,
                               const ParameterGradients& parameters);

}  // namespace megablocks

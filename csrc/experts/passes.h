// A layer's forward and backward passes, as sequences of launches. backend/composed.py is their specification.
//
// Tokens and rows are dense. A result that is not wanted is null.
#pragma once

#include <cuda_runtime_api.h>

#include "experts/choose.h"
#include "grouped_gemm/grouped_gemm.h"
#include "routing/row_map.h"

namespace megablocks {

// Device memory for a pass's own use, on its stream. Whoever runs the passes defines it. Throws `std::bad_alloc`.
class Scratch {
 public:
  explicit Scratch(int64_t bytes);
  Scratch(const Scratch&) = delete;
  ~Scratch();

  template <class T = void>
  T* data() const {
    return static_cast<T*>(data_);
  }

 private:
  void* data_ = nullptr;
};

// What the passes of one call share.
struct Pass {
  Layer layer;
  RowMap map;  // for training, forward fills the caller's arrays; otherwise they are null
  cudaStream_t stream;
};

// Where the gradients of a projection's parameters go.
struct ParameterGradients {
  gemm::Gradient weights;
  void* bias;  // only beside the weights'
};

void forward(Kernels kernels, const Pass& pass, void* x, void* preact, void* out);

// `bias_dots` [T, E] is `grad` times the bias. The routing weights' gradient needs it, where there is a bias.
void down_backward(const Pass& pass, void* grad, void* preact, const Matrix& bias_dots, void* grad_preact,
                   const Matrix& grad_expert_weights, const ParameterGradients& parameters);

// Up's backward is in two steps, so that the second's results can take the memory that the first has used.
void up_backward_to_tokens(const Pass& pass, void* grad_preact, void* grad_x);
void up_backward_to_parameters(const Pass& pass, void* grad_preact, void* x, const ParameterGradients& parameters);

}  // namespace megablocks

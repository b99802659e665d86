// A layer and its routing, as the kernels take them. backend/operands.py has the same values, made of tensors.
//
// Every address, 16-bit width and 16-bit stride here is a multiple of 16 bytes: binding/admission.h lets no other in.
#pragma once

#include <cstdint>

#include "activation.h"
#include "routing/matrix.h"

namespace megablocks {

// A row-major matrix of 16-bit values. With `gather`, row r of the operand is row gather[r] of this one.
struct Rows {
  void* data;
  int64_t rows, columns, pitch;
  const int* gather = nullptr;
};

enum class Format {
  kDense,  // the 16-bit type of the rows
  kMxfp4,  // [E, outputs, inputs / 32] of 16-byte blocks, and as many scales
};
inline constexpr int kMxfp4Block = 32;  // values that share a scale

// One matrix [outputs, inputs] for each expert, or two of that shape: gate and up.
struct Weights {
  struct Part {
    void* values;
    const uint8_t* scales;
    int64_t expert_stride, pitch;  // in elements; for MXFP4 in blocks
  } parts[2];                      // a lone part is there twice
  int count;
  int outputs, inputs;
  bool column_major;
  Format format;

  // Dense weights only.
  Weights transposed() const { return {{parts[0], parts[1]}, count, inputs, outputs, !column_major, format}; }

  // The first and the second half of a lone part's outputs.
  Weights halves() const {
    Weights both{{parts[0], parts[0]}, 2, outputs / 2, inputs, column_major, format};
    const int64_t half = both.outputs * (column_major ? 1 : parts[0].pitch);
    both.parts[1].values = static_cast<char*>(parts[0].values) + half * (format == Format::kDense ? 2 : 16);
    if (parts[0].scales) both.parts[1].scales += half;
    return both;
  }
};

// One of a layer's two products, and what is applied to its result.
struct Projection : Weights {
  const void* bias;  // null, or dense [E, columns()]
  Activation activation;

  constexpr int columns() const { return count * outputs; }
  constexpr int results() const { return activation.gate == Gate::kNone ? columns() : columns() / 2; }
  constexpr bool paired() const { return activation.gate == Gate::kConcatenated; }

  // As the forward kernels take it: a concatenated gate is a part of its own, like a separate one.
  Projection in_parts() const { return paired() && count == 1 ? Projection{halves(), bias, activation} : *this; }
};

struct Layer {
  Dtype dtype;  // of the rows, the biases and dense weights
  Projection up, down;
};

// Each token's experts; or, for tokens that are `sorted` already, how many belong to each expert.
struct Routing {
  Matrix expert_ids;      // [T, K]
  Matrix expert_weights;  // [T, K]. If sorted it is optional, and dense float32
  Matrix counts;          // [1, E], if sorted
  bool sorted;
  int tokens, top_k, experts;
  int rows;  // that buffers have: T * K, or a bound on the slots that are not skipped

  constexpr int slots() const { return tokens * top_k; }
};

}  // namespace megablocks

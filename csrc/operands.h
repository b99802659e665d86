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
  float* scales = nullptr;  // if given, the values are E4M3, and each 128 of a row have one of these
  bool shuffled = false;    // see packed/shuffle.cuh
};

// Expert e owns rows offsets[e] to offsets[e + 1] of `rows`. Only the device reads the offsets.
struct Groups {
  const int* offsets;
  int experts;
  int64_t rows;
};

enum class Format {
  kDense,  // the 16-bit type of the rows
  kMxfp4,  // E2M1, the even input in the low half of a byte
  kFp8,    // E4M3
  kInt4,   // an integer with 8 added, likewise
};

constexpr int bits_of(Format format) { return format == Format::kDense ? 16 : format == Format::kFp8 ? 8 : 4; }

// Calls `body` with a packed format as a constant.
template <class Body>
void visit_packed(Format format, Body&& body) {
  if (format == Format::kMxfp4) body(std::integral_constant<Format, Format::kMxfp4>{});
  if (format == Format::kFp8) body(std::integral_constant<Format, Format::kFp8>{});
  if (format == Format::kInt4) body(std::integral_constant<Format, Format::kInt4>{});
}

enum class ScaleType { kFloat32, kBFloat16, kFloat16, kExponent };  // the last is E8M0

// A packed value is multiplied by the scale of its block, which spans 2^output_bits outputs and 2^input_bits inputs.
struct Scaling {
  static constexpr int kAll = 31;  // as either number of bits

  ScaleType type;
  int output_bits, input_bits;
  uint32_t expert_stride, pitch;  // in scales, of which a tensor has fewer than 2^32

  constexpr int bytes() const { return type == ScaleType::kFloat32 ? 4 : type == ScaleType::kExponent ? 1 : 2; }
  constexpr uint32_t index(int expert, int output, int input) const {
    return expert * expert_stride + (output >> output_bits) * pitch + (input >> input_bits);
  }
};

// One matrix [outputs, inputs] for each expert, or two of that shape: gate and up.
struct Weights {
  struct Part {
    void* values;
    int64_t expert_stride, pitch;  // in values
    const void* scales;
    int first_output;  // of this part, among those that its scales cover
    void* casts;       // of a dense part, if they are at hand: see fp8/casts.h
  } parts[2];          // a lone part is there twice
  int count;
  int outputs, inputs;
  bool column_major;  // packed weights are so only once flipped
  Format format;
  Scaling scaling;
  bool flipped;  // the transpose of the matrix that the scaling and the casts describe

  Weights transposed() const {
    return {{parts[0], parts[1]}, count, inputs, outputs, !column_major, format, scaling, !flipped};
  }

  // The first and the second half of a lone part's outputs.
  Weights halves() const {
    Weights both = *this;
    both.count = 2, both.outputs /= 2;
    const int64_t half = both.outputs * (column_major ? 1 : parts[0].pitch);
    both.parts[1].values = static_cast<char*>(parts[0].values) + half * bits_of(format) / 8;
    both.parts[1].first_output = both.outputs;
    return both;
  }
};

// Adds b @ a to a projection's weights. Both are dense and row-major. Without an adapter its rank is 0.
struct Adapter {
  Weights a, b;  // [rank, inputs] and [columns, rank]

  constexpr int rank() const { return a.outputs; }
  Adapter transposed() const { return rank() ? Adapter{b.transposed(), a.transposed()} : *this; }
};

// More steps of a product's reduction: an adapter's thin rows, which may have no data, times its second factor.
struct Extra {
  Rows rows;
  Weights weights;  // [all of the product's columns, rank]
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
  Adapter up_adapter, down_adapter;
  bool fp8;      // operands may be rounded to E4M3
  bool is_cast;  // the weights are FP8, or bring their casts

  constexpr bool adapted() const { return up_adapter.rank() || down_adapter.rank(); }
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

// From tensors to the values of operands.h: the one rule for what the expert kernels take.
//
// A decoding step cannot afford Python's checks, so nothing is assumed here of a layer's shapes, dtypes or devices.
#pragma once

#include <tuple>

#include "binding/tensor.h"
#include "fp8/casts.h"
#include "grouped_gemm/grouped_gemm.h"

namespace megablocks {

// As backend/operands.py packs them.
#define MEGABLOCKS_ROUTING "Tensor? expert_ids, Tensor? expert_weights, Tensor? counts, int? max_rows"
using RoutingArguments = std::tuple<OptionalTensor, OptionalTensor, OptionalTensor, std::optional<int64_t>>;

#define MEGABLOCKS_ACTIVATION "int function, int gate, float alpha, float limit"
using ActivationArguments = std::tuple<int64_t, int64_t, double, double>;

#define MEGABLOCKS_PARAMETERS                                                                               \
  "Tensor? w_gate, Tensor? w_up, Tensor? w_down, Tensor? up_bias, Tensor? down_bias, Tensor? gate_scales, " \
  "Tensor? up_scales, Tensor? down_scales"
using ParameterArguments = std::tuple<OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor,
                                      OptionalTensor, OptionalTensor, OptionalTensor>;

#define MEGABLOCKS_LAYER                                                                                         \
  MEGABLOCKS_PARAMETERS ", Tensor? up_a, Tensor? up_b, Tensor? down_a, Tensor? down_b, int format, bool fp8, " \
  MEGABLOCKS_ACTIVATION
using TensorPair = std::tuple<OptionalTensor, OptionalTensor>;
using LayerArguments = std::tuple<ParameterArguments, TensorPair, TensorPair, int64_t, bool, ActivationArguments>;

// The format of dense weights that bring their FP8 casts in the place of scales.
inline constexpr int64_t kDenseWithCasts = 4;

inline Activation activation_of(const ActivationArguments& arguments) {
  const auto [function, gate, alpha, limit] = arguments;
  return {Function(function), Gate(gate), float(alpha), float(limit)};
}

// Keeps the first reason to refuse. From then on, what its methods return means nothing.
class Admission {
 public:
  // `first` sets the device and the dtype.
  explicit Admission(const Tensor& first) : first_(first), dtype_(first.known_dtype().value_or(Dtype::kUInt8)) {
    expect(dtype_ == Dtype::kBFloat16 || dtype_ == Dtype::kFloat16, "the dtype is not bfloat16 or float16");
  }

  const char* refusal() const { return refusal_; }
  Dtype dtype() const { return dtype_; }

  // True while nothing has been refused.
  bool expect(bool condition, const char* reason) {
    if (!condition && !refusal_) refusal_ = reason;
    return !refusal_;
  }

  Rows rows(const OptionalTensor& tensor) { return tensor ? rows(*tensor) : Rows{}; }

  Rows rows(const Tensor& tensor, const OptionalTensor& gather = std::nullopt) {
    if (!holds(tensor, dtype_, 2)) return {};
    const int64_t count = tensor.size(0), columns = tensor.size(1), pitch = count == 1 ? columns : tensor.stride(0);
    expect(tensor.stride(1) == 1, "a row is not contiguous");
    expect_lines(count, columns, pitch);
    return {tensor.data(), count, columns, pitch, data_or_null<int>(gather)};
  }

  // Two parts must be alike, but for their strides.
  Weights weights(const Tensor& first, const OptionalTensor& second) {
    return join(dense(first, dtype_), second ? std::optional(dense(*second, dtype_)) : std::nullopt);
  }

  // Thin rows and the factor that they are multiplied by, or neither.
  Extra extra(const TensorPair& tensors) {
    const auto& [thin, factor] = tensors;
    return thin && factor ? Extra{rows(*thin), dense(*factor, dtype_)} : Extra{};
  }

  // Where a gradient is added.
  gemm::Gradient buffer(const Tensor& first, const OptionalTensor& second) {
    const Dtype dtype = first.known_dtype() == Dtype::kFloat32 ? Dtype::kFloat32 : dtype_;
    return {join(dense(first, dtype), second ? std::optional(dense(*second, dtype)) : std::nullopt),
            dtype == Dtype::kFloat32 ? gemm::Write::kAddToFloat32 : gemm::Write::kAdd};
  }

  Projection projection(const Weights& weights, int64_t experts, const OptionalTensor& bias, Activation activation) {
    Projection p{weights, nullptr, activation};
    expect(p.count == 1 || p.paired(), kMisshapen);
    expect(p.results() % 8 == 0, kNotVectors);
    p.bias = this->bias(bias, experts, p.columns());
    return p;
  }

  // The kernels read it in aligned pairs.
  const void* bias(const OptionalTensor& bias, int64_t experts, int64_t columns) {
    if (!bias || !holds(*bias, dtype_, 2, 4)) return nullptr;
    expect(bias->size(0) == experts && bias->size(1) == columns, kMisshapen);
    expect(bias->is_contiguous(), "a bias is not contiguous");
    return bias->data();
  }

  // A layer for `tokens` [..., H], which must be dense.
  std::pair<Layer, Routing> layer(const Tensor& tokens, const RoutingArguments& routing_arguments,
                                  const LayerArguments& arguments) {
    const auto& [parameters, up_factors, down_factors, format, fp8, activation] = arguments;
    const auto& [w_gate, w_up, w_down, up_bias, down_bias, gate_scales, up_scales, down_scales] = parameters;
    if (!expect(w_up && w_down, "an activation runs between the products") ||
        !expect(w_up->dim() > 0 && tokens.dim() > 0, kMisshapen))
      return {};
    const int64_t experts = w_up->size(0);
    const auto part = [&, format = format](const Tensor& values, const OptionalTensor& scales) {
      const Weights weights = in_format(format, values, scales);
      expect(refusal_ || values.size(0) == experts, kMisshapen);
      return weights;
    };
    const Weights up = part(*w_up, up_scales);
    Layer layer{
        dtype_,
        projection(w_gate ? join(part(*w_gate, gate_scales), up) : up, experts, up_bias, activation_of(activation)),
        projection(part(*w_down, down_scales), experts, down_bias, {})};
    layer.up_adapter = adapter(up_factors, layer.up, experts);
    layer.down_adapter = adapter(down_factors, layer.down, experts);
    layer.fp8 = fp8, layer.is_cast = Format(format) == Format::kFp8 || format == kDenseWithCasts;
    const int64_t hidden = tokens.size(-1);
    expect(layer.up.inputs == hidden && layer.down.outputs == hidden && layer.down.inputs == layer.up.results(),
           kMisshapen);
    expect(tokens.is_contiguous() && tokens.is_aligned(16), "the tokens are not contiguous and aligned");
    if (refusal_) return {};

    const Routing routing = this->routing(tokens, routing_arguments, experts);
    expect_lines(routing.tokens, hidden, hidden);
    expect_rows(routing.rows, std::max<int64_t>(hidden, layer.up.columns()));
    return {layer, routing};
  }

  // A dense matrix that a product makes for itself.
  void expect_rows(int64_t rows, int64_t columns) { expect_lines(rows, columns, columns); }

 private:
  static constexpr const char* kMisshapen = "the shapes or dtypes do not make a layer";
  static constexpr const char* kNotVectors = "a width, a stride or an address is no multiple of 16 bytes";

  bool holds(const Tensor& tensor, Dtype dtype, int dims, int alignment = 16) {
    return expect(tensor.lies_with(first_) && tensor.known_dtype() == dtype && tensor.dim() == dims, kMisshapen) &&
           expect(tensor.is_aligned(alignment), kNotVectors);
  }

  // The GEMM numbers the 16-byte vectors of a matrix in 32 bits.
  void expect_lines(int64_t count, int64_t length, int64_t pitch) {
    expect(count > 0 && length > 0, "an operand is empty");
    expect((length | pitch) % 8 == 0, kNotVectors);
    expect(length <= pitch, "rows overlap");
    expect(pitch < 1 << 29 && count <= INT32_MAX && count * (pitch / 8) < UINT32_MAX,
           "a row spans 1 GiB, or a matrix 64 GiB");
  }

  Weights dense(const Tensor& tensor, Dtype dtype) {
    if (!holds(tensor, dtype, 3)) return {};
    const int lines = tensor.stride(2) == 1 ? 1 : 2, along = 3 - lines;
    const Weights::Part part{tensor.data(), tensor.stride(0), tensor.stride(lines)};
    expect(tensor.stride(along) == 1, "a weight is neither row-major nor column-major");
    expect_lines(tensor.size(lines), tensor.size(along), part.pitch);
    expect(tensor.size(0) > 0 && part.expert_stride > 0 && tensor.size(lines) < 1 << 29,
           "experts overlap, or are huge");
    expect((tensor.size(lines) | part.expert_stride) % 8 == 0, kNotVectors);
    return {{part, part}, 1, int(tensor.size(1)), int(tensor.size(2)), lines == 2, Format::kDense};
  }

  Weights in_format(int64_t format, const Tensor& values, const OptionalTensor& scales) {
    if (Format(format) == Format::kDense) return dense(values, dtype_);
    if (!expect(scales && scales->lies_with(first_) && scales->is_contiguous(), kMisshapen)) return {};
    if (!expect(format <= kDenseWithCasts, "no kernel reads this format")) return {};
    if (format != kDenseWithCasts) return packed(Format(format), values, *scales);
    Weights weights = dense(values, dtype_);
    // Other widths have other padding, but no FP8 kernel either.
    if (!refusal_ && (weights.outputs | weights.inputs) % 16 == 0 && holds(*scales, Dtype::kUInt8, 1)) {
      expect(scales->numel() == fp8::Casts::bytes(values.size(0), weights.outputs, weights.inputs), kMisshapen);
      weights.parts[0].casts = weights.parts[1].casts = scales->data();
    }
    return weights;
  }

  // The format's class in Python has checked that the values and the scales agree.
  Weights packed(Format format, const Tensor& values, const Tensor& scales) {
    const bool is_mxfp4 = format == Format::kMxfp4, is_fp8 = format == Format::kFp8;
    if (!holds(values, is_mxfp4 ? Dtype::kUInt8 : is_fp8 ? Dtype::kE4m3 : Dtype::kInt32, 3 + is_mxfp4) ||
        !expect(scales.dim() == 3 && scales.known_dtype(), kMisshapen))
      return {};
    const int64_t outputs = values.size(1), inputs = values.size(2) * (is_mxfp4 ? 32 : is_fp8 ? 1 : 8);
    expect(dtype_ == Dtype::kBFloat16, "packed weights are unpacked to bfloat16 alone");
    expect(values.is_contiguous(), "packed weights are not contiguous");
    expect(values.numel() > 0, "an operand is empty");
    expect(outputs % 8 == 0 && inputs * bits_of(format) % 128 == 0, kNotVectors);
    expect(values.numel() * values.element_size() / 16 <= UINT32_MAX && scales.numel() <= UINT32_MAX &&
               (outputs | inputs) < 1 << 29,
           "packed weights have 64 GiB");

    // The smallest block that gives this many scales.
    const auto bits = [](int64_t extent, int64_t count, std::initializer_list<int> choices) {
      const auto fits = [&](int choice) { return ((extent - 1) >> choice) + 1 == count; };
      const auto found = std::find_if(choices.begin(), choices.end(), fits);
      return count == 1 || found == choices.end() ? Scaling::kAll : *found;
    };
    const int64_t down = scales.size(1), across = scales.size(2);
    const Dtype type = scales.dtype();
    const Scaling scaling{type == Dtype::kFloat32    ? ScaleType::kFloat32
                          : type == Dtype::kBFloat16 ? ScaleType::kBFloat16
                          : type == Dtype::kFloat16  ? ScaleType::kFloat16
                                                     : ScaleType::kExponent,
                          bits(outputs, down, {0, 7}),
                          is_fp8 ? bits(inputs, across, {7}) : bits(inputs, across, {5, 6, 7}), uint32_t(down * across),
                          uint32_t(across)};
    const Weights::Part part{values.data(), outputs * inputs, inputs, scales.data()};
    return {{part, part}, 1, int(outputs), int(inputs), false, format, scaling};
  }

  Adapter adapter(const TensorPair& factors, const Projection& base, int64_t experts) {
    const auto& [a, b] = factors;
    if (!a || !b) return {};
    const Adapter adapter{dense(*a, dtype_), dense(*b, dtype_)};
    if (refusal_) return {};
    expect(a->size(0) == experts && b->size(0) == experts && adapter.a.inputs == base.inputs &&
               adapter.b.outputs == base.columns() && adapter.b.inputs == adapter.rank(),
           kMisshapen);
    expect(a->is_contiguous() && b->is_contiguous(), "an adapter is not contiguous");
    return adapter;
  }

  Weights join(Weights first, const std::optional<Weights>& second) {
    if (!second) return first;
    expect(first.outputs == second->outputs && first.inputs == second->inputs, kMisshapen);
    expect(first.column_major == second->column_major, "gate and up differ in their layout");
    const Scaling &ours = first.scaling, &theirs = second->scaling;
    expect(ours.type == theirs.type && ours.output_bits == theirs.output_bits && ours.input_bits == theirs.input_bits,
           "gate and up differ in their scales");
    first.parts[first.count++] = second->parts[0];
    return first;
  }

  Routing routing(const Tensor& x, const RoutingArguments& arguments, int64_t experts) {
    const auto& [expert_ids, expert_weights, counts, max_rows] = arguments;
    const int64_t tokens = x.numel() / x.size(-1);
    const bool sorted = !expert_ids;
    if (!expect(sorted ? x.dim() == 2 : expert_weights && expert_ids->dim() > 0, kMisshapen)) return {};
    const int64_t top_k = sorted ? 1 : expert_ids->size(-1), slots = sorted ? tokens : expert_ids->numel();
    expect(slots < 1 << 30 && experts <= 1 << 15, "there are 2^30 slots, or over 2^15 experts");
    Routing routing{{}, {}, {}, sorted, int(tokens), int(top_k), int(experts),
                    int(std::clamp<int64_t>(max_rows.value_or(slots), 0, slots))};
    if (!sorted) {
      routing.expert_ids = by_token(*expert_ids, x, top_k, kIntegers);
      routing.expert_weights =
          by_token(*expert_weights, x, top_k, {Dtype::kFloat32, Dtype::kBFloat16, Dtype::kFloat16});
      return routing;
    }
    if (counts && expect(counts->lies_with(x) && is_one_of(counts->known_dtype(), kIntegers) && counts->dim() == 1 &&
                             counts->size(0) == experts,
                         kMisshapen)) {
      routing.counts = {counts->data(), counts->dtype(), 0, counts->stride(0)};
    }
    if (expert_weights && holds(*expert_weights, Dtype::kFloat32, 1, 4)) {
      expect(expert_weights->size(0) == tokens && expert_weights->is_contiguous(), kMisshapen);
      routing.expert_weights = {expert_weights->data(), Dtype::kFloat32, 1, 1};
    }
    return routing;
  }

  // [..., K] as [T, K]. Its other dimensions are those of `x`.
  Matrix by_token(const Tensor& tensor, const Tensor& x, int64_t top_k, std::initializer_list<Dtype> dtypes) {
    const int64_t dims = x.dim();
    bool fits = tensor.lies_with(x) && is_one_of(tensor.known_dtype(), dtypes) && tensor.dim() == dims &&
                tensor.size(-1) == top_k;
    for (int dim = 0; dim < dims - 1; ++dim) fits = fits && tensor.size(dim) == x.size(dim);
    if (!expect(fits, kMisshapen)) return {};
    if (dims == 2) return {tensor.data(), tensor.dtype(), tensor.stride(0), tensor.stride(1)};
    expect(tensor.is_contiguous(), "the routing has batch dimensions and is not contiguous");
    return {tensor.data(), tensor.dtype(), top_k, 1};
  }

  static inline const std::initializer_list<Dtype> kIntegers = {Dtype::kInt64, Dtype::kInt32, Dtype::kInt16,
                                                                Dtype::kInt8, Dtype::kUInt8};
  const Tensor& first_;
  const Dtype dtype_;
  const char* refusal_ = nullptr;
};

}  // namespace megablocks

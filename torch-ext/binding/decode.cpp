// A whole layer without gradients, as one operator.
//
// A decoding step cannot afford Python's argument checks or allocations. So this operator takes unchecked tensors,
// returns None unless they make a layer that its kernels can read, and allocates by itself.
#include <algorithm>
#include <initializer_list>

#include "binding/operator.h"
#include "decode/grouped.h"
#include "decode/stream.h"

namespace megablocks::decode {
namespace {

bool is_aligned(const Tensor& tensor, int bytes) { return reinterpret_cast<uintptr_t>(tensor.data()) % bytes == 0; }

bool has_shape(const Tensor& tensor, std::initializer_list<int64_t> sizes) {
  if (tensor.dim() != int64_t(sizes.size())) return false;
  int dim = 0;
  return std::all_of(sizes.begin(), sizes.end(), [&](int64_t size) { return tensor.size(dim++) == size; });
}

bool is_one_of(Dtype dtype, std::initializer_list<Dtype> dtypes) {
  return std::count(dtypes.begin(), dtypes.end(), dtype);
}

// [..., K] as [T, K], if its other dimensions are those of `x`.
std::optional<Matrix> by_token(const Tensor& tensor, const Tensor& x, int64_t top_k) {
  const int64_t dims = x.dim();
  if (tensor.dim() != dims || tensor.size(-1) != top_k) return {};
  for (int dim = 0; dim < dims - 1; ++dim) {
    if (tensor.size(dim) != x.size(dim)) return {};
  }
  if (dims == 2) return Matrix{tensor.data(), tensor.dtype(), tensor.stride(0), tensor.stride(1)};
  if (tensor.is_contiguous()) return Matrix{tensor.data(), tensor.dtype(), top_k, 1};
  return {};
}

std::optional<Routing> routing_of(const Tensor& x, const Tensor& expert_ids, const Tensor& expert_weights,
                                  int64_t experts) {
  const int64_t slots = expert_ids.numel();
  if (expert_ids.dim() == 0 || slots == 0 || slots >= 1 << 30 || experts == 0 || experts > 1 << 15) return {};
  const int64_t top_k = expert_ids.size(-1);
  const auto ids = by_token(expert_ids, x, top_k), weights = by_token(expert_weights, x, top_k);
  if (!ids || !is_one_of(ids->dtype, {Dtype::kInt64, Dtype::kInt32, Dtype::kInt16, Dtype::kInt8, Dtype::kUInt8}))
    return {};
  if (!weights || !is_one_of(weights->dtype, {Dtype::kFloat32, Dtype::kBFloat16, Dtype::kFloat16})) return {};
  return Routing{*ids, *weights, int(slots / top_k), int(top_k), int(experts)};
}

struct Weight {
  const Tensor& values;
  const OptionalTensor& scales;  // with them, the values are the blocks of an MXFP4 weight
};

struct Operands {
  Dtype dtype;
  int64_t experts;

  // A weight as a product of one part, if it stands for [E, outputs, inputs].
  std::optional<Projection> part(const Weight& given, int64_t outputs, int64_t inputs) const {
    const Tensor& weight = given.values;
    Projection p{Storage::kMxfp4, {weight.data(), weight.data()}, {}, 0, 0, int(outputs), int(inputs)};
    if (!is_aligned(weight, 16)) return {};
    if (!given.scales) {
      if (!has_shape(weight, {experts, outputs, inputs}) || weight.dtype() != dtype) return {};
      const bool by_rows = weight.stride(2) == 1;
      p.storage = by_rows ? Storage::kRowMajor : Storage::kColumnMajor;
      if (!by_rows && weight.stride(1) != 1) return {};
      p.expert_stride = weight.stride(0), p.pitch = weight.stride(by_rows ? 1 : 2);
      if (p.expert_stride == 0 || p.pitch == 0 || p.pitch >= 1 << 30 || (p.expert_stride | p.pitch) % 8) return {};
      return p;
    }
    const Tensor& scale = *given.scales;
    p.pitch = inputs / kMxfp4Block, p.expert_stride = outputs * p.pitch;
    p.scales[0] = p.scales[1] = scale.data<uint8_t>();
    const bool fits = has_shape(weight, {experts, outputs, p.pitch, kMxfp4Block / 2}) && weight.is_contiguous() &&
                      has_shape(scale, {experts, outputs, p.pitch}) && scale.is_contiguous() &&
                      scale.numel() <= UINT32_MAX;
    if (!fits || inputs % kMxfp4Block || dtype != Dtype::kBFloat16) return {};
    return p;
  }

  // The product with one weight, or with a separate gate that has the same strides.
  std::optional<Projection> projection(const std::optional<Weight>& gate, const Weight& weight, int64_t results,
                                       int64_t inputs, const OptionalTensor& bias, const Activation& activation) const {
    const int64_t columns = activation.gate == Gate::kNone ? results : 2 * results;
    auto p = gate ? part(*gate, results, inputs) : part(weight, columns, inputs);
    if (!p) return {};
    p->activation = activation;
    if (gate) {
      const auto up = part(weight, results, inputs);
      if (!up || !p->paired() || up->storage != p->storage || up->expert_stride != p->expert_stride ||
          up->pitch != p->pitch)
        return {};
      p->parts[1] = up->parts[0], p->scales[1] = up->scales[0];
    } else if (p->paired()) {
      p->outputs /= 2;
      const int64_t half = p->outputs * (p->storage == Storage::kColumnMajor ? 1 : p->pitch);
      p->parts[1] = static_cast<const char*>(p->parts[0]) + half * (weight.scales ? kMxfp4Block / 2 : 2);
      if (weight.scales) p->scales[1] += half;
    }
    if (bias && !(has_shape(*bias, {experts, columns}) && bias->dtype() == dtype && bias->is_contiguous() &&
                  is_aligned(*bias, 4)))
      return {};
    p->bias = data_or_null(bias);
    return p;
  }
};

// The mean sizes of a group at which the grouped GEMMs overtake the streaming kernels on an H100.
bool streams_faster(const Layer& layer) {
  const int slots = layer.routing.slots(), experts = layer.routing.experts;
  if (layer.up.storage == Storage::kMxfp4) return 2 * slots <= 19 * experts;
  // Columns are read in runs of 128 bytes, and with a concatenated gate of only 64.
  if (layer.up.storage == Storage::kColumnMajor) return !layer.up.paired() && 2 * slots <= experts;
  return slots <= (layer.down.storage == Storage::kColumnMajor ? 2 : 4) * experts;
}

// Either all weights have scales, or none. Lists would cost the dispatcher a microsecond more.
OptionalTensor cuda_experts(const Tensor& x, const Tensor& expert_ids, const Tensor& expert_weights,
                            const OptionalTensor& w_gate, const Tensor& w_up, const Tensor& w_down,
                            const OptionalTensor& gate_scales, const OptionalTensor& up_scales,
                            const OptionalTensor& down_scales, const OptionalTensor& up_bias,
                            const OptionalTensor& down_bias, int64_t function, int64_t gate, double alpha,
                            double limit) {
  const Dtype dtype = x.dtype();
  if (!is_one_of(dtype, {Dtype::kBFloat16, Dtype::kFloat16}) || x.dim() == 0 || w_down.dim() < 3) return {};
  const int64_t experts = w_down.size(0), hidden = x.size(-1);
  const int64_t features = w_down.size(2) * (down_scales ? kMxfp4Block : 1);
  if (hidden == 0 || features == 0 || (hidden | features) % 8 || (hidden | features) >= 1 << 29) return {};

  const Operands operands{dtype, experts};
  const Activation activation{Function(function), Gate(gate), float(alpha), float(limit)};
  const auto routing = routing_of(x, expert_ids, expert_weights, experts);
  const auto separate_gate = w_gate ? std::optional(Weight{*w_gate, gate_scales}) : std::nullopt;
  const auto up = operands.projection(separate_gate, {w_up, up_scales}, features, hidden, up_bias, activation);
  const auto down = operands.projection({}, {w_down, down_scales}, hidden, features, down_bias, {});
  if (!(routing && up && down && x.is_contiguous() && is_aligned(x, 16))) return {};

  const Layer layer{dtype, x.data(), *routing, *up, *down};
  const bool groups = can_group(layer);
  // Without the Hopper GEMMs, the choice is between streaming and several launches from Python.
  const bool streams = can_stream(layer) && (groups ? streams_faster(layer) : routing->slots() <= 8 * experts);
  if (!streams && !groups) return {};
  OptionalTensor out = x.new_like();
  const Scratch scratch = new_scratch(streams ? stream_scratch_bytes(layer) : grouped_scratch_bytes(layer));
  if (!out || !scratch) return {};
  (streams ? stream_experts : grouped_experts)(layer, scratch.get(), out->data(), x.stream());
  return out;
}
MEGABLOCKS_OPERATOR(cuda_experts,
                    "Tensor x, Tensor expert_ids, Tensor expert_weights, Tensor? w_gate, Tensor w_up, Tensor w_down, "
                    "Tensor? gate_scales, Tensor? up_scales, Tensor? down_scales, Tensor? up_bias, Tensor? down_bias, "
                    "int function, int gate, float alpha, float limit");

}  // namespace
}  // namespace megablocks::decode

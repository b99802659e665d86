// Which kernels run a layer. It depends on nothing but its arguments, so it can be tested and printed without a GPU.
#pragma once

#include <algorithm>

#include "decode/stream.h"
#include "fp8/fp8.h"
#include "grouped_gemm/grouped_gemm.h"
#include "packed/expanded.h"
#include "packed/packed.h"

namespace megablocks {

enum class Kernels { kNone, kStream, kDense, kPacked, kFp8, kExpanded };

struct Conditions {
  int major;      // of the compute capability
  bool training;  // the pre-activation and the row map are kept for a backward pass
  bool batch_invariant;
};

// The mean sizes of a group at which the grouped GEMMs overtake the streaming kernels on an H100.
inline bool streams_faster(const Layer& layer, const Routing& routing) {
  const int slots = routing.slots(), experts = routing.experts;
  // Columns are read in runs of 128 bytes, and with a concatenated gate of only 64.
  if (layer.up.column_major) return (layer.up.paired() ? 8 : 2) * slots <= experts;
  return slots <= (layer.down.column_major ? 2 : 4) * experts;
}

// Casting dense weights takes as long as FP8 saves on about 1,500 rows.
inline bool is_worth_casting(const Routing& routing) { return routing.rows >= 1536 * routing.experts; }

// Expanding packed weights takes as long as their products on about 280 rows. Unpacking them in the product costs a
// share of its time instead. That is larger for narrow experts, whose gather and epilogues it does not hide.
inline bool is_worth_expanding(const Layer& layer, const Routing& routing, bool training) {
  const Format format = layer.up.format;
  const float of_format = format == Format::kFp8 ? 0.11f : format == Format::kInt4 ? 0.04f : 0.01f;
  const float share = (training ? 2 : 1) * of_format + (training ? 320.f : 220.f) / std::max(layer.down.inputs, 768);
  return share * routing.rows >= 280 * routing.experts;
}

inline Kernels choose_gemm(const Layer& layer, const Routing& routing, const Conditions& conditions) {
  if (conditions.major != 9) return Kernels::kNone;
  // Under invariance a token's bits must not depend on the size, nor on whether it is trained. Turning it on between
  // the passes never moves a call to FP8, whose backward would want casts that forward has not made.
  const bool invariant = conditions.batch_invariant;
  const bool pays = layer.is_cast || (!invariant && is_worth_casting(routing));
  if (layer.fp8 && pays && fp8::suits(layer, conditions.training || invariant)) return Kernels::kFp8;
  if (layer.up.format == Format::kDense) return Kernels::kDense;
  if (!invariant && is_worth_expanding(layer, routing, conditions.training)) return Kernels::kExpanded;
  return packed::suits(layer) ? Kernels::kPacked : Kernels::kNone;
}

inline const Products& products_of(Kernels kernels) {
  if (kernels == Kernels::kExpanded) return expanded::kProducts;
  return kernels == Kernels::kFp8 ? fp8::kProducts : kernels == Kernels::kPacked ? packed::kProducts : gemm::kProducts;
}

inline Kernels choose(const Layer& layer, const Routing& routing, const Conditions& conditions) {
  const Kernels gemm = choose_gemm(layer, routing, conditions);
  // Streaming keeps nothing, and rounds at other places than the GEMMs do.
  if (conditions.training || conditions.batch_invariant || !decode::can_stream(layer, routing)) return gemm;
  // Without a GEMM here, the alternative is several launches from Python.
  const bool streams = gemm == Kernels::kNone ? routing.slots() <= 8 * routing.experts : streams_faster(layer, routing);
  return streams ? Kernels::kStream : gemm;
}

}  // namespace megablocks

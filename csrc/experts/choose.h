// Which kernels run a layer. It depends on nothing but its arguments, so it can be tested and printed without a GPU.
#pragma once

#include "decode/stream.h"
#include "packed/mxfp4_gemm.h"

namespace megablocks {

enum class Kernels { kNone, kStream, kDense, kPacked };

struct Conditions {
  int major;      // of the compute capability
  bool training;  // the pre-activation and the row map are kept for a backward pass
  bool batch_invariant;
};

// The mean sizes of a group at which the grouped GEMMs overtake the streaming kernels on an H100.
inline bool streams_faster(const Layer& layer, const Routing& routing) {
  const int slots = routing.slots(), experts = routing.experts;
  if (layer.up.format == Format::kMxfp4) return 2 * slots <= 19 * experts;
  // Columns are read in runs of 128 bytes, and with a concatenated gate of only 64.
  if (layer.up.column_major) return !layer.up.paired() && 2 * slots <= experts;
  return slots <= (layer.down.column_major ? 2 : 4) * experts;
}

inline Kernels choose_gemm(const Layer& layer, const Routing& routing, const Conditions& conditions) {
  if (conditions.major != 9) return Kernels::kNone;
  if (layer.up.format == Format::kDense) return Kernels::kDense;
  const bool suits = packed::suits_mxfp4_gemm(layer.up.in_parts()) && packed::suits_mxfp4_gemm(layer.down);
  return suits && !conditions.training && !routing.sorted ? Kernels::kPacked : Kernels::kNone;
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

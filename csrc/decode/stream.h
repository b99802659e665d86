// A whole layer for a few tokens, in three launches: up with its activation, down, and the weighted sum.
#pragma once

#include <cuda_runtime_api.h>

#include "operands.h"

namespace megablocks::decode {

// Every block sorts all the slots in its shared memory.
inline constexpr int kMaxSlots = 1024, kMaxExperts = 1024;

// No block counts the slots against a bound, and gate and up share their addressing.
inline bool can_stream(const Layer& layer, const Routing& routing) {
  const auto& [gate, up] = layer.up.parts;
  return !layer.adapted() && !routing.sorted && routing.rows == routing.slots() && 
         routing.slots() <= kMaxSlots && routing.experts <= kMaxExperts &&
         gate.expert_stride == up.expert_stride && gate.pitch == up.pitch;
}

// float32 [T * K, H], then 16-bit [T * K, F].
inline int64_t stream_scratch_bytes(const Layer& layer, const Routing& routing) {
  return routing.slots() * (int64_t{4} * layer.down.outputs + 2 * layer.down.inputs);
}

// The projections come `in_parts`. `x` and `out` are dense [T, H].
void stream_experts(const Layer& layer, const Routing& routing, const void* x, void* scratch, void* out,
                    cudaStream_t stream);

}  // namespace megablocks::decode

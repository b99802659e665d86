// Both products of a layer with MXFP4 weights, for any number of rows. Hopper only.
#pragma once

#include <cuda_runtime_api.h>

#include "grouped_gemm/grouped_gemm.h"

namespace megablocks::packed {

// A stage takes two blocks of each row, and their scales from one aligned word.
inline bool suits_mxfp4_gemm(const Weights& weights) {
  const auto& [first, second] = weights.parts;
  return (first.pitch | reinterpret_cast<uintptr_t>(first.scales) | reinterpret_cast<uintptr_t>(second.scales)) % 2 == 0;
}

// `rows` [rows, H] comes as mxfp4_gather.h makes it, and is overwritten by the result. It and `scratch` [rows, F] are
// dense bfloat16. The projections come `in_parts`.
void mxfp4_rows(void* rows, const gemm::Groups& groups, const Projection& up, const Projection& down, void* scratch,
                cudaStream_t stream);

}  // namespace megablocks::packed

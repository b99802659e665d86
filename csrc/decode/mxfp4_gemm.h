// Both products of a layer with MXFP4 weights, for any number of rows. Hopper only.
#pragma once

#include <cuda_runtime_api.h>

#include "decode/operands.h"

namespace megablocks::decode {

// Expert e owns rows offsets[e] to offsets[e + 1].
struct SortedRows {
  const int* offsets;
  int experts, rows;
};

// A stage takes two blocks of each row, and their scales from one aligned word.
inline bool suits_mxfp4_gemm(const Projection& p) {
  return p.pitch % 2 == 0 &&
         (reinterpret_cast<uintptr_t>(p.scales[0]) | reinterpret_cast<uintptr_t>(p.scales[1])) % 2 == 0;
}

// `rows` [rows, H] comes as mxfp4_gather.h makes it, and is overwritten by the result. It and `scratch` [rows, F] are
// dense bfloat16.
void mxfp4_rows(void* rows, const SortedRows& map, const Projection& up, const Projection& down, void* scratch,
                cudaStream_t stream);

}  // namespace megablocks::decode

// From the operands of a call to the `Problem` that the kernel reads.
#pragma once

#include "grouped_gemm/grouped_gemm.h"
#include "grouped_gemm/problem.h"

namespace megablocks::gemm {

struct Plan {
  Problem problem;
  int clusters;
  int places;  // that the weight gradient's `Pieces` need; their memory is left to the caller
};

// How the two parts of the weights, if there are two, stand for one matrix.
enum class Join { kAlongK, kPairedAlongN };

Plan plan_rows(const Product& product, Join join);
Plan plan_weight_grad(const Rows& x, const Rows& y, int parts, const Groups& groups, const GroupSums& sums,
                      cudaStream_t stream);
Destination destination_of(const Rows& out, Columns n);
Destination destination_of(const Weights& out, int experts);

}  // namespace megablocks::gemm

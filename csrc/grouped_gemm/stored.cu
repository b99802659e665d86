// The products whose result is stored as it is.
#include "common/scratch.h"
#include "grouped_gemm/adding_drain.cuh"
#include "grouped_gemm/launch.cuh"
#include "grouped_gemm/store_epilogue.cuh"

namespace megablocks::gemm {
namespace {

template <class T>
using StoreColumns = SlabDrain<T, Store<ColumnSlab>>;

}  // namespace

void matmul(const Product& product, const float* row_weights, const Rows& out) {
  const Plan plan = plan_rows(product, Join::kAlongK);
  const Destination destination = destination_of(out, plan.problem.shape.n);
  if (row_weights) launch_rows<WeightedStore>(product, plan, WeightedDestination{destination, row_weights});
  else launch_rows<StoreRows>(product, plan, destination);
}

void weight_grad_matmul(Dtype dtype, const Rows& x, const Rows& y, const Groups& groups, const Gradient& out,
                        const GroupSums& sums, cudaStream_t stream) {
  Plan plan = plan_weight_grad(x, y, out.count, groups, sums, stream);
  const int64_t sums_bytes = int64_t{4} * kTileM * kTileN * plan.places, arrivals_bytes = 4 * kBoxesA * plan.places;
  const Scratch pieces(sums_bytes + arrivals_bytes);
  if (plan.places) {
    plan.problem.pieces.sums = pieces.data<float4>();
    plan.problem.pieces.arrivals = pieces.data<unsigned>() + sums_bytes / 4;
    check_cuda(cudaMemsetAsync(plan.problem.pieces.arrivals, 0, arrivals_bytes, stream), "clearing counters");
  }
  if (out.write != Write::kStore) return launch_form<Form::kWeightGrad, AddingDrain>(dtype, plan, nullptr, out, stream);
  const Destination destination = destination_of(out, groups.experts);
  if (out.column_major) {
    launch_form<Form::kWeightGrad, StoreColumns>(dtype, plan, nullptr, destination, stream);
  } else {
    launch_form<Form::kWeightGrad, StoreRows>(dtype, plan, nullptr, destination, stream);
  }
}

}  // namespace megablocks::gemm

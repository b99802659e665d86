// The products whose result is stored as it is.
#include "grouped_gemm/adding_drain.cuh"
#include "grouped_gemm/launch.cuh"
#include "grouped_gemm/store_epilogue.cuh"

namespace megablocks::gemm {
namespace {

template <class T>
using StoreRows = SlabDrain<T, Store<RowSlab>>;
template <class T>
using StoreColumns = SlabDrain<T, Store<ColumnSlab>>;

}  // namespace

void matmul(Dtype dtype, const Rows& x, const Weights& weights, const void* bias, const float* row_weights,
            const Groups& groups, const Rows& out, cudaStream_t stream) {
  const Plan plan = plan_rows(x, weights, Join::kAlongK, groups, stream);
  const Destination destination = destination_of(out, plan.problem.shape.n);
  if (row_weights) {
    launch_rows<WeightedStore>(dtype, weights, plan, bias, WeightedDestination{destination, row_weights}, stream);
  } else {
    launch_rows<StoreRows>(dtype, weights, plan, bias, destination, stream);
  }
}

void weight_grad_matmul(Dtype dtype, const Rows& x, const Rows& y, const Groups& groups, const Gradient& out,
                        const GroupSums& sums, cudaStream_t stream) {
  const Plan plan = plan_weight_grad(x, y, out.count, groups, sums, stream);
  if (out.write != Write::kStore) return launch_form<Form::kWeightGrad, AddingDrain>(dtype, plan, nullptr, out, stream);
  const Destination destination = destination_of(out, groups.experts);
  if (out.column_major) {
    launch_form<Form::kWeightGrad, StoreColumns>(dtype, plan, nullptr, destination, stream);
  } else {
    launch_form<Form::kWeightGrad, StoreRows>(dtype, plan, nullptr, destination, stream);
  }
}

}  // namespace megablocks::gemm

// The products whose result is stored as it is.
#include "grouped_gemm/launch.cuh"
#include "grouped_gemm/store_epilogue.cuh"

namespace megablocks::gemm {
namespace {

template <class>
using StoreRows = Store<RowSlab>;
template <class>
using StoreColumns = Store<ColumnSlab>;

}  // namespace

void matmul(Dtype dtype, const Rows& x, const Weights& weights, const void* bias, const Groups& groups, const Rows& out,
            cudaStream_t stream) {
  const Plan plan = plan_rows(x, weights, Join::kAlongK, groups, stream);
  launch_rows<StoreRows>(dtype, weights, plan, bias, destination_of(out, plan.problem.shape.n), stream);
}

void weight_grad_matmul(Dtype dtype, const Rows& x, const Rows& y, const Groups& groups, const Weights& out,
                        const GroupSums& sums, cudaStream_t stream) {
  const Plan plan = plan_weight_grad(x, y, out.count, groups, sums, stream);
  const Destination destination = destination_of(out, groups.experts);
  if (out.column_major) {
    launch_form<Form::kWeightGrad, StoreColumns>(dtype, plan, nullptr, destination, stream);
  } else {
    launch_form<Form::kWeightGrad, StoreRows>(dtype, plan, nullptr, destination, stream);
  }
}

}  // namespace megablocks::gemm

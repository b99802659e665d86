// The products whose result is stored as it is.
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

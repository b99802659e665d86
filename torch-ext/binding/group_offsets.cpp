// The offsets of groups whose sizes lie on the device or on the host.
#include "routing/group_offsets.h"

#include "binding/operator.h"

namespace megablocks {
namespace {

void cuda_group_offsets(const Tensor& sizes, int64_t rows, const Tensor& offsets, const OptionalTensor& out) {
  require(sizes.dim() == 1 && offsets.numel() == sizes.numel() + 1, "expected one more offset than sizes");
  require(!out || (out->is_contiguous() && out->size(0) == rows), "expected a contiguous output with every row");
  const int64_t row_bytes = out ? out->size(1) * size_of(out->dtype()) : 0;
  group_offsets({{sizes.data(), sizes.dtype(), 0, sizes.stride(0)}, int(sizes.numel()), int(rows), offsets.data<int>(),
                 data_or_null(out), row_bytes},
                sizes.stream());
}
MEGABLOCKS_OPERATOR(cuda_group_offsets, "Tensor sizes, int rows, Tensor! offsets, Tensor!? out");

void cuda_send_offsets(const std::vector<int64_t>& values, const Tensor& offsets) {
  require(offsets.numel() == int64_t(values.size()), "expected as many offsets as values");
  send_offsets(values.data(), int(values.size()), offsets.data<int>(), offsets.stream());
}
MEGABLOCKS_OPERATOR(cuda_send_offsets, "int[] values, Tensor! offsets");

}  // namespace
}  // namespace megablocks

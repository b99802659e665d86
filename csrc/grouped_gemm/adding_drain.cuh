// The drain that adds a weight's gradient to a buffer, straight from the accumulators, so that no term is rounded.
//
// Nothing is left to do between the next tile's steps. In float32 the additions are reductions, which L2 performs and
// nobody waits for. Each element gets exactly one, so results still repeat bit for bit.
#pragma once

#include "common/numeric.cuh"
#include "grouped_gemm/drain.cuh"
#include "grouped_gemm/grouped_gemm.h"

namespace megablocks::gemm {

template <class T>
class AddingDrain {
 public:
  using Params = Gradient;
  static constexpr bool kTakesBias = false;

  __device__ AddingDrain(const Gradient& out, Shared, int warp) : out_(out), first_row_(kWarpRows * warp) {}

  __device__ void begin(const Tile&) {}
  __device__ void advance(int) {}
  __device__ void open(const Tile& tile) { tile_ = tile; }

  __device__ void take(const float (&accumulators)[128]) const {
    if (tile_.skip == kBox) return;  // an empty group
    const bool wide = out_.write == Write::kAddToFloat32;
    if (out_.column_major) wide ? add<float, 1>(accumulators) : add<T, 1>(accumulators);
    else wide ? add<float, 2>(accumulators) : add<T, 2>(accumulators);
  }

 private:
  // A lane has pairs of columns, which are neighbours in a row-major buffer. There `kRun` is 2.
  template <class Sum, int kRun>
  __device__ void add(const float (&accumulators)[128]) const {
    struct alignas(kRun * sizeof(Sum)) Run {
      Sum values[kRun];
    };
    const Columns n{out_.inputs, out_.count == 2};
    const int lane = ptx::thread_index() % 32, row = tile_.m + first_row_ + lane / 4;
#pragma unroll
    for (int box = 0; box < kBoxesB; ++box) {
      const Weights::Part& part = out_.parts[n.part(box)];
      const int first_column = n.first(tile_.block, box);
      const int64_t row_stride = kRun == 2 ? part.pitch : 1, column_stride = kRun == 2 ? 1 : part.pitch;
      Sum* const corner = static_cast<Sum*>(part.values) + tile_.expert * part.expert_stride + row * row_stride +
                          (first_column + 2 * (lane % 4)) * column_stride;
      // Both sizes are multiples of 8, so a warp's lanes agree on what is real.
      const auto for_each = [&](auto&& body) {
#pragma unroll
        for (int i = 0; i < 32; i += kRun) {
          const int down = i / 2 % 2 * 8, across = i / 4 * 8;
          const bool real = first_row_ + down < tile_.rows && first_column + across < n.extent;
          body(i, real, reinterpret_cast<Run*>(corner + down * row_stride + (across + i % 2) * column_stride));
        }
      };
      const float* const terms = accumulators + 32 * box;
      if constexpr (std::is_same_v<Sum, float>) {
        for_each([&](int i, bool real, Run* at) { ptx::reduce_add_if<kRun>(real, at->values, terms + i); });
      } else {
        Run sums[32 / kRun];  // a whole box's loads are in flight together
        for_each([&](int i, bool real, Run* at) { sums[i / kRun] = real ? *at : Run{}; });
        for_each([&](int i, bool real, Run* at) {
          Run& run = sums[i / kRun];
#pragma unroll
          for (int j = 0; j < kRun; ++j) run.values[j] = from_float<T>(to_float(run.values[j]) + terms[i + j]);
          if (real) *at = run;
        });
      }
    }
  }

  const Gradient& out_;
  const int first_row_;
  Tile tile_;
};

}  // namespace megablocks::gemm

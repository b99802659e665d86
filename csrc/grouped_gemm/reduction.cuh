// A consumer warpgroup's sum over the steps of a tile, for 16-bit operands. fp8/reduction.cuh has the other.
#pragma once

#include "grouped_gemm/pipeline.cuh"
#include "ptx/wgmma.cuh"

namespace megablocks::gemm {

// One stage: instructions that each go 32 bytes along a K-major line, or 16 lines down an MN-major box.
template <class T, bool kMMajorA, bool kNMajorB, int kBoxes, int kInstructions = 4>
__device__ __forceinline__ void multiply_boxes(float (&accumulators)[128], uint32_t a, uint32_t b, bool accumulate) {
  const uint32_t first_a = ptx::matrix_descriptor(a, kBoxBytes), first_b = ptx::matrix_descriptor(b, kBoxBytes);
  ptx::wgmma_begin();
#pragma unroll
  for (int i = 0; i < kInstructions; ++i) {
    ptx::wgmma<T, kBoxes * kBox, kMMajorA, kNMajorB>(accumulators, first_a + i * (kMMajorA ? 2048 : 32) / 16,
                                                     first_b + i * (kNMajorB ? 2048 : 32) / 16, accumulate || i > 0);
  }
  ptx::wgmma_commit();
}

template <class T, Form kForm>
__device__ __forceinline__ void multiply_stage(float (&accumulators)[128], uint32_t a, uint32_t b, int boxes,
                                               bool accumulate) {
  constexpr bool kMMajorA = kForm == Form::kWeightGrad, kNMajorB = kForm != Form::kRowsKMajor;
  if (boxes == 4) multiply_boxes<T, kMMajorA, kNMajorB, 4>(accumulators, a, b, accumulate);
  else if (boxes == 3) multiply_boxes<T, kMMajorA, kNMajorB, 3>(accumulators, a, b, accumulate);
  else if (boxes == 2) multiply_boxes<T, kMMajorA, kNMajorB, 2>(accumulators, a, b, accumulate);
  else multiply_boxes<T, kMMajorA, kNMajorB, 1>(accumulators, a, b, accumulate);
}

template <class T, Form kForm_>
struct Reduction {
  static constexpr Form kForm = kForm_;
  static constexpr bool kHasFactors = false, kMayHaveExtra = kForm != Form::kWeightGrad;
  const Problem& problem;
  Shared shared;
  int warp;

  // Starts each step in the ring's slot, and calls `release` once the step before has read its own. `go_on` follows the
  // start of each of the first `steps`: it moves the ring, and does the work between steps. The rest are an adapter's.
  template <class Release, class GoOn>
  __device__ __forceinline__ void add(float (&accumulators)[128], Ring<kStages>& ring, const Tile& tile, int steps,
                                      Release&& release, GoOn&& go_on) const {
    int step = 0;
    do {
      ptx::wait(shared.full(ring.slot()), ring.parity());
      multiply_stage<T, kForm>(accumulators, shared.a(ring.slot(), warp / 4), shared.b(ring.slot(), 0), tile.boxes,
                               step > 0);
      ptx::wgmma_wait<1>();
      if (step > 0) release();
      go_on(step);
    } while (++step < steps);
    for (; kMayHaveExtra && step < tile.steps; ++step, ++ring) {
      ptx::wait(shared.full(ring.slot()), ring.parity());
      add_extra(accumulators, ring, release);
    }
  }

  // One of an adapter's steps. Boxes that were not loaded only spoil columns that are not stored.
  template <class Release>
  __device__ __forceinline__ void add_extra(float (&accumulators)[128], Ring<kStages> ring, Release&& release) const {
    const uint32_t a = shared.a(ring.slot(), warp / 4), b = shared.b(ring.slot(), 0);
    const auto multiply = [&](auto n_major) {
      if (problem.extra_shallow) multiply_boxes<T, false, n_major, kBoxesB, 1>(accumulators, a, b, true);
      else multiply_boxes<T, false, n_major, kBoxesB>(accumulators, a, b, true);
    };
    if (problem.extra_n_major) multiply(std::true_type{});
    else multiply(std::false_type{});
    ptx::wgmma_wait<1>();
    release();
  }

  // Waits for the last step.
  template <class Release>
  __device__ __forceinline__ void finish(float (&accumulators)[128], Ring<kStages>, const Tile&,
                                         Release&& release) const {
    ptx::wgmma_wait<0>();
    ptx::pin(accumulators);
    release();
  }
};

}  // namespace megablocks::gemm

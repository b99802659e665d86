// Barriers in shared memory, and the cluster that they can span. Shared addresses are 32-bit throughout.
#pragma once

#include <cstdint>

namespace megablocks::ptx {

__device__ __forceinline__ uint32_t cluster_rank() {
  uint32_t rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// threadIdx.x, read anew. Where registers are scarce, this keeps the compiler from holding all that depends on it.
__device__ __forceinline__ unsigned thread_index() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// True in one lane of a converged warp. Unlike a test of the lane, it tells the compiler that the branch is uniform.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.u32 %0, 1, 0, p;\n}" : "=r"(elected));
  return elected;
}

// The same place in the shared memory of the cluster's CTA `rank`.
__device__ __forceinline__ uint32_t in_cta(uint32_t address, uint32_t rank) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// Every thread of the cluster meets here. It orders no memory but what `publish_barriers` released.
__device__ __forceinline__ void cluster_sync() {
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

__device__ __forceinline__ void named_sync(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// The same, and whether any of the threads says yes.
__device__ __forceinline__ bool named_any(int barrier, int threads, bool yes) {
  uint32_t any;
  asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %3, 0;\nbar.red.or.pred p, %1, %2, p;\nselp.u32 %0, 1, 0, p;\n}"
               : "=r"(any)
               : "r"(barrier), "r"(threads), "r"(uint32_t{yes})
               : "memory");
  return any;
}

// Counts among the threads that `named_sync` waits for, and goes on.
__device__ __forceinline__ void named_arrive(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Adds one to a counter in global memory, with no branch, and gives what it held; or zero if not `wanted`.
__device__ __forceinline__ unsigned count_if(bool wanted, unsigned* counter) {
  unsigned before = 0;
  asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %2, 0;\n@p atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;\n}"
               : "+r"(before)
               : "l"(counter), "r"(uint32_t{wanted})
               : "memory");
  return before;
}

__device__ __forceinline__ void init_barrier(uint32_t barrier, uint32_t arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ __forceinline__ void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// `barrier` may be in either CTA of the cluster, here and in the next two.
__device__ __forceinline__ void arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

__device__ __forceinline__ void arrive_expecting(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// An arrival may overtake the warp's loads from shared memory, and TMA could then refill a stage under them. This one
// waits for the loads behind `loaded`, since the compiler cannot know that our grids have no z. A proxy fence would
// do too, but also waits for the warp's accesses to global memory.
__device__ __forceinline__ void arrive_after(uint32_t loaded, uint32_t barrier) {
  arrive(barrier + (loaded & blockIdx.z));
}

// Stores 16 bytes, which count towards the barrier's expected bytes.
__device__ __forceinline__ void store_async(uint32_t address, int4 value, uint32_t barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];"
               :
               : "r"(address), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w), "r"(barrier)
               : "memory");
}

// Returns once the phase with this parity is over. A debug build traps on a deadlock.
__device__ __forceinline__ void wait(uint32_t barrier, uint32_t parity) {
#ifdef MEGABLOCKS_DEBUG
  const long long deadline = clock64() + (1ll << 33);  // about 5 s
#endif
  uint32_t over;
  do {
    asm volatile(
        "{\n.reg .pred p;\n"
        "mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\n"
        "selp.u32 %0, 1, 0, p;\n}"
        : "=r"(over)
        : "r"(barrier), "r"(parity)
        : "memory");
#ifdef MEGABLOCKS_DEBUG
    if (!over && clock64() > deadline) __trap();
#endif
  } while (!over);
}

}  // namespace megablocks::ptx

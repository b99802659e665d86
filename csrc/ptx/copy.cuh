// Moving data: TMA and cp.async into shared memory, and vectors in and out of it.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace megablocks::ptx {

__device__ __forceinline__ void prefetch_tensor_map(const CUtensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

// `count` times `bytes` further on, in one instruction.
template <class T>
__device__ __forceinline__ T* offset_by(T* base, uint32_t count, uint32_t bytes) {
  T* address;
  asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(count), "r"(bytes), "l"(base));
  return address;
}

__device__ __forceinline__ void prefetch_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// The same, with no branch.
__device__ __forceinline__ void prefetch_l2_if(bool wanted, const void* address) {
  asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %0, 0;\n@p prefetch.global.L2 [%1];\n}" ::"r"(uint32_t{wanted}),
               "l"(address));
}

// One box of a 3-D tensor. What lies out of bounds arrives as zeros, and counts towards the barrier's bytes too.
__device__ __forceinline__ void tma_load(uint32_t destination, const CUtensorMap* map, int3 at, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];"
      :
      : "r"(destination), "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier)
      : "memory");
}

// The same, delivered to that address and that barrier in both CTAs of the cluster.
__device__ __forceinline__ void tma_load_both(uint32_t destination, const CUtensorMap* map, int3 at, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;"
      :
      : "r"(destination), "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier), "h"(uint16_t{0b11})
      : "memory");
}

// A run of bytes. Both addresses and its length are multiples of 16.
__device__ __forceinline__ void bulk_load(uint32_t destination, const void* source, uint32_t bytes, uint32_t barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :
               : "r"(destination), "l"(source), "r"(bytes), "r"(barrier)
               : "memory");
}

// A box from shared memory to a tensor. What lies out of bounds is dropped, but `at` may not be negative.
__device__ __forceinline__ void tma_store(const CUtensorMap* map, int3 at, uint32_t source) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
               :
               : "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(source)
               : "memory");
}

__device__ __forceinline__ void commit_tma_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Returns once this thread's committed stores have read their sources.
__device__ __forceinline__ void wait_for_tma_stores() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// 16 bytes, or zeros without touching `source`.
__device__ __forceinline__ void cp_async(uint32_t destination, const void* source, bool zeros) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.u32 p, %2, 0;\n"
      "cp.async.cg.shared.global.L2::256B [%0], [%1], 16, p;\n}"
      :
      : "r"(destination), "l"(source), "r"(uint32_t{zeros})
      : "memory");
}

__device__ __forceinline__ void commit_cp_async() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Returns once all but this thread's last `kInFlight` committed groups have landed.
template <int kInFlight>
__device__ __forceinline__ void wait_for_cp_async() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kInFlight) : "memory");
}

// Adds one or two neighbouring floats to global memory. Subnormal sums become zero.
template <int kCount>
__device__ __forceinline__ void reduce_add_if(bool wanted, float* address, const float* terms) {
  if constexpr (kCount == 1) {
    asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %2, 0;\n@p red.global.add.f32 [%0], %1;\n}"
                 :
                 : "l"(address), "f"(terms[0]), "r"(uint32_t{wanted})
                 : "memory");
  } else {
    asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %3, 0;\n@p red.global.add.v2.f32 [%0], {%1, %2};\n}"
                 :
                 : "l"(address), "f"(terms[0]), "f"(terms[1]), "r"(uint32_t{wanted})
                 : "memory");
  }
}

// Orders ordinary accesses to shared memory before those of TMA and wgmma.
__device__ __forceinline__ void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Four 8x8 matrices of 16-bit values in the accumulator's layout. Lane l addresses row l % 8 of matrix l / 8.
template <bool kTransposed>
__device__ __forceinline__ void store_matrices(uint32_t row, const uint32_t* pairs) {
  if constexpr (kTransposed) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(row), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(row), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                 : "memory");
  }
}

// Four 8x8 matrices of 16-bit values, addressed likewise. Lane l gets column l / 4 of rows 2 * (l % 4) and the next.
__device__ __forceinline__ uint4 load_transposed(uint32_t row) {
  uint4 v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(row)
               : "memory");
  return v;
}

__device__ __forceinline__ uint4 load_shared16(uint32_t address) {
  uint4 v;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(address)
               : "memory");
  return v;
}

__device__ __forceinline__ uint2 load_shared8(uint32_t address) {
  uint2 v;
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "r"(address) : "memory");
  return v;
}

__device__ __forceinline__ float load_shared(uint32_t address) {
  float value;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(address) : "memory");
  return value;
}

__device__ __forceinline__ void store_shared(uint32_t address, float value) {
  asm volatile("st.shared.f32 [%0], %1;" ::"r"(address), "f"(value) : "memory");
}

}  // namespace megablocks::ptx

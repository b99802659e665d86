// Warpgroup matrix multiplication: 64 x (64, 128, 192 or 256) x 32 bytes, both operands in shared memory.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>
#include <type_traits>

namespace megablocks::ptx {

template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

__device__ __forceinline__ void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kInFlight>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kInFlight) : "memory");
}

// The compiler does not know that `wgmma_wait` writes the accumulators: this keeps their readers behind it.
__device__ __forceinline__ void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }

__device__ __forceinline__ void pin(float (&d)[128]) {
#pragma unroll
  for (float& value : d) pin(value);
}

// Describes rows of 128 bytes under the 128-byte swizzle, in groups of 8 rows that lie 1,024 bytes apart.
// An MN-major operand continues, after 64 columns, `next_columns` bytes further on.
//
// This is the low word. The high one never changes, and is added last, so that moving on takes one 32-bit addition.
__device__ __forceinline__ uint32_t matrix_descriptor(uint32_t address, uint32_t next_columns) {
  return (address & 0x3ffff) >> 4 | next_columns >> 4 << 16;
}
#define MB_DESCRIPTOR(NAME, LOW) ".reg .b64 " NAME ";\nmov.b64 " NAME ", {" LOW ", 0x40000040};\n"

// clang-format off
#define MB_D32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define MB_D64 MB_D32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define MB_D96 MB_D64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define MB_D128 MB_D96 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, " \
  "%111, %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define MB_BIND4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define MB_BIND16(i) MB_BIND4(i), MB_BIND4(i + 4), MB_BIND4(i + 8), MB_BIND4(i + 12)
#define MB_BIND64(i) MB_BIND16(i), MB_BIND16(i + 16), MB_BIND16(i + 32), MB_BIND16(i + 48)
// Every width binds all 128 accumulators, so that the other operands keep their numbers.
#define MB_WGMMA_TYPED(N, D, KIND, MAJORS)                                                             \
  asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %130, 0;\n"                                           \
               MB_DESCRIPTOR("a", "%128") MB_DESCRIPTOR("b", "%129")                                   \
               "wgmma.mma_async.sync.aligned.m64n" #N KIND " {" D "}, a, b, p, 1, 1" MAJORS ";\n}"     \
               : MB_BIND64(0), MB_BIND64(64)                                                           \
               : "r"(a), "r"(b), "r"(uint32_t{accumulate}), "n"(int{kMMajorA}), "n"(int{kNMajorB}))
#define MB_WGMMA(N, D)                                                                                 \
  if constexpr (kColumns == N) {                                                                       \
    if constexpr (std::is_same_v<T, __half>) MB_WGMMA_TYPED(N, D, "k16.f32.f16.f16", ", %131, %132");  \
    else if constexpr (sizeof(T) == 2) MB_WGMMA_TYPED(N, D, "k16.f32.bf16.bf16", ", %131, %132");      \
    else MB_WGMMA_TYPED(N, D, "k32.f32.e4m3.e4m3", "");                                                \
  }
// clang-format on

// d[4j + 2h + c] is row 16 * warp + lane / 4 + 8h and column 8j + 2 * (lane % 4) + c.
template <class T, int kColumns, bool kMMajorA, bool kNMajorB>
__device__ __forceinline__ void wgmma(float (&d)[128], uint32_t a, uint32_t b, bool accumulate) {
  static_assert(kColumns % 64 == 0 && kColumns <= 256 && (sizeof(T) == 2 || !(kMMajorA || kNMajorB)));
  MB_WGMMA(64, MB_D32);
  MB_WGMMA(128, MB_D64);
  MB_WGMMA(192, MB_D96);
  MB_WGMMA(256, MB_D128);
}

}  // namespace megablocks::ptx

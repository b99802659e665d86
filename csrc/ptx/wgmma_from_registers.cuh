// Warpgroup matrix multiplication: 64 x (16 to 192) x 16, with the first operand in registers.
#pragma once

#include "ptx/wgmma.cuh"

namespace megablocks::ptx {

// clang-format off
#define MB_RS16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define MB_RS32 MB_RS16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define MB_RS64 MB_RS32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define MB_RS96 MB_RS64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define MB_RS128 MB_RS96 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define MB_RS160 MB_RS128 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define MB_RS192 MB_RS160 ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define MB_RS_BIND4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define MB_RS_BIND16(i) MB_RS_BIND4(i), MB_RS_BIND4(i + 4), MB_RS_BIND4(i + 8), MB_RS_BIND4(i + 12)
#define MB_RS_BIND48(i) MB_RS_BIND16(i), MB_RS_BIND16(i + 16), MB_RS_BIND16(i + 32)
// Every width binds all 96 accumulators, so that the other operands keep their numbers.
#define MB_RS(N)                                                                                 \
  if constexpr (kColumns == N)                                                                   \
  asm volatile("{\n" MB_DESCRIPTOR("b", "%100")                                                  \
               "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {" MB_RS##N "},"        \
               " {%96, %97, %98, %99}, b, 1, 1, 1, 0;\n}"                                        \
               : MB_RS_BIND48(0), MB_RS_BIND48(48)                                               \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b))
// clang-format on

// d += a * b in bfloat16, with `a` in registers as `mma` takes it, and `b` K-major. `b` is its
// `matrix_descriptor`, which is its address over 16. `d` is laid out as in `wgmma`.
template <int kColumns>
__device__ __forceinline__ void wgmma_from_registers(float (&d)[96], uint4 a, uint32_t b) {
  static_assert(kColumns == 16 || (kColumns % 32 == 0 && kColumns <= 192));
  MB_RS(16);
  MB_RS(32);
  MB_RS(64);
  MB_RS(96);
  MB_RS(128);
  MB_RS(160);
  MB_RS(192);
}

}  // namespace megablocks::ptx

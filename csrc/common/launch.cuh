// Kernel launches, and programmatic dependent launch: a kernel's start overlapping the end of the one before.
#pragma once

#include <cudaTypedefs.h>
#include <cuda_runtime.h>

#include <map>
#include <mutex>
#include <utility>

#include "common/runtime.h"

namespace megablocks {

enum class Start {
  kAfterPrevious,
  // On sm_90 and later, may start while the previous kernel still runs. The kernel must then call
  // `wait_for_previous_kernel` before it touches global memory, and every block must call it before leaving.
  kEarly,
};

struct LaunchConfig {
  dim3 grid;
  dim3 block;
  size_t shared_bytes;
  cudaStream_t stream;
  Start start = Start::kAfterPrevious;
  unsigned cluster = 1;  // blocks along x
};

// The driver's handle of a kernel on the current device, with room for `shared_bytes` of dynamic shared memory.
inline CUfunction prepare(const void* kernel, size_t shared_bytes, const DeviceInfo& device) {
  struct Prepared {
    CUfunction function = nullptr;
    // Static and dynamic shared memory above 48 KB together need an opt-in. This leaves 16 KB for the static part.
    // The limit only grows, so that one thread never lowers it under another's launch.
    size_t limit = 32 * 1024;
  };
  static std::mutex mutex;
  static std::map<std::pair<const void*, const DeviceInfo*>, Prepared> kernels;
  const std::lock_guard lock(mutex);
  auto& [function, limit] = kernels[{kernel, &device}];
  if (!function) check_cuda(cudaGetFuncBySymbol(&function, kernel), "loading a kernel");
  if (shared_bytes > limit) {
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, int(shared_bytes)),
               "reserving shared memory");
    limit = shared_bytes;
  }
  return function;
}

// Through the driver: launches are half of a decoding call's host time, and the runtime's take a tenth longer.
inline void launch_untyped(const void* kernel, const LaunchConfig& config, void** arguments) {
  static const auto launch_kernel = driver_function<PFN_cuLaunchKernelEx_v11060>("cuLaunchKernelEx");
  const auto& [grid, block, shared_bytes, stream, start, cluster] = config;
  const DeviceInfo& device = current_device();
  CUlaunchAttribute attributes[2];
  unsigned count = 0;
  // Under a limit, blocks that start early would wait on the very SMs that are to stay free.
  if (start == Start::kEarly && device.major >= 9 && settings.sm_limit >= device.sm_count) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[count++].value.programmaticStreamSerializationAllowed = 1;
  }
  if (cluster > 1) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[count++].value.clusterDim = {cluster, 1, 1};
  }
  const CUlaunchConfig native{grid.x, grid.y, grid.z, block.x, block.y, block.z, unsigned(shared_bytes),
                              stream, attributes, count};
  const CUresult status = launch_kernel(&native, prepare(kernel, shared_bytes, device), arguments, nullptr);
  check_cuda(cudaError_t(status), "launching a kernel");  // the two number their errors alike
}

// An empty grid launches nothing.
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), const LaunchConfig& config, Arguments&&... arguments) {
  if (config.grid.x == 0 || config.grid.y == 0 || config.grid.z == 0) return;
  [&](Parameters... converted) {
    void* addresses[] = {&converted...};
    launch_untyped(reinterpret_cast<const void*>(kernel), config, addresses);
  }(std::forward<Arguments>(arguments)...);
}

// Returns once the previous kernel on the stream has finished and its writes are visible.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// A `Start::kEarly` kernel next on the stream may start once every block of this one has called this or left.
__device__ inline void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace megablocks

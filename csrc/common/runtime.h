// The host's side of the CUDA runtime: errors and facts about the current device.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <atomic>
#include <climits>
#include <stdexcept>
#include <string>
#include <vector>

namespace megablocks {

inline void check_cuda(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // reported here, so the next caller must not find it
  throw std::runtime_error(std::string(what) + ": " + cudaGetErrorString(status));
}

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Looked up, so that the library does not link to the driver.
template <class Pointer>
Pointer driver_function(const char* name) {
  void* function;
  check_cuda(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault), name);
  return reinterpret_cast<Pointer>(function);
}

struct DeviceInfo {
  int sm_count;
  int major;             // of the compute capability
  int max_shared_bytes;  // for one block, after opting in
};

inline const DeviceInfo& current_device() {
  static const std::vector<DeviceInfo> devices = [] {
    int count;
    check_cuda(cudaGetDeviceCount(&count), "cudaGetDeviceCount");
    std::vector<DeviceInfo> found;
    for (int device = 0; device < count; ++device) {
      const auto read = [device](cudaDeviceAttr attribute) {
        int value;
        check_cuda(cudaDeviceGetAttribute(&value, attribute, device), "cudaDeviceGetAttribute");
        return value;
      };
      found.push_back({read(cudaDevAttrMultiProcessorCount), read(cudaDevAttrComputeCapabilityMajor),
                       read(cudaDevAttrMaxSharedMemoryPerBlockOptin)});
    }
    return found;
  }();
  int device;
  check_cuda(cudaGetDevice(&device), "cudaGetDevice");
  return devices[device];
}

inline int sm_count() { return current_device().sm_count; }

// The user's settings, for the whole process: see backend/settings.py.
struct Settings {
  std::atomic<int> sm_limit = INT_MAX;
  std::atomic<bool> batch_invariant = false;
};
inline Settings settings;

// The SMs that a persistent kernel may take.
inline int sm_budget() { return std::min<int>(sm_count(), settings.sm_limit); }

}  // namespace megablocks

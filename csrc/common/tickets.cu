#include "common/tickets.h"

#include <map>
#include <mutex>
#include <thread>
#include <tuple>

#include "common/runtime.h"

namespace megablocks {
namespace {

constexpr size_t kCapacity = 1 << 16;
__device__ unsigned counters[kCapacity][2];

// A capture, a stream, and for `cudaStreamPerThread`, which is one handle for many streams, a thread.
using Owner = std::tuple<unsigned long long, cudaStream_t, std::thread::id>;

struct Pool {
  unsigned* counters = nullptr;
  std::map<Owner, size_t> places;
};

}  // namespace

unsigned* tickets_for(cudaStream_t stream) {
  int device;
  cudaStreamCaptureStatus status;
  unsigned long long capture = 0;
  check_cuda(cudaGetDevice(&device), "cudaGetDevice");
  check_cuda(cudaStreamGetCaptureInfo(stream, &status, &capture), "cudaStreamGetCaptureInfo");
  const Owner owner{status == cudaStreamCaptureStatusActive ? capture + 1 : 0, stream,
                    stream == cudaStreamPerThread ? std::this_thread::get_id() : std::thread::id()};

  static std::mutex mutex;
  static std::map<int, Pool> pools;
  const std::lock_guard lock(mutex);
  Pool& pool = pools[device];
  if (!pool.counters) {
    check_cuda(cudaGetSymbolAddress(reinterpret_cast<void**>(&pool.counters), counters), "cudaGetSymbolAddress");
  }
  if (pool.places.size() == kCapacity && !pool.places.count(owner)) return nullptr;
  return pool.counters + 2 * pool.places.try_emplace(owner, pool.places.size()).first->second;
}

}  // namespace megablocks

// Device memory for a call's own use, on the current stream. The binding defines it, with torch's allocator.
#pragma once

#include <cstdint>

namespace megablocks {

class Scratch {
 public:
  explicit Scratch(int64_t bytes);  // throws `std::bad_alloc`
  Scratch(const Scratch&) = delete;
  ~Scratch();

  template <class T = void>
  T* data() const {
    return static_cast<T*>(data_);
  }

 private:
  void* data_ = nullptr;
};

}  // namespace megablocks

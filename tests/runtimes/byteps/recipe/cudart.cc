// The part of the stand-in that has state. Like CUDA's runtime it is a shared library, refuses to pin memory twice, and
// keeps each thread's last error until that is read.
#include <mutex>
#include <set>
#include <utility>

#include "cuda_runtime.h"

namespace {
std::mutex& lock = *new std::mutex;  // never destroyed, since BytePS unpins while the process exits
std::set<void*>& pinned = *new std::set<void*>;
thread_local cudaError_t last_error = cudaSuccess;
}  // namespace

extern "C" cudaError_t cudaHostRegister(void* address, size_t, unsigned) {
  std::lock_guard<std::mutex> guard(lock);
  return pinned.insert(address).second ? cudaSuccess : last_error = cudaErrorHostMemoryAlreadyRegistered;
}

extern "C" cudaError_t cudaHostUnregister(void* address) {
  std::lock_guard<std::mutex> guard(lock);
  pinned.erase(address);
  return cudaSuccess;
}

extern "C" cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

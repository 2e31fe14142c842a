// A stand-in for the CUDA runtime calls that BytePS's core makes. It is not CUDA: "device" memory is host memory, and
// every operation completes before it returns.
#pragma once

#include <cstring>

enum cudaError_t { cudaSuccess = 0, cudaErrorCudartUnloading = 4, cudaErrorHostMemoryAlreadyRegistered = 712 };
enum cudaMemcpyKind { cudaMemcpyHostToDevice = 1, cudaMemcpyDeviceToHost = 2 };
enum {
  cudaStreamNonBlocking = 1,
  cudaEventBlockingSync = 1,
  cudaEventDisableTiming = 2,
  cudaHostRegisterDefault = 0,
  cudaHostRegisterMapped = 2,
};
using cudaStream_t = struct StandInStream*;
using cudaEvent_t = struct StandInEvent*;

// In cudart.cc.
extern "C" cudaError_t cudaHostRegister(void* address, size_t bytes, unsigned flags);
extern "C" cudaError_t cudaHostUnregister(void* address);

// There is no device to choose and no pending work to wait for.
#define DOES_NOTHING(function)                \
  template <class... Arguments>               \
  inline cudaError_t function(Arguments...) { \
    return cudaSuccess;                       \
  }
DOES_NOTHING(cudaSetDevice)
DOES_NOTHING(cudaStreamSynchronize)
DOES_NOTHING(cudaStreamDestroy)
DOES_NOTHING(cudaEventRecord)
DOES_NOTHING(cudaEventSynchronize)
DOES_NOTHING(cudaEventDestroy)
#undef DOES_NOTHING

inline const char* cudaGetErrorString(cudaError_t) {
  return "error in the CUDA stand-in";
}

inline cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  if (least) *least = 0;
  if (greatest) *greatest = 0;
  return cudaSuccess;
}

inline cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  *stream = nullptr;
  return cudaSuccess;
}

inline cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  return cudaStreamCreateWithFlags(stream, flags);
}

inline cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = nullptr;
  return cudaSuccess;
}

inline cudaError_t cudaHostGetDevicePointer(void** device, void* host, unsigned /*flags*/) {
  *device = host;
  return cudaSuccess;
}

inline cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  std::memmove(to, from, bytes);
  return cudaSuccess;
}

inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t) {
  return cudaMemcpy(to, from, bytes, kind);
}

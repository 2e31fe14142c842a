// A stand-in for the NCCL calls that BytePS's core makes. It is not NCCL: see nccl.cc.
#pragma once

#include "cuda_runtime.h"

enum ncclResult_t { ncclSuccess = 0, ncclSystemError = 2 };
enum ncclRedOp_t { ncclSum = 0 };
enum ncclDataType_t {
  ncclInt8,
  ncclUint8,
  ncclInt32,
  ncclUint32,
  ncclInt64,
  ncclUint64,
  ncclFloat16,
  ncclFloat32,
  ncclFloat64,
};
struct ncclUniqueId {
  char internal[128];
};
using ncclComm_t = struct StandInCommunicator*;

inline const char* ncclGetErrorString(ncclResult_t) {
  return "the NCCL stand-in could not set up its shared memory";
}

// Every call blocks and ranks make them in one order, so there is nothing to group.
inline ncclResult_t ncclGroupStart() {
  return ncclSuccess;
}

inline ncclResult_t ncclGroupEnd() {
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id);
ncclResult_t ncclCommInitRank(ncclComm_t* result, int size, ncclUniqueId id, int rank);
ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream);

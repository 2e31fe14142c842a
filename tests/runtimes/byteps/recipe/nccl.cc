// Blocking collectives among one node's processes, through a POSIX shared-memory segment that holds a barrier and one
// slot for each rank. A message larger than a slot goes in pieces.
#include "nccl.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <ctime>

namespace {

constexpr size_t kHeaderBytes = 4096;
constexpr size_t kSlotBytes = 1 << 20;

// A new segment is all zeros, so `ready` starts false.
struct Header {
  pthread_barrier_t barrier;
  std::atomic<bool> ready;
};

struct ElementType {
  size_t bytes;
  void (*add)(char* total, const char* term, size_t bytes);
};

template <class T>
void add(char* total, const char* term, size_t bytes) {
  for (size_t i = 0; i < bytes / sizeof(T); i++) {
    reinterpret_cast<T*>(total)[i] += reinterpret_cast<const T*>(term)[i];
  }
}

template <class T>
constexpr ElementType kTypeOf = {sizeof(T), add<T>};

// In the order of ncclDataType_t. Signed integers are added as unsigned: the same bits, and overflow is defined.
constexpr ElementType kTypes[] = {
    kTypeOf<uint8_t>,  kTypeOf<uint8_t>,  kTypeOf<uint32_t>, kTypeOf<uint32_t>, kTypeOf<uint64_t>,
    kTypeOf<uint64_t>, kTypeOf<_Float16>, kTypeOf<float>,    kTypeOf<double>,
};

char* map_segment(const char* name, size_t bytes) {
  int file = shm_open(name, O_CREAT | O_RDWR, 0600);
  if (file < 0) return nullptr;
  void* segment = MAP_FAILED;
  if (ftruncate(file, bytes) == 0) {
    segment = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  }
  close(file);
  return segment == MAP_FAILED ? nullptr : static_cast<char*>(segment);
}

void create_barrier(Header* header, int size) {
  pthread_barrierattr_t attributes;
  pthread_barrierattr_init(&attributes);
  pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_barrier_init(&header->barrier, &attributes, size);
  header->ready = true;
}

}  // namespace

struct StandInCommunicator {
  char* segment;
  int size;
  int rank;

  Header* header() { return reinterpret_cast<Header*>(segment); }
  char* slot(int owner) { return segment + kHeaderBytes + owner * kSlotBytes; }
  void barrier() { pthread_barrier_wait(&header()->barrier); }
};

// The id is the segment's name.
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  static int issued = 0;
  long now = time(nullptr);
  snprintf(id->internal, sizeof id->internal, "/nccl_stand_in_%d_%ld_%d", getpid(), now, issued++);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* result, int size, ncclUniqueId id, int rank) {
  char* segment = map_segment(id.internal, kHeaderBytes + size * kSlotBytes);
  if (!segment) return ncclSystemError;
  auto* comm = new StandInCommunicator{segment, size, rank};
  if (rank == 0) create_barrier(comm->header(), size);
  while (!comm->header()->ready) usleep(1000);
  comm->barrier();
  // Every rank has it mapped now, so nothing need outlive them.
  if (rank == 0) shm_unlink(id.internal);
  *result = comm;
  return ncclSuccess;
}

ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t, int root,
                        ncclComm_t comm, cudaStream_t) {
  size_t bytes = count * kTypes[type].bytes;
  for (size_t offset = 0; offset < bytes; offset += kSlotBytes) {
    size_t piece = std::min(kSlotBytes, bytes - offset);
    memcpy(comm->slot(comm->rank), static_cast<const char*>(input) + offset, piece);
    comm->barrier();
    if (comm->rank == root) {
      char* total = static_cast<char*>(output) + offset;
      memcpy(total, comm->slot(0), piece);
      for (int peer = 1; peer < comm->size; peer++) {
        kTypes[type].add(total, comm->slot(peer), piece);
      }
    }
    // No rank may refill its slot while the root is reading.
    comm->barrier();
  }
  return ncclSuccess;
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t) {
  size_t bytes = count * kTypes[type].bytes;
  for (size_t offset = 0; offset < bytes; offset += kSlotBytes) {
    size_t piece = std::min(kSlotBytes, bytes - offset);
    if (comm->rank == root) {
      memcpy(comm->slot(root), static_cast<const char*>(input) + offset, piece);
    }
    comm->barrier();
    memcpy(static_cast<char*>(output) + offset, comm->slot(root), piece);
    // The root may not refill its slot while others are reading.
    comm->barrier();
  }
  return ncclSuccess;
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
  for (int root = 0; root < comm->size; root++) {
    const char* share = static_cast<const char*>(input) + root * count * kTypes[type].bytes;
    ncclReduce(share, output, count, type, op, root, comm, stream);
  }
  return ncclSuccess;
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  for (int root = 0; root < comm->size; root++) {
    char* share = static_cast<char*>(output) + root * count * kTypes[type].bytes;
    ncclBroadcast(input, share, count, type, root, comm, stream);
  }
  return ncclSuccess;
}

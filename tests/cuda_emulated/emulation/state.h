// What CUDA keeps for each thread, and what the emulation counts.
#pragma once

#include <c10/util/Exception.h>

#include <atomic>
#include <cstdint>

namespace emulation {

constexpr int DEVICES = 2;
constexpr int NO_CONTEXT = -1;
constexpr int64_t BACKEND_STREAM = 1;  // where Gloo stages its copies, which are no work of the caller's

struct Thread {
    int device = 0;
    int context = NO_CONTEXT;  // the device whose context is current
    int64_t streams[DEVICES] = {};
    bool inside_stand_in = false;
};

inline thread_local Thread this_thread;

enum Counter { ALLOCATIONS, TORCH_LAUNCHES, COUNTERS };  // as in device.py
inline std::atomic<int64_t> counters[COUNTERS];

inline bool is_callers_work() {
    return !this_thread.inside_stand_in && this_thread.streams[this_thread.device] != BACKEND_STREAM;
}

inline void count(Counter counter) { counters[counter] += is_callers_work(); }

inline std::atomic<bool> host_may_wait{true};

inline void wait_for_device() {
    TORCH_CHECK(host_may_wait || !is_callers_work(), "called a synchronizing CUDA operation");
}

// While launches queue up, streams.py serves these. Otherwise all work is done by the time its call returns.
enum Request { OPERATOR, RECORD, BLOCK, QUERY_EVENT, AWAIT_EVENT, QUERY_STREAM, AWAIT_STREAM, AWAIT_DEVICE };
inline std::atomic<int64_t (*)(int64_t request, int64_t device, int64_t stream, int64_t event)> streams_server;

inline bool ask(Request request, int device, int64_t stream, void* event = nullptr) {
    const auto server = streams_server.load();
    return !server || this_thread.inside_stand_in || server(request, device, stream, (int64_t)event);
}

inline void demand(Request request, int device, int64_t stream, void* event = nullptr) {
    TORCH_CHECK(ask(request, device, stream, event), "CUDA error: not permitted in a capture, or a kernel has failed");
}

}  // namespace emulation

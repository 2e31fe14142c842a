// Gives a CPU build of torch its "cuda" device type: devices, streams, events and memory. Tensors, the dispatcher,
// autograd's device threads and Gloo are then torch's own.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "memory.h"

namespace emulation {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

struct Guard final : c10::impl::DeviceGuardImplInterface {
    static int index_of(Device device) { return device.has_index() ? device.index() : this_thread.device; }
    static Stream stream(Device on, int64_t id) { return Stream(Stream::UNSAFE, Device(c10::kCUDA, index_of(on)), id); }

    c10::DeviceType type() const override { return c10::kCUDA; }
    DeviceIndex deviceCount() const noexcept override { return DEVICES; }
    Device getDevice() const override { return Device(c10::kCUDA, this_thread.device); }

    void setDevice(Device device) const override {
        TORCH_CHECK(device.index() < DEVICES, "CUDA error: invalid device ordinal");
        uncheckedSetDevice(device);
    }

    // torch calls cudaSetDevice only for a change, so a new thread on device 0 is left without a context.
    void uncheckedSetDevice(Device device) const noexcept override {
        if (device.has_index() && device.index() != this_thread.device)
            this_thread.context = this_thread.device = device.index();
    }

    Device exchangeDevice(Device device) const override {
        const Device before = getDevice();
        setDevice(device);
        return before;
    }

    Stream getStream(Device device) const override { return stream(device, this_thread.streams[index_of(device)]); }
    Stream getDefaultStream(Device device) const override { return stream(device, 0); }
    Stream getStreamFromGlobalPool(Device device, bool) const override { return stream(device, BACKEND_STREAM); }

    Stream getNewStream(Device device, int) const override {
        static std::atomic<int64_t> last{BACKEND_STREAM};
        return stream(device, ++last);
    }

    Stream exchangeStream(Stream next) const override {
        return stream(next.device(), std::exchange(this_thread.streams[next.device_index()], next.id()));
    }

    bool queryStream(const Stream& on) const override { return ask(QUERY_STREAM, on.device_index(), on.id()); }
    bool queryEvent(void* event) const override { return ask(QUERY_EVENT, 0, 0, event); }
    void block(void* event, const Stream& on) const override { demand(BLOCK, on.device_index(), on.id(), event); }
    void synchronizeEvent(void* event) const override { wait_for_device(), demand(AWAIT_EVENT, 0, 0, event); }

    void synchronizeStream(const Stream& waited) const override {
        if (waited.id() != BACKEND_STREAM) wait_for_device();
        demand(AWAIT_STREAM, waited.device_index(), waited.id());
    }

    void synchronizeDevice(const DeviceIndex) const override {
        wait_for_device();
        demand(AWAIT_DEVICE, this_thread.device, this_thread.streams[this_thread.device]);
    }

    void record(void** event, const Stream& on, DeviceIndex, c10::EventFlag) const override {
        static std::atomic<int64_t> last{0};
        if (!*event) *event = (void*)++last;
        demand(RECORD, on.device_index(), on.id(), *event);
    }
};

struct Hooks final : at::CUDAHooksInterface {
    void init() const override {}
    bool isBuilt() const override { return true; }
    bool isAvailable() const override { return true; }
    bool hasCUDA() const override { return true; }
    bool hasPrimaryContext(DeviceIndex) const override { return true; }
    DeviceIndex deviceCount() const override { return DEVICES; }
    DeviceIndex getCurrentDevice() const override { return this_thread.device; }
    bool isPinnedPtr(const void* address) const override { return Memory::pinned().holds(address); }
    at::Allocator* getPinnedMemoryAllocator() const override { return &Memory::pinned(); }
    at::Allocator* getCUDADeviceAllocator() const override { return &Memory::on_device(); }
    const at::Generator& getDefaultGenerator(DeviceIndex) const override {
        return at::detail::getDefaultCPUGenerator();
    }
};

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

}  // namespace emulation

using namespace emulation;

extern "C" {

void install() {
    // torch has made its own empty hooks by the time it is imported, and never looks at its registry again.
    static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
    new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
    c10::SetAllocator(c10::kCUDA, &Memory::on_device());
}

int64_t device_count() { return DEVICES; }
int64_t current_device() { return this_thread.device; }
int64_t exchange_device(int64_t index) { return Guard().exchangeDevice(Device(c10::kCUDA, index)).index(); }
int64_t current_stream(int64_t device) { return this_thread.streams[device]; }
int64_t current_context() { return this_thread.context; }
void set_context(int64_t device) { this_thread.context = device; }
int64_t exchange_inside_stand_in(int64_t inside) { return std::exchange(this_thread.inside_stand_in, inside); }
int64_t read_counter(int64_t counter) { return counters[counter]; }
int64_t host_may_wait_now() { return host_may_wait; }
int64_t let_host_wait(int64_t may) { return host_may_wait.exchange(may); }
void serve_streams_by(decltype(streams_server.load()) server) { streams_server = server; }
void free_what_was_held() { Memory::free_what_was_held(); }
int64_t live_bytes() { return Memory::on_device().live_bytes; }
int64_t most_bytes() { return Memory::on_device().most_bytes; }
void reset_most_bytes() { Memory::on_device().most_bytes = live_bytes(); }
void count_launch() { count(TORCH_LAUNCHES); }
int64_t is_reachable(const void* place) { return Memory::on_device().holds(place) || Memory::pinned().holds(place); }
int64_t fences_were_intact() {
    return Memory::on_device().fences_were_intact() & Memory::pinned().fences_were_intact();
}
}

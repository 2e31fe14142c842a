// The device's memory and pinned memory. Both are host memory, kept so that a stray access shows: a fresh block reads
// as NaN, so does a freed one, and each lies between two fences that are checked after every launch.
#pragma once

#include <c10/core/Allocator.h>

#include <cstring>
#include <map>
#include <mutex>
#include <vector>

#include "state.h"

namespace emulation {

class Memory final : public c10::Allocator {
    static constexpr size_t FENCE = 512;  // also the alignment of torch's caching allocator
    static constexpr unsigned char NOT_A_NUMBER = 0xff;

    const bool pinned_;
    std::mutex lock_;
    std::map<const char*, size_t> blocks_;

    explicit Memory(bool pinned) : pinned_(pinned) {}

    static inline std::mutex held_lock_;
    static inline std::vector<void*> held_;  // freed while work that uses them may still be queued

    static void release(void* address) {
        if (!streams_server.load()) return free_now(address);
        std::lock_guard<std::mutex> held(held_lock_);
        held_.push_back(address);
    }

    static void free_now(void* address) {
        char* block = static_cast<char*>(address);
        for (Memory* memory : {&on_device(), &pinned()}) {
            std::lock_guard<std::mutex> held(memory->lock_);
            const auto found = memory->blocks_.find(block);
            if (found == memory->blocks_.end()) continue;
            std::memset(block, NOT_A_NUMBER, found->second);
            asm volatile("" ::: "memory");  // or the compiler drops a store that only precedes free()
            memory->live_bytes -= found->second;
            memory->blocks_.erase(found);
            return std::free(block - FENCE);
        }
    }

public:
    size_t live_bytes = 0, most_bytes = 0;

    // Never destroyed, since tensors outlive static objects.
    static Memory& on_device() {
        static Memory* memory = new Memory(false);
        return *memory;
    }

    static Memory& pinned() {
        static Memory* memory = new Memory(true);
        return *memory;
    }

    static void free_what_was_held() {
        std::lock_guard<std::mutex> held(held_lock_);
        for (void* address : std::exchange(held_, {})) free_now(address);
    }

    c10::DataPtr allocate(size_t bytes) override {
        const c10::Device device = pinned_ ? c10::Device(c10::kCPU) : c10::Device(c10::kCUDA, this_thread.device);
        if (!bytes) return {nullptr, device};
        const size_t total = (bytes + 3 * FENCE - 1) / FENCE * FENCE;
        char* block = static_cast<char*>(std::memset(std::aligned_alloc(FENCE, total), NOT_A_NUMBER, total)) + FENCE;
        std::memset(block - FENCE, FENCE_BYTE, FENCE);
        std::memset(block + bytes, FENCE_BYTE, FENCE);
        if (!pinned_) count(ALLOCATIONS);
        std::lock_guard<std::mutex> held(lock_);
        blocks_[block] = bytes;
        most_bytes = std::max(most_bytes, live_bytes += bytes);
        return {block, block, release, device};
    }

    c10::DeleterFnPtr raw_deleter() const override { return release; }

    void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

    bool holds(const void* address) {
        std::lock_guard<std::mutex> held(lock_);
        auto block = blocks_.upper_bound(static_cast<const char*>(address));
        return block != blocks_.begin() && (--block, address <= block->first + block->second);
    }

    // Mends them too, so that one fault is reported once.
    bool fences_were_intact() {
        static const std::string intact(FENCE, FENCE_BYTE);
        std::lock_guard<std::mutex> held(lock_);
        bool all = true;
        for (const auto& [block, bytes] : blocks_)
            for (const char* fence : {block - FENCE, block + bytes})
                if (std::memcmp(fence, intact.data(), FENCE)) {
                    all = false;
                    std::memcpy(const_cast<char*>(fence), intact.data(), FENCE);
                }
        return all;
    }

private:
    static constexpr char FENCE_BYTE = 0x7f;  // huge as a number, and no NaN, which a kernel may well write
};

}  // namespace emulation

// Runs a CUDA kernel on the host: one block after another, each thread a fiber that runs until it must wait.
//
// Launches take turns at running the threads in rising and in falling order, so that a missing barrier changes the
// result whichever thread was meant to be first.
#include <setjmp.h>
#include <ucontext.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <utility>

struct Index { unsigned x, y, z; };
static Index threadIdx, blockIdx, blockDim, gridDim;

namespace block {

constexpr unsigned MOST_THREADS = 1024, STACK_BYTES = 64 << 10;
enum State { READY, AT_BARRIER, DONE };

static struct Fiber {
    jmp_buf place;  // swapcontext would make a system call at each switch
    bool exists;
    State state;
    int line;  // of the barrier at which it waits
    uint64_t given, taken;
} fibers[MOST_THREADS], *running;

static jmp_buf scheduler;
static void (*kernel)(void**);
static void** parameters;
static unsigned jitter, polls;  // microseconds; how often this launch has read the clock

static uint64_t pause(State state, uint64_t given) {
    running->state = state, running->given = given;
    if (!_setjmp(running->place)) _longjmp(scheduler, 1);
    return running->taken;
}

static void serve() {
    for (;;) kernel(parameters), pause(DONE, 0);
}

static void resume(unsigned t) {
    threadIdx = {t % blockDim.x, t / blockDim.x % blockDim.y, t / blockDim.x / blockDim.y};
    running = &fibers[t];
    if (_setjmp(scheduler)) return;
    if (std::exchange(running->exists, true)) _longjmp(running->place, 1);
    static void* stacks[MOST_THREADS];
    static ucontext_t start;
    getcontext(&start);
    start.uc_stack.ss_sp = stacks[t] = stacks[t] ? stacks[t] : malloc(STACK_BYTES);
    start.uc_stack.ss_size = STACK_BYTES;
    makecontext(&start, serve, 0);
    setcontext(&start);
}

// Each thread learns how many said yes, in the low half, and how many came, in the high half.
static bool finish_barrier(unsigned threads) {
    uint64_t votes = 0;
    int line = 0;
    for (Fiber* fiber = fibers; fiber < fibers + threads; fiber++) {
        if (fiber->state == DONE) continue;
        if (fiber->state != AT_BARRIER || (line && fiber->line != line)) return false;
        line = fiber->line, votes += (1ull << 32) + fiber->given;
    }
    for (Fiber* fiber = fibers; fiber < fibers + threads; fiber++)
        if (fiber->state == AT_BARRIER) fiber->state = READY, fiber->taken = votes;
    static unsigned seed = getpid();
    if (jitter && rand_r(&seed) % 32 == 0) usleep(rand_r(&seed) % jitter);
    return line;
}

// False if threads wait for each other for good.
static bool run(unsigned threads, bool falling) {
    for (unsigned t = 0; t < threads; t++) fibers[t].state = READY;
    do {
        for (unsigned i = 0; i < threads; i++)
            if (unsigned t = falling ? threads - 1 - i : i; fibers[t].state == READY) resume(t);
    } while (finish_barrier(threads));
    bool finished = true;
    for (unsigned t = 0; t < threads; t++)
        if (fibers[t].state != DONE) finished = fibers[t].exists = false;
    return finished;
}

static uint64_t barrier(int line, bool vote) {
    running->line = line;
    return pause(AT_BARRIER, vote);
}

static bool is_unanimous(uint64_t votes) { return votes >> 32 == (uint32_t)votes; }

template <class... Parameter, size_t... I>
void call(void (*function)(Parameter...), void** values, std::index_sequence<I...>) {
    function(*static_cast<Parameter*>(values[I])...);
}

template <class... Parameter> void call(void (*function)(Parameter...), void** values) {
    call(function, values, std::index_sequence_for<Parameter...>());
}

// Writes the size of each parameter, and returns how many there are.
template <class... Parameter> int describe(void (*)(Parameter...), long long* sizes) {
    ((*sizes++ = sizeof(Parameter)), ...);
    return sizeof...(Parameter);
}

static bool launch(void (*entry)(void**), bool falling, const unsigned* sizes, void** values) {
    kernel = entry, parameters = values;
    gridDim = {sizes[0], sizes[1], sizes[2]}, blockDim = {sizes[3], sizes[4], sizes[5]};
    const unsigned blocks = gridDim.x * gridDim.y * gridDim.z;
    for (unsigned i = 0; i < blocks; i++) {
        const unsigned b = falling ? blocks - 1 - i : i;
        blockIdx = {b % gridDim.x, b / gridDim.x % gridDim.y, b / gridDim.x / gridDim.y};
        if (!run(blockDim.x * blockDim.y * blockDim.z, falling)) return false;
    }
    return true;
}

}  // namespace block

#define EXPORT_KERNEL(name, bound)                                                                      \
    extern "C" int parameters_of_##name(long long* sizes) { return block::describe(name, sizes); }      \
    extern "C" int most_threads_of_##name() { return bound; }                                           \
    extern "C" int launch_##name(const unsigned* sizes, void** values, unsigned jitter) {               \
        static bool falling;                                                                            \
        block::jitter = jitter, block::polls = 0;                                                       \
        return block::launch([](void** given) { block::call(name, given); }, falling ^= true, sizes, values); \
    }

#include "exchange.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>
#endif

/* Nanoseconds into a wait. Yielding costs a rank with its own core almost nothing and spares it a wake-up, while a
 * rank that shares its core hands it to the peer that it waits for. A large convolution leaves ranks milliseconds
 * apart, and one that slept through that would be the late one at the next layer. */
enum { SPIN_UNTIL = 2000, YIELD_UNTIL = 20000000, RETURN_AT = 100000000 };

/* But a yield to other work, such as a data loader, loses a whole time slice, whereas a sleeper is woken ahead of that
 * work. So a slow yield suspends yielding for a multiple of the time lost, and the spin is longer meanwhile. */
enum { SLOW_YIELD = 500000, CROWDED_FOR_MULTIPLE = 20, CROWDED_AT_MOST = 200000000, CROWDED_SPIN_UNTIL = 10000 };

/* Two cache lines, since CPUs fetch them in pairs. */
enum { APART = 128 };

typedef struct {
    _Alignas(APART) _Atomic uint32_t round;
    _Atomic uint32_t sleepers;
    _Atomic uint64_t total_bytes;
    _Alignas(APART) unsigned char chunk[SLOT_BYTES];
} Slot;

struct Seat {
    _Atomic uint32_t has_attached; /* Tells a member that is gone from one that is yet to come. */
    Slot slots[2];
};

/* ---- Membership ---- */

size_t exchange_segment_bytes(size_t size) { return size * sizeof(Seat); }

static struct flock lock_of(size_t member)
{
    return (struct flock){.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = (off_t)member, .l_len = 1};
}

int exchange_attach(Exchange *exchange, int descriptor, size_t index, size_t size, uint32_t last_round)
{
    size_t bytes = exchange_segment_bytes(size);
    struct stat status;
    if (fstat(descriptor, &status) < 0)
        return errno;
    if ((size_t)status.st_size != bytes)
        return EINVAL;
    struct flock lock = lock_of(index);
    if (fcntl(descriptor, F_SETLK, &lock) < 0)
        return errno == EAGAIN || errno == EACCES ? EBUSY : errno;
    Seat *seats = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (seats == MAP_FAILED)
        return errno;
    if (atomic_exchange(&seats[index].has_attached, 1)) {
        munmap(seats, bytes);
        return EBUSY;
    }
    *exchange = (Exchange){seats, descriptor, index, size, last_round, 0};
    return 0;
}

void exchange_detach(Exchange *exchange)
{
    if (!exchange->seats)
        return;
    munmap(exchange->seats, exchange_segment_bytes(exchange->size));
    close(exchange->descriptor);
    exchange->seats = NULL;
}

bool exchange_is_lost(const Exchange *exchange, size_t member)
{
    struct flock lock = lock_of(member);
    /* The slot is read last: a member may post and then leave at any moment. */
    return atomic_load(&exchange->seats[member].has_attached) && fcntl(exchange->descriptor, F_GETLK, &lock) == 0 &&
           lock.l_type == F_UNLCK && !exchange_has_posted(exchange, member);
}

/* ---- Sleeping ---- */

static int64_t now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

static void relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void yield_core(Exchange *exchange, int64_t before)
{
    sched_yield();
    int64_t after = now(), pause = (after - before) * CROWDED_FOR_MULTIPLE;
    if (after - before > SLOW_YIELD)
        exchange->crowded_until = after + (pause < CROWDED_AT_MOST ? pause : CROWDED_AT_MOST);
}

/* Sleeps until the slot may show `round`, for at most `nanoseconds`. Returns false if a signal came. */
static bool sleep_on(Slot *slot, uint32_t round, int64_t nanoseconds)
{
#ifdef SYS_futex
    /* The poster stores the round and then reads the sleepers; this does the reverse, so one of them sees the other. */
    atomic_fetch_add(&slot->sleepers, 1);
    uint32_t seen = atomic_load(&slot->round);
    struct timespec limit = {0, (long)nanoseconds};
    bool interrupted = seen != round && syscall(SYS_futex, &slot->round, FUTEX_WAIT, seen, &limit, NULL, 0) < 0 &&
                       errno == EINTR;
    atomic_fetch_sub(&slot->sleepers, 1);
    return !interrupted;
#else
    (void)slot, (void)round;
    struct timespec nap = {0, nanoseconds < 100000 ? (long)nanoseconds : 100000};
    return nanosleep(&nap, NULL) == 0;
#endif
}

static void wake_sleepers(Slot *slot)
{
#ifdef SYS_futex
    if (atomic_load(&slot->sleepers))
        syscall(SYS_futex, &slot->round, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
#else
    (void)slot;
#endif
}

/* ---- Rounds ---- */

static Slot *slot_of(const Exchange *exchange, size_t member)
{
    return &exchange->seats[member].slots[exchange->round % 2];
}

void exchange_post(Exchange *exchange, const void *chunk, size_t bytes, uint64_t total_bytes)
{
    exchange->round++;
    Slot *slot = slot_of(exchange, exchange->index);
    if (bytes)
        memcpy(slot->chunk, chunk, bytes);
    atomic_store_explicit(&slot->total_bytes, total_bytes, memory_order_relaxed);
    atomic_store(&slot->round, exchange->round);
    wake_sleepers(slot);
}

bool exchange_has_posted(const Exchange *exchange, size_t member)
{
    return atomic_load_explicit(&slot_of(exchange, member)->round, memory_order_acquire) == exchange->round;
}

bool exchange_await(Exchange *exchange, bool spin_first)
{
    int64_t start = now();
    for (size_t member = 0; member < exchange->size; member++)
        while (!exchange_has_posted(exchange, member)) {
            int64_t waited = now() - start;
            bool crowded = start < exchange->crowded_until;
            if (spin_first && waited < (crowded ? CROWDED_SPIN_UNTIL : SPIN_UNTIL))
                relax();
            else if (spin_first && !crowded && waited < YIELD_UNTIL)
                yield_core(exchange, start + waited);
            else if (waited >= RETURN_AT || !sleep_on(slot_of(exchange, member), exchange->round, RETURN_AT - waited))
                return false;
        }
    return true;
}

uint64_t exchange_total_bytes(const Exchange *exchange, size_t member)
{
    return atomic_load_explicit(&slot_of(exchange, member)->total_bytes, memory_order_relaxed);
}

const void *exchange_chunk(const Exchange *exchange, size_t member) { return slot_of(exchange, member)->chunk; }

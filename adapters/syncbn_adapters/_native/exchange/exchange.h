/* Rounds of an allgather through a shared segment. Nothing here needs the GIL.
 *
 * Each member owns two slots and uses them in turn. In a round it writes its slot, publishes the round's number there,
 * and reads every peer's slot once that shows the same number. Two slots suffice: a member reuses one only after all
 * peers have posted the round between, which they do after reading. Numbers are only compared for equality, so they
 * may wrap.
 *
 * A member holds a POSIX lock on the byte at its index. The system drops it when the process ends, even as a zombie,
 * and forked children do not inherit it. So a free byte means a lost member, with no process ids involved.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { SLOT_BYTES = 65536, MOST_MEMBERS = 4096 };

typedef struct Seat Seat;

typedef struct {
    Seat *seats; /* NULL once detached */
    int descriptor;
    size_t index, size;
    uint32_t round;
    int64_t crowded_until; /* Until then, other work is taken to want this core. */
} Exchange;

size_t exchange_segment_bytes(size_t size);

/* Returns 0 and takes over the descriptor, or returns an errno: EBUSY if the index is or was taken. */
int exchange_attach(Exchange *exchange, int descriptor, size_t index, size_t size, uint32_t last_round);

/* Writes nothing to the segment, so it is harmless in a forked child. */
void exchange_detach(Exchange *exchange);

/* Begins the next round with `bytes` (at most SLOT_BYTES) of a payload of `total_bytes`. */
void exchange_post(Exchange *exchange, const void *chunk, size_t bytes, uint64_t total_bytes);

/* Returns true once all have posted this round, or false after about 0.1 s or a signal. */
bool exchange_await(Exchange *exchange, bool spin_first);

bool exchange_has_posted(const Exchange *exchange, size_t member);

/* Whether the member has gone without posting this round. */
bool exchange_is_lost(const Exchange *exchange, size_t member);

/* What a member posted this round. The count is a peer's word: compare it, but never index by it. */
uint64_t exchange_total_bytes(const Exchange *exchange, size_t member);
const void *exchange_chunk(const Exchange *exchange, size_t member);

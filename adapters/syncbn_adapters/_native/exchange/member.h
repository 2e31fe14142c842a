/* A member of a segment as Python holds it, and the shortcut by which a step gathers without Python. */
#pragma once

#include "../calls.h"

typedef struct Member Member;

/* NULL, with an exception set, if it is no member. */
Member *member_of(PyObject *capsule);
size_t member_count(const Member *member);

/* With the GIL. Takes the member for one `member_try_gather`, unless `allgather` would refuse or need several rounds. */
bool member_claim(Member *member, size_t bytes);

/* Without the GIL. True if every message came soon, with this size and these first bytes. Otherwise the round stays
 * open, and an `allgather` of the same message takes it up, with its clock and its reports. `rows` may be NULL. */
bool member_try_gather(Member *member, const void *message, size_t bytes, size_t header_bytes, void *rows);

/* With the GIL, after a claim. */
void member_release(Member *member);

/* With the GIL. A member that leaves a round open is out of step for good. */
void member_abandon_open_round(Member *member);

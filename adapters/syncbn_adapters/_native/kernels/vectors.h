/* The vector types of an isa_*.c file, which defines VECTOR_BYTES and TARGET first.
 *
 * That file then defines the functions below. A `count` is at most one vector's lanes. Memory past it is not touched,
 * and lanes past it load as zero.
 *
 *     load_words, store_words        32-bit items
 *     load_halves, store_halves      16-bit items, in the low bits of the lanes
 *     load_float16, store_float16    IEEE half precision, to and from floats
 *     sum_floats, sum_doubles        the sum of the lanes
 *     max_floats, max_doubles        the larger in each lane, or the second if that is NaN; min_ likewise
 */
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#include "kernels.h"

#define INLINE static inline __attribute__((always_inline)) TARGET

typedef float floats __attribute__((vector_size(VECTOR_BYTES)));
typedef double doubles __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t words __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t integers __attribute__((vector_size(VECTOR_BYTES)));
typedef uint64_t double_words __attribute__((vector_size(VECTOR_BYTES)));

enum { WORDS = VECTOR_BYTES / 4 };

/* The hardware's prefetcher stops at the end of each page. A hint never faults, so it may point past the array.
 * It is for the second level of the cache, which can have more lines on their way than the first. */
INLINE void fetch_ahead(const void *address) { __builtin_prefetch((const void *)((uintptr_t)address + 2048), 0, 2); }

/* All ones in the first `count` lanes. */
INLINE words first_words(size_t count)
{
    static const int32_t ramp[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    integers lanes;
    memcpy(&lanes, ramp, sizeof lanes);
    return (words)(lanes < (int32_t)count);
}

INLINE words choose(integers condition, words if_true, words if_false)
{
    return ((words)condition & if_true) | (~(words)condition & if_false);
}

#pragma once

#include "kernels.h"

enum { MOST_PARTS = 64, SMALLEST_PART_BYTES = 1 << 18 };

/* For work that is bound by memory. */
static inline size_t parts_of_bytes(size_t bytes, size_t threads)
{
    return larger(1, smaller(smaller(threads, MOST_PARTS), bytes / SMALLEST_PART_BYTES));
}

typedef void (*PartFunction)(void *context, size_t part);

/* Calls `function` once for each part and returns when all are done. It uses fewer threads if it cannot get all. */
void run_parts(PartFunction function, void *context, size_t parts, size_t threads);

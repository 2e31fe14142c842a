#include "checksum.h"

#include <string.h>

#include "kernels.h"
#include "threads.h"

enum { MOST_PARTS = 64, SMALLEST_PART_BYTES = 1 << 18 };

typedef struct {
    const char *bytes;
    size_t blocks, parts;
    uint64_t results[MOST_PARTS];
} Job;

static uint64_t mix(uint64_t state, uint64_t word)
{
    state = (state ^ word) * 0x9e3779b97f4a7c15u;
    return state ^ state >> 32;
}

static uint64_t of_blocks(const char *bytes, size_t blocks)
{
    Fletcher sums = {{0}, {0}};
    add_blocks(bytes, blocks, &sums);
    uint64_t result = 0;
    for (size_t i = 0; i < BLOCK_WORDS; i++)
        result = mix(mix(result, sums.plain[i]), sums.weighted[i]);
    return result;
}

static void sum_part(void *context, size_t part)
{
    Job *job = context;
    size_t first = job->blocks * part / job->parts, end = job->blocks * (part + 1) / job->parts;
    job->results[part] = of_blocks(job->bytes + first * BLOCK_BYTES, end - first);
}

uint64_t checksum_of(const void *bytes, size_t count, size_t threads)
{
    if (!count)
        return 0;
    size_t parts = larger(1, smaller(smaller(threads, MOST_PARTS), count / SMALLEST_PART_BYTES));
    Job job = {bytes, count / BLOCK_BYTES, parts, {0}};
    run_parts(sum_part, &job, job.parts, threads);
    char rest[BLOCK_BYTES] = {0};
    memcpy(rest, job.bytes + job.blocks * BLOCK_BYTES, count % BLOCK_BYTES);
    uint64_t result = of_blocks(rest, 1);
    for (size_t part = 0; part < job.parts; part++)
        result = mix(result, job.results[part]);
    return result;
}

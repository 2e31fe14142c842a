#include "checksum.h"

#include <string.h>

#include "kernels.h"
#include "threads.h"

enum { STREAMS = 8, BLOCK_BYTES = STREAMS * sizeof(uint64_t), MOST_PARTS = 64, SMALLEST_PART_BYTES = 1 << 18 };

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

/* Fletcher's two sums, of which the second depends on the order. A word's high half is folded into its low one, as
 * sign bits would otherwise cancel in pairs. */
static uint64_t of_blocks(const char *bytes, size_t blocks)
{
    typedef uint64_t pair __attribute__((vector_size(16)));
    pair plain[STREAMS / 2] = {{0}}, weighted[STREAMS / 2] = {{0}};
    for (size_t block = 0; block < blocks; block++)
        for (size_t i = 0; i < STREAMS / 2; i++) {
            pair read;
            memcpy(&read, bytes + block * BLOCK_BYTES + i * sizeof read, sizeof read);
            plain[i] += read ^ read >> 32;
            weighted[i] += plain[i];
        }
    uint64_t result = 0;
    for (size_t i = 0; i < STREAMS; i++)
        result = mix(mix(result, plain[i / 2][i % 2]), weighted[i / 2][i % 2]);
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

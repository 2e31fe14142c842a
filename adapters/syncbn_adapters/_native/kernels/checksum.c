#include "checksum.h"

#include <string.h>

#include "kernels.h"
#include "threads.h"

enum { BUFFERED_BLOCKS = 32 };

typedef struct {
    const Frame *frame;
    const char *bytes;
    size_t count, parts, workers;
    uint64_t results[MOST_PARTS];
} Job;

static uint64_t mix(uint64_t state, uint64_t word)
{
    state = (state ^ word) * 0x9e3779b97f4a7c15u;
    return state ^ state >> 32;
}

static size_t start_of_part(const Job *job, size_t part)
{
    return part == job->parts ? job->count : job->count / BLOCK_BYTES * part / job->parts * BLOCK_BYTES;
}

static void sum_part(Job *job, size_t part)
{
    HashLanes lanes = {{0}, {0}};
    size_t at = start_of_part(job, part), end = start_of_part(job, part + 1);
    if (job->frame->axes == 1 && job->frame->along[0].whole == job->count) { /* unpadded, and so read where it lies */
        add_blocks(job->bytes + at, (end - at) / BLOCK_BYTES, &lanes);
        at = end - (end - at) % BLOCK_BYTES;
    }
    uint64_t result = 0;
    for (char buffer[BUFFERED_BLOCKS * BLOCK_BYTES]; at < end; at += sizeof buffer) {
        size_t count = smaller(sizeof buffer, end - at), blocks = (count + BLOCK_BYTES - 1) / BLOCK_BYTES;
        result |= !read_framed(job->frame, job->bytes, at, count, buffer);
        memset(buffer + count, 0, blocks * BLOCK_BYTES - count);
        add_blocks(buffer, blocks, &lanes);
    }
    result = mix(0, result);
    for (size_t i = 0; i < BLOCK_WORDS; i++)
        result = mix(result, (uint64_t)lanes.state[i] << 32 | lanes.total[i]);
    job->results[part] = result;
}

static void sum_share(void *context, size_t worker)
{
    Job *job = context;
    for (size_t part = job->parts * worker / job->workers; part < job->parts * (worker + 1) / job->workers; part++)
        sum_part(job, part);
}

/* The parts do not depend on the threads, which may be others by the time that the checksum is taken again. */
uint64_t checksum_of(const Frame *frame, const void *padded, size_t count, size_t threads)
{
    Job job = {frame, padded, count, parts_of_bytes(count, MOST_PARTS), parts_of_bytes(count, threads), {0}};
    run_parts(sum_share, &job, job.workers, threads);
    uint64_t result = 0;
    for (size_t part = 0; part < job.parts; part++)
        result = mix(result, job.results[part]);
    return result;
}

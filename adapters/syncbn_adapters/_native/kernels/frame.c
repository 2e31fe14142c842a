#include "frame.h"

#include <string.h>

#include "kernels.h"
#include "threads.h"

static size_t run_length(const Frame *frame) { return frame->along[0].inner; }

/* For the run after the last, it is the end of the padded array. */
static size_t start_of_run(const Frame *frame, size_t run)
{
    size_t start = frame->along[0].before, stride = frame->along[0].whole;
    for (size_t axis = 1; axis < frame->axes; axis++) {
        start += (frame->along[axis].before + run % frame->along[axis].inner) * stride;
        run /= frame->along[axis].inner;
        stride *= frame->along[axis].whole;
    }
    return run ? stride : start;
}

static bool are_zero(const char *bytes, size_t count)
{
    return !count || (!bytes[0] && !memcmp(bytes, bytes + 1, count - 1));
}

bool read_framed(const Frame *frame, const char *padded, size_t first, size_t count, char *into)
{
    size_t length = run_length(frame), run = first / length, skipped = first % length, start = start_of_run(frame, run);
    bool is_clean = first || are_zero(padded, start);
    for (size_t taken; count; count -= taken, into += taken, skipped = 0) {
        taken = smaller(count, length - skipped);
        memcpy(into, padded + start + skipped, taken);
        if (skipped + taken == length) {
            size_t end = start + length;
            start = start_of_run(frame, ++run);
            is_clean &= are_zero(padded + end, start - end);
        }
    }
    return is_clean;
}

typedef struct {
    const Frame *frame;
    const char *array;
    char *padded;
    size_t runs, parts;
} Writing;

static void write_part(void *context, size_t part)
{
    const Writing *job = context;
    size_t length = run_length(job->frame), run = job->runs * part / job->parts, start = start_of_run(job->frame, run);
    while (run < job->runs * (part + 1) / job->parts) {
        size_t end = start + length;
        memcpy(job->padded + start, job->array + run * length, length);
        start = start_of_run(job->frame, ++run);
        memset(job->padded + end, 0, start - end);
    }
}

void write_framed(const Frame *frame, const char *array, size_t count, char *padded, size_t threads)
{
    Writing job = {frame, array, padded, count / run_length(frame), parts_of_bytes(count, threads)};
    memset(padded, 0, start_of_run(frame, 0));
    run_parts(write_part, &job, job.parts, threads);
}

#include "passes.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "pages.h"
#include "threads.h"

/* Below this many elements, a part is not worth waking a thread. */
enum { SMALLEST_PART = 32768 };

/* ---- Cutting the work into parts, one a thread, and parts into tiles ---- */

typedef enum { BY_CHANNEL, BY_ROW, BY_POSITION } Cut;

typedef struct {
    const Dense *dense;
    const Operands *operands;
    Tile whole;
    Walk walk;
    Cut cut;
    size_t parts;
} Pass;

static Walk choose_walk(const Dense *dense, const Operands *operands)
{
    /* Short planes leave vectors part empty, but columns have a set-up cost that only enough rows repay. */
    return dense->inner == 1 || (!operands->keep && dense->inner < 32 && dense->outer >= 4 * dense->inner) ? COLUMNS : PLANES;
}

/* The cut depends on the shape and the thread count alone, which makes the results reproducible. */
static Pass prepare_pass(const Dense *dense, const Operands *operands, size_t first_channel, size_t channels)
{
    Pass pass = {
        .dense = dense,
        .operands = operands,
        .whole = {.start = first_channel * dense->inner,
                  .rows = dense->outer,
                  .row_stride = dense->channels * dense->inner,
                  .first_channel = first_channel,
                  .channels = channels,
                  .channel_stride = dense->inner,
                  .length = dense->inner},
        .walk = choose_walk(dense, operands),
        .parts = larger(1, smaller(dense->threads, dense->outer * channels * dense->inner / SMALLEST_PART)),
    };
    if (pass.walk == COLUMNS)
        pass.cut = dense->outer >= 32 * pass.parts ? BY_ROW : BY_CHANNEL;
    else if (channels % pass.parts == 0 || channels >= 8 * pass.parts)
        pass.cut = BY_CHANNEL;
    else
        pass.cut = dense->outer >= 8 * pass.parts ? BY_ROW : BY_POSITION;
    return pass;
}

/* Shrinks `*extent` to one part's share of it, and returns where that share begins. */
static size_t take_share(size_t *extent, size_t part, size_t parts)
{
    size_t even = *extent / parts, spare = *extent % parts;
    *extent = even + (part < spare);
    return part * even + smaller(part, spare);
}

static void skip_channels(Tile *box, size_t count)
{
    box->first_channel += count;
    box->start += count * box->channel_stride;
}

static Tile box_of_part(const Pass *pass, size_t part)
{
    Tile box = pass->whole;
    if (pass->cut == BY_CHANNEL)
        skip_channels(&box, take_share(&box.channels, part, pass->parts));
    else if (pass->cut == BY_ROW)
        box.start += take_share(&box.rows, part, pass->parts) * box.row_stride;
    else
        box.start += take_share(&box.length, part, pass->parts);
    return box;
}

/* Moves the next tile out of `box`, or returns false if nothing is left. */
static bool take_tile(const Pass *pass, Tile *box, Tile *tile)
{
    *tile = *box;
    tile->channels = smaller(box->channels, pass->walk == COLUMNS ? TILE_WIDTH / box->length : TILE_WIDTH);
    skip_channels(box, tile->channels);
    box->channels -= tile->channels;
    return tile->rows && tile->channels && tile->length;
}

static bool is_empty(const Dense *dense) { return !dense->outer || !dense->channels || !dense->inner; }

static void prepare_output(const Pass *pass)
{
    const Dense *dense = pass->dense;
    if (pass->operands->out)
        prepare_pages(pass->operands->out, activation_bytes(dense), pass->parts, dense->threads);
}

/* ---- Masks ---- */

void *widen_mask(const Dense *dense, const unsigned char *mask, size_t *count)
{
    size_t positions = dense->outer * dense->inner, kept = 0;
    void *keep = malloc(larger(positions, 1) * (dense->dtype == FLOAT64 ? 8 : 4));
    if (!keep)
        return NULL;
    for (size_t position = 0; position < positions; position++)
        kept += mask[position] != 0;
    if (dense->dtype == FLOAT64)
        for (size_t position = 0; position < positions; position++)
            ((int64_t *)keep)[position] = -(mask[position] != 0);
    else
        for (size_t position = 0; position < positions; position++)
            ((int32_t *)keep)[position] = -(mask[position] != 0);
    *count = kept;
    return keep;
}

/* The first position from this one on that counts, going round. There must be one. */
static size_t next_kept(const Dense *dense, const int32_t *keep, size_t position)
{
    size_t positions = dense->outer * dense->inner, width = dense->dtype == FLOAT64 ? 2 : 1;
    while (keep && !keep[position * width])
        position = position + 1 == positions ? 0 : position + 1;
    return position;
}

/* ---- Sums ---- */

typedef struct {
    Pass pass;
    Sums sums;
    double *private_sums; /* Where parts share channels, those after the first add here. */
} SumPass;

static Sums sums_of_part(const SumPass *job, size_t part)
{
    if (!job->private_sums || part == 0)
        return job->sums;
    size_t channels = job->pass.dense->channels;
    double *own = job->private_sums + 2 * channels * (part - 1);
    return (Sums){job->sums.centre, own, own + channels, job->sums.output};
}

static void sum_part(void *context, size_t part)
{
    const SumPass *job = context;
    const Pass *pass = &job->pass;
    Sums sums = sums_of_part(job, part);
    for (Tile box = box_of_part(pass, part), tile; take_tile(pass, &box, &tile);)
        pass->dense->loops->sum[pass->walk](pass->operands, &tile, &sums);
}

/* Sets the sums of the channels from `first` up to `end`. */
static bool sum_channels(const Dense *dense, const Operands *operands, Sums sums, size_t first, size_t end)
{
    SumPass job = {prepare_pass(dense, operands, first, end - first), sums, NULL};
    size_t parts = job.pass.parts;
    if (parts > 1 && job.pass.cut != BY_CHANNEL) {
        job.private_sums = calloc(parts - 1, 2 * dense->channels * sizeof(double));
        if (!job.private_sums)
            return false;
    }
    memset(sums.plain + first, 0, (end - first) * sizeof(double));
    memset(sums.weighted + first, 0, (end - first) * sizeof(double));
    prepare_output(&job.pass);
    run_parts(sum_part, &job, parts, dense->threads);
    for (size_t part = 1; job.private_sums && part < parts; part++) {
        Sums own = sums_of_part(&job, part);
        for (size_t channel = first; channel < end; channel++) {
            sums.plain[channel] += own.plain[channel];
            sums.weighted[channel] += own.weighted[channel];
        }
    }
    free(job.private_sums);
    return true;
}

static double round_for(Dtype dtype, double centre) { return dtype == FLOAT64 ? centre : (float)centre; }

static bool zero_both(const Dense *dense, double *first, double *second)
{
    for (size_t channel = 0; channel < dense->channels; channel++)
        first[channel] = second[channel] = 0;
    return true;
}

bool compute_gradient_sums(const Dense *dense, const Operands *operands, const double *mean, const Affine *output,
                           double *centre, double *sum_dy, double *sum_dy_centred)
{
    if (is_empty(dense))
        return zero_both(dense, sum_dy, sum_dy_centred);
    for (size_t channel = 0; channel < dense->channels; channel++)
        centre[channel] = round_for(dense->dtype, mean[channel]);
    bool done = sum_channels(dense, operands, (Sums){centre, sum_dy, sum_dy_centred, output}, 0, dense->channels);
    for (size_t channel = 0; channel < dense->channels; channel++)
        sum_dy_centred[channel] -= (mean[channel] - centre[channel]) * sum_dy[channel];
    return done;
}

/* ---- Moments ----
 *
 * With d = x - centre, mean = centre + sum(d) / n and M2 = sum(d^2) - sum(d)^2 / n. That takes one pass, and is
 * accurate as long as the centre is near the mean. So the centre is the mean of a few samples, the sums themselves
 * show whether it was near enough, and the rare channel where it was not is summed again about the mean just found.
 */

static void guess_centres(const Dense *dense, const Operands *operands, double *centre)
{
    size_t count = dense->outer * dense->inner;
    /* Planes are dear to sample and cheap to sum again one by one; columns are the opposite. */
    size_t samples = smaller(count, choose_walk(dense, operands) == COLUMNS || count > 4096 ? 8 : 1);
    memset(centre, 0, dense->channels * sizeof(double));
    for (size_t sample = 0; sample < samples; sample++) {
        /* Steps of the golden ratio fall in step with no image's width, so they do not all land on a border. */
        double fraction = (double)(((sample + 1) * 40503) % 65536) / 65536;
        size_t position = count == samples ? sample : (size_t)(fraction * (double)count);
        position = next_kept(dense, operands->keep, position);
        size_t start = position / dense->inner * dense->channels * dense->inner + position % dense->inner;
        dense->loops->add_sample(operands->x, start, dense->inner, dense->channels, 1.0 / (double)samples, centre);
    }
    for (size_t channel = 0; channel < dense->channels; channel++)
        centre[channel] = round_for(dense->dtype, centre[channel]);
}

/* Whether the subtraction in M2 would lose more than three bits. Also true of NaN. */
static bool is_off_centre(Sums sums, size_t channel, double per_value)
{
    return !(sums.plain[channel] * per_value * sums.plain[channel] <= 0.875 * sums.weighted[channel]);
}

static bool recentre(const Dense *dense, const Operands *operands, Sums sums, double *centre, double per_value)
{
    /* Neighbouring columns share cache lines, so they are summed again together. */
    size_t reach = choose_walk(dense, operands) == COLUMNS ? 64 : 1;
    for (size_t first = 0; first < dense->channels; first++) {
        if (!is_off_centre(sums, first, per_value))
            continue;
        size_t last = first;
        for (size_t next = first + 1; next < dense->channels && next <= last + reach; next++)
            if (is_off_centre(sums, next, per_value))
                last = next;
        for (size_t channel = first; channel <= last; channel++)
            centre[channel] = round_for(dense->dtype, centre[channel] + sums.plain[channel] * per_value);
        if (!sum_channels(dense, operands, sums, first, last + 1))
            return false;
        first = last;
    }
    return true;
}

bool compute_moments(const Dense *dense, const Operands *operands, size_t count, double *centre, double *mean, double *m2)
{
    if (!count)
        return zero_both(dense, mean, m2);
    Sums sums = {centre, mean, m2, NULL};
    double per_value = 1.0 / (double)count;
    guess_centres(dense, operands, centre);
    bool done = sum_channels(dense, operands, sums, 0, dense->channels) &&
                recentre(dense, operands, sums, centre, per_value);
    for (size_t channel = 0; channel < dense->channels; channel++) {
        double offset = sums.plain[channel] * per_value;
        double squares = sums.weighted[channel] - offset * sums.plain[channel];
        mean[channel] = centre[channel] + offset;
        m2[channel] = squares < 0 ? 0 : squares; /* Squares that underflow can leave it negative. */
    }
    return done;
}

/* ---- Maps ---- */

typedef struct {
    Pass pass;
    const Affine *affine;
} MapPass;

static void map_part(void *context, size_t part)
{
    const MapPass *job = context;
    const Pass *pass = &job->pass;
    for (Tile box = box_of_part(pass, part), tile; take_tile(pass, &box, &tile);)
        pass->dense->loops->map[pass->walk](pass->operands, &tile, job->affine);
}

void apply_affine(const Dense *dense, const Operands *operands, const Affine *affine)
{
    if (is_empty(dense))
        return;
    MapPass job = {prepare_pass(dense, operands, 0, dense->channels), affine};
    prepare_output(&job.pass);
    run_parts(map_part, &job, job.pass.parts, dense->threads);
}

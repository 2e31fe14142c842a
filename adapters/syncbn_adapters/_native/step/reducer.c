/* No fused multiply-add: a rank without the extension takes the same steps in NumPy, and must get the same bits. */
#ifdef __clang__
#pragma STDC FP_CONTRACT OFF
#else
#pragma GCC optimize("fp-contract=off")
#endif

#include "reducer.h"

static void widen(Vector vector, size_t width, double otherwise, double *to)
{
    if (vector.address)
        loops_for(vector.dtype)->widen(vector.address, width, to);
    else
        for (size_t c = 0; c < width; c++)
            to[c] = otherwise;
}

static void narrow(const double *from, size_t width, Vector vector)
{
    if (vector.address)
        loops_for(vector.dtype)->narrow(from, width, vector.address);
}

static void move_buffers(const Running *running, size_t width, double count, const double *restrict mean,
                         const double *restrict m2, double *restrict running_mean, double *restrict running_var)
{
    for (size_t c = 0; c < width; c++)
        if (!is_usable(count, mean[c], m2[c]))
            return;
    double momentum = running->momentum;
    if (running->counter) {
        if (running->cumulative)
            momentum = cumulative_momentum((double)*running->counter);
        *running->counter = (int64_t)((uint64_t)*running->counter + 1);
    }
    widen(running->mean, width, 0, running_mean);
    widen(running->var, width, 0, running_var);
    for (size_t c = 0; c < width; c++)
        blend_running_stats(count, mean[c], m2[c], momentum, &running_mean[c], &running_var[c]);
    narrow(running_mean, width, running->mean);
    narrow(running_var, width, running->var);
}

/* With a constant number of ranks, the compiler unrolls the loops over them and vectorises the one over channels. */
#define FOR_RANKS(loop, rows, ...)                                                                                     \
    (rows.ranks == 1   ? loop((Rows){rows.words, 1, rows.width}, __VA_ARGS__)                                          \
     : rows.ranks == 2 ? loop((Rows){rows.words, 2, rows.width}, __VA_ARGS__)                                          \
     : rows.ranks == 4 ? loop((Rows){rows.words, 4, rows.width}, __VA_ARGS__)                                          \
     : rows.ranks == 8 ? loop((Rows){rows.words, 8, rows.width}, __VA_ARGS__)                                          \
                       : loop(rows, __VA_ARGS__))
#define LOOP static inline __attribute__((always_inline))

LOOP double merge_channels(Rows rows, double *restrict mean, double *restrict m2)
{
    double count = 0;
    for (long long c = 0; c < rows.width; c++)
        merge_moments(rows, c, &count, &mean[c], &m2[c]);
    return count;
}

LOOP void factor_channels(Rows rows, const double *statistics, double *restrict of_x, double *restrict constant)
{
    const double *invstd = statistics + INVSTDS * rows.width, *scale = statistics + SCALES * rows.width;
    double count = statistics[COUNTS * rows.width];
    for (long long c = 0; c < rows.width; c++) {
        double mean_dy, slope;
        gradient_factors(rows, c, count, invstd[c], &mean_dy, &slope);
        /* Multiplied out, the input gradient is an affine map like the output. */
        of_x[c] = -scale[c] * slope;
        constant[c] = -scale[c] * mean_dy;
    }
}

void reduce_moments(Rows rows, Vector weight, const Running *running, double eps, double *room, double *statistics)
{
    size_t width = (size_t)rows.width;
    double *restrict m2 = room, *restrict mean = statistics + MEANS * width;
    double *restrict invstd = statistics + INVSTDS * width, *restrict scale = statistics + SCALES * width;
    double count = FOR_RANKS(merge_channels, rows, mean, m2);
    widen(weight, width, 1, scale);
    for (size_t c = 0; c < width; c++) {
        invstd[c] = inverse_std(count, m2[c], eps);
        scale[c] *= invstd[c];
    }
    for (size_t c = 0; c < width; c++)
        statistics[COUNTS * width + c] = count;
    for (size_t c = 0; c < width; c++)
        statistics[MEAN_REMAINDERS * width + c] = mean[c] - (float)mean[c];
    if (running->mean.address)
        move_buffers(running, width, count, mean, m2, room + width, room + 2 * width);
}

Affine output_map(const double *statistics, size_t width, Vector bias, Activation activation, double *room)
{
    widen(bias, width, 0, room);
    return (Affine){statistics + MEANS * width, statistics + SCALES * width, room, NULL, activation, NULL};
}

Affine gradient_map(Rows rows, const double *statistics, double *room)
{
    size_t width = (size_t)rows.width;
    FOR_RANKS(factor_channels, rows, statistics, room, room + width);
    return (Affine){statistics + MEANS * width, room, room + width, statistics + SCALES * width, {NO_ACTIVATION, 0}, NULL};
}

void write_parameter_gradients(Rows own, const double *statistics, Vector dweight, Vector dbias, double *room)
{
    size_t width = (size_t)own.width;
    const double *sum_dy = own.words + VECTORS, *sum_dy_centred = sum_dy + width;
    for (size_t c = 0; c < width; c++)
        room[c] = sum_dy_centred[c] * statistics[INVSTDS * width + c];
    narrow(room, width, dweight);
    narrow(sum_dy, width, dbias);
}

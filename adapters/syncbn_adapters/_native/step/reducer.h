/* The per-channel work of a step. It trusts its arguments and needs no GIL. */
#pragma once

#include <stdint.h>

#include "arguments.h"
#include "core_maths.h"

/* A call's statistics, one field a row, as in `_torch/common/inputs.py`. */
enum { COUNTS, MEANS, INVSTDS, SCALES, MEAN_REMAINDERS, STATISTICS_ROWS };

/* How many doubles a channel the `room` of these functions holds. */
enum { ROOM_ROWS = 3 };

typedef struct {
    Vector mean, var;
    int64_t *counter; /* may be NULL */
    bool cumulative;
    double momentum;
} Running;

/* Merges forward messages, and moves the buffers if there are any. */
void reduce_moments(Rows rows, Vector weight, const Running *running, double eps, double *room, double *statistics);

Affine output_map(const double *statistics, size_t width, Vector bias, Activation activation, double *room);

/* From backward messages. */
Affine gradient_map(Rows rows, const double *statistics, double *room);

/* From this rank's own message. */
void write_parameter_gradients(Rows own, const double *statistics, Vector dweight, Vector dbias, double *room);

/* The passes over whole activations. They trust their arguments and need no GIL. */
#pragma once

#include "kernels.h"

/* Dense activations. */
typedef struct {
    Dtype dtype;
    size_t outer, channels, inner, threads;
    const Loops *loops;
} Dense;

static inline size_t activation_bytes(const Dense *dense)
{
    return dense->outer * dense->channels * dense->inner * item_bytes(dense->dtype);
}

/* A boolean mask of [outer, inner] as `Operands.keep`, to be freed; NULL if out of memory. It also counts. */
void *widen_mask(const Dense *dense, const unsigned char *mask, size_t *count);

/* These two return false if they run out of memory. `centre` is room for one double a channel, and `output`
 * is that of `Sums`. */
bool compute_moments(const Dense *dense, const Operands *operands, size_t count, double *centre, double *mean, double *m2);
bool compute_gradient_sums(const Dense *dense, const Operands *operands, const double *mean, const Affine *output,
                           double *centre, double *sum_dy, double *sum_dy_centred);

void apply_affine(const Dense *dense, const Operands *operands, const Affine *affine);

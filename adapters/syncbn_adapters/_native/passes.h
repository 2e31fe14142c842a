/* The passes over whole activations. They trust their arguments and need no GIL. */
#pragma once

#include "kernels.h"

typedef struct {
    Dtype dtype;
    size_t outer, channels, inner, threads;
    const Loops *loops;
} Plan;

static inline size_t item_bytes(Dtype dtype) { return dtype == FLOAT64 ? 8 : dtype == FLOAT32 ? 4 : 2; }

static inline size_t activation_bytes(const Plan *plan)
{
    return plan->outer * plan->channels * plan->inner * item_bytes(plan->dtype);
}

/* These two return false if they run out of memory. */
bool compute_moments(const Plan *plan, const void *x, double *mean, double *m2);
bool compute_gradient_sums(const Plan *plan, const Operands *operands, const double *mean, double *sum_dy,
                           double *sum_dy_centred);

void apply_affine(const Plan *plan, const Operands *operands, const Affine *affine);

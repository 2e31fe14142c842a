/* The activations and their derivatives, as part of loops.h. `_torch/activation.py` has them in torch's operations.
 * Each keeps NaN. The choice is made for every vector: the branch is predicted, and the loops are compiled once. */

INLINE vector TYPED(pick)(lane_conditions condition, vector if_true, vector if_false)
{
    return (vector)choose((integers)condition, (words)if_true, (words)if_false);
}

INLINE vector TYPED(zero_where)(lane_conditions condition, vector value)
{
    return (vector)((words)value & ~(words)condition);
}

INLINE vector TYPED(at_least)(real limit, vector value) { return max_lanes(TYPED(broadcast)(limit), value); }
INLINE vector TYPED(at_most)(real limit, vector value) { return min_lanes(TYPED(broadcast)(limit), value); }

/* In pairs of terms, which halves the chain of operations that wait for each other. `terms` is even. */
INLINE vector TYPED(polynomial)(const double *coefficients, int terms, vector at)
{
    vector square = at * at, total = (real)coefficients[terms - 1] * at + (real)coefficients[terms - 2];
#pragma GCC unroll 16
    for (int power = terms - 4; power >= 0; power -= 2)
        total = total * square + ((real)coefficients[power + 1] * at + (real)coefficients[power]);
    return total;
}

/* As 2^n * 2^f with |f| <= 1/2. The result must be a normal number. */
INLINE vector TYPED(power_of_two)(vector exponent)
{
    const bool is_double = sizeof(real) == 8;
    const real rounder = is_double ? 0x1.8p52 : 0x1.8p23; /* adding it leaves n in the lowest bits */
    vector rounded = exponent + rounder, fraction = exponent - (rounded - rounder);
    vector power = is_double ? TYPED(polynomial)(EXP2_DOUBLE, TERMS(EXP2_DOUBLE), fraction)
                             : TYPED(polynomial)(EXP2_FLOAT, TERMS(EXP2_FLOAT), fraction);
    return (vector)((lane_words)power + ((lane_words)rounded << (is_double ? 52 : 23)));
}

/* SiLU and both GELUs are z * P(z), for a P that rises from 0 to 1. Beyond +-`reach` it is within 1e-21 of those, and
 * is taken as flat. That keeps the exponential finite, and clear of subnormal numbers, which are slow. */
typedef struct {
    vector activated, derivative;
} TYPED(Smooth);

INLINE TYPED(Smooth) TYPED(smooth)(ActivationKind kind, vector z)
{
    const real reach = kind == SILU ? 50 : kind == GELU ? 10 : 8.5;
    vector floored = TYPED(at_least)(-reach, z), near = TYPED(at_most)(reach, floored), share, density;
    if (kind == GELU) {
        vector bell = TYPED(power_of_two)(near * near * (real)(-M_LOG2E / 2)), t = 4 / (4 + max_lanes(-near, near));
        vector tail = bell * t * (sizeof(real) == 8 ? TYPED(polynomial)(TAIL_DOUBLE, TERMS(TAIL_DOUBLE), 2 * t - 1)
                                                    : TYPED(polynomial)(TAIL_FLOAT, TERMS(TAIL_FLOAT), 2 * t - 1));
        share = TYPED(pick)(near < 0, tail, 1 - tail);
        density = bell * (real)(M_2_SQRTPI * M_SQRT1_2 / 2);
    } else {
        /* P is the logistic function of u, which for GELU_TANH is twice the argument of its tanh. */
        const real linear = M_2_SQRTPI * M_SQRT2, cubic = M_2_SQRTPI * M_SQRT2 * 0.044715;
        vector u = kind == SILU ? near : near * (linear + cubic * near * near);
        vector odds = TYPED(power_of_two)(u * (real)-M_LOG2E);
        share = 1 / (1 + odds);
        density = odds * share * share;
        if (kind != SILU)
            density *= linear + 3 * cubic * near * near;
    }
    return (TYPED(Smooth)){floored * share, share + near * density};
}

INLINE TYPED(Smooth) TYPED(any_smooth)(ActivationKind kind, vector z)
{
    return kind == SILU ? TYPED(smooth)(SILU, z) : kind == GELU ? TYPED(smooth)(GELU, z) : TYPED(smooth)(GELU_TANH, z);
}

INLINE vector TYPED(up_to_six)(vector z) { return TYPED(at_most)(6, TYPED(at_least)(0, z)); }

INLINE vector TYPED(activate)(Activation activation, vector z)
{
    if (activation.kind >= SILU)
        return TYPED(any_smooth)(activation.kind, z).activated;
    if (activation.kind == RELU)
        return TYPED(at_least)(0, z);
    if (activation.kind == RELU6)
        return TYPED(up_to_six)(z);
    if (activation.kind == LEAKY_RELU)
        return TYPED(pick)(z > 0, z, z * (real)activation.slope);
    return activation.kind == HARDSWISH ? z * (TYPED(up_to_six)(z + 3) * (real)(1.0 / 6)) : z;
}

/* The gradient of z. Where an activation is flat it is zero, even if dy is not finite. */
INLINE vector TYPED(pull_back)(Activation activation, vector z, vector dy)
{
    if (activation.kind >= SILU)
        return dy * TYPED(any_smooth)(activation.kind, z).derivative;
    if (activation.kind == RELU)
        return TYPED(zero_where)(z <= 0, dy);
    if (activation.kind == RELU6)
        return TYPED(zero_where)((z <= 0) | (z >= 6), dy);
    if (activation.kind == LEAKY_RELU)
        return TYPED(pick)(z > 0, dy, dy * (real)activation.slope);
    return TYPED(zero_where)(z <= -3, TYPED(pick)(z >= 3, dy, dy * (z * (real)(1.0 / 3) + (real)0.5)));
}

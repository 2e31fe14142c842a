// The activation that ACTIVATION names, and its derivative. `common/activation.py` has them in torch's operations.
// Each keeps NaN. Where one is flat its gradient is zero, even if dy is not finite.

enum { NONE, RELU, RELU6, LEAKY_RELU, SILU, HARDSWISH, GELU, GELU_TANH };

// The quick instructions are off by a few units in the last place, and leave the passes bound by memory.
__device__ float logistic(float u) { return __fdividef(1.0f, 1 + __expf(-u)); }
__device__ double logistic(double u) { return 1 / (1 + exp(-u)); }

template <class T> __device__ T up_to_six(T z) { return z <= 0 ? 0 : z >= 6 ? 6 : z; }

// SiLU and both GELUs are z * P(z), for a P that rises from 0 to 1. This gives P, and its derivative.
template <class T> __device__ T share(T z, T& density) {
    if (ACTIVATION == GELU) {
        density = exp(z * z * T(-0.5)) * T(0.3989422804014327);
        return T(0.5) + T(0.5) * erf(z * T(0.7071067811865476));
    }
    const T linear = 1.5957691216057308, cubic = 1.5957691216057308 * 0.044715;  // twice the argument of the tanh
    const T p = logistic(ACTIVATION == SILU ? z : z * fma(cubic * z, z, linear));
    density = ACTIVATION == SILU ? p * (1 - p) : p * (1 - p) * fma(3 * cubic * z, z, linear);
    return p;
}

template <class T> __device__ T activate(T z, T slope) {
    if (ACTIVATION == NONE) return z;
    if (ACTIVATION == RELU) return z <= 0 ? 0 : z;
    if (ACTIVATION == RELU6) return up_to_six(z);
    if (ACTIVATION == LEAKY_RELU) return z > 0 ? z : z * slope;
    if (ACTIVATION == HARDSWISH) return z * (up_to_six(z + 3) * T(1.0 / 6));
    T unused;
    return z * share(z, unused);
}

template <class T> __device__ T pull_back(T dy, T z, T slope) {
    if (ACTIVATION == NONE) return dy;
    if (ACTIVATION == RELU) return z <= 0 ? 0 : dy;
    if (ACTIVATION == RELU6) return z <= 0 || z >= 6 ? 0 : dy;
    if (ACTIVATION == LEAKY_RELU) return z > 0 ? dy : dy * slope;
    if (ACTIVATION == HARDSWISH) return z <= -3 ? 0 : z >= 3 ? dy : dy * fma(z, T(1.0 / 3), T(0.5));
    T density;
    const T p = share(z, density);
    return dy * fma(z, density, p);
}

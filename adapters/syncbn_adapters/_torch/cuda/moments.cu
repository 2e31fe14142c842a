// One rank's moments in one pass over float32, bfloat16 or float16 input.
//
// torch's kernel keeps its running mean in float32, which at mean 1e4 costs the variance its third digit and gives a
// constant channel a spread. Here a thread centres a few values at a time on their own mean, in registers, and folds
// them into float64 sums about the channel's first value. So float64, slow on small GPUs, stays off the inner loop.

#define CHUNK 16

struct Activations {  // dense, as [outer, channels, inner]
    const void* address;
    long long dtype;  // as in DTYPE_CODES
    long long outer, channels, inner;
};

template <int DTYPE> __device__ float load(const void* x, long long i) {
    if (DTYPE == 0) return ((const float*)x)[i];
    unsigned short bits = ((const unsigned short*)x)[i];
    if (DTYPE == 2) return __uint_as_float((unsigned)bits << 16);
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

__device__ double pivot_of(const Activations& x, long long c) {
    long long i = c * x.inner;
    return x.dtype == 0 ? load<0>(x.address, i) : x.dtype == 2 ? load<2>(x.address, i) : load<3>(x.address, i);
}

// The sums of (x - pivot) and its square over every step-th position of a channel, from the start-th.
template <int DTYPE>
__device__ void sum_positions(const Activations& x, long long c, long long start, long long step, double& s1, double& s2) {
    const double pivot = pivot_of(x, c);
    const long long row = x.channels * x.inner, within_step = step % x.inner;
    const long long advance = step / x.inner * row + within_step;
    long long within = start % x.inner, offset = start / x.inner * row + c * x.inner + within;
    for (long long left = (x.outer * x.inner - start + step - 1) / step; left > 0; left -= CHUNK) {
        const int n = left < CHUNK ? (int)left : CHUNK;
        float values[CHUNK], total = 0, drift = 0, squares = 0;
#pragma unroll
        for (int k = 0; k < CHUNK; k++) {
            values[k] = k < n ? load<DTYPE>(x.address, offset) : 0;
            offset += advance;
            within += within_step;
            if (within >= x.inner) within -= x.inner, offset += row - x.inner;
        }
#pragma unroll
        for (int k = 0; k < CHUNK; k++) total += values[k];
        const float centre = total / n;
#pragma unroll
        for (int k = 0; k < CHUNK; k++) {
            const float centred = k < n ? values[k] - centre : 0;
            drift += centred;
            squares += centred * centred;
        }
        const double apart = centre - pivot;
        s1 += n * apart + drift;
        s2 += squares + apart * (2.0 * drift + n * apart);
    }
}

struct LocalMoments {
    Activations x;
    double* moments;   // out: mean and M2, each a row
    double* partials;  // [parts, 2, channels]; unused when there is one part
    long long parts;   // blocks that share a channel
    long long lanes;   // channels in a block, a power of two: many where they are adjacent in memory, else one
};

__device__ void store_moments(const LocalMoments& a, long long c, double s1, double s2) {
    const double shift = s1 / (a.x.outer * a.x.inner), m2 = s2 - s1 * shift;
    a.moments[c] = pivot_of(a.x, c) + shift;
    a.moments[a.x.channels + c] = m2 < 0 ? 0 : m2;
}

extern "C" __global__ void __launch_bounds__(THREADS) local_moments(LocalMoments a) {
    __shared__ double sums[2][THREADS];
    const int lanes = (int)a.lanes, depth = THREADS / lanes, t = threadIdx.x;
    const long long part = blockIdx.x % a.parts, c = blockIdx.x / a.parts * lanes + t % lanes;
    const long long start = part * depth + t / lanes, step = a.parts * depth;
    double s1 = 0, s2 = 0;
    if (c < a.x.channels) {
        if (a.x.dtype == 0) sum_positions<0>(a.x, c, start, step, s1, s2);
        else if (a.x.dtype == 2) sum_positions<2>(a.x, c, start, step, s1, s2);
        else sum_positions<3>(a.x, c, start, step, s1, s2);
    }
    for (int half = THREADS / 2; half >= lanes; half /= 2) {
        if (t >= half && t < 2 * half) sums[0][t] = s1, sums[1][t] = s2;
        __syncthreads();
        if (t < half) s1 += sums[0][t + half], s2 += sums[1][t + half];
    }
    if (t >= lanes || c >= a.x.channels) return;
    if (a.parts == 1) return store_moments(a, c, s1, s2);
    a.partials[2 * part * a.x.channels + c] = s1;
    a.partials[(2 * part + 1) * a.x.channels + c] = s2;
}

extern "C" __global__ void __launch_bounds__(THREADS) join_parts(LocalMoments a) {
    const long long c = (long long)blockIdx.x * THREADS + threadIdx.x;
    if (c >= a.x.channels) return;
    double s1 = 0, s2 = 0;
#pragma unroll 8
    for (long long part = 0; part < a.parts; part++) {
        s1 += a.partials[2 * part * a.x.channels + c];
        s2 += a.partials[(2 * part + 1) * a.x.channels + c];
    }
    store_moments(a, c, s1, s2);
}

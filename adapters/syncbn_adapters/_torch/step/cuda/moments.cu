// One rank's moments in one pass over float32, bfloat16 or float16 input.
//
// torch's kernel keeps its running mean in float32, which at mean 1e4 costs the variance its third digit and gives a
// constant channel a spread. Here a thread centres a few values at a time on their own mean, in registers, and folds
// them into float64 sums about the channel's first value. So float64, slow on small GPUs, stays off the inner loop.

#define CHUNK 16

struct Activations {  // dense, as [outer, channels, inner]
    const void* address;
    long long dtype;  // as in DTYPE_CODES
    long long outer, channels, inner;  // inner is below 2^30
};

__device__ double pivot_of(const Activations& x, long long c) {
    long long i = c * x.inner;
    return x.dtype == 0 ? load<0>(x.address, i) : x.dtype == 2 ? load<2>(x.address, i) : load<3>(x.address, i);
}

// Visits every step-th position of one channel.
struct Walk {
    long long offset, advance, to_next_row;
    int within, within_step, inner;

    __device__ Walk(const Activations& x, long long c, int start, int step) : inner((int)x.inner) {
        const long long row = x.channels * x.inner;
        within = start % inner, within_step = step % inner;
        offset = start / inner * row + c * x.inner + within;
        advance = step / inner * row + within_step;
        to_next_row = row - inner;
    }

    template <bool WRAPS> __device__ long long next() {
        const long long current = offset;
        offset += advance;
        if (WRAPS && (within += within_step) >= inner) within -= inner, offset += to_next_row;
        return current;
    }
};

// Adds the next n values to the sums of (x - pivot) and of its square.
template <int DTYPE, bool WRAPS>
__device__ __forceinline__ void add_chunk(const void* x, Walk& walk, int n, double pivot, double& s1, double& s2) {
    float values[CHUNK], total = 0, drift = 0, squares = 0;
#pragma unroll
    for (int k = 0; k < CHUNK; k++) values[k] = k < n ? load<DTYPE>(x, walk.next<WRAPS>()) : 0;
#pragma unroll
    for (int k = 0; k < CHUNK; k++) total += values[k];
    const float centre = total / n;
#pragma unroll
    for (int k = 0; k < CHUNK; k++) {
        const float centred = k < n ? values[k] - centre : 0;
        drift += centred;
        squares = fmaf(centred, centred, squares);
    }
    const double apart = centre - pivot;
    s1 += n * apart + drift;
    s2 += squares + apart * (2.0 * drift + n * apart);
}

template <int DTYPE>
__device__ void sum_positions(const Activations& x, long long c, int start, int step, double& s1, double& s2) {
    const double pivot = pivot_of(x, c);
    Walk walk(x, c, start, step);
    long long left = (x.outer * x.inner - start + step - 1) / step;
    if (walk.within_step == 0)  // as in channels-last input
        for (; left >= CHUNK; left -= CHUNK) add_chunk<DTYPE, false>(x.address, walk, CHUNK, pivot, s1, s2);
    for (; left >= CHUNK; left -= CHUNK) add_chunk<DTYPE, true>(x.address, walk, CHUNK, pivot, s1, s2);
    if (left > 0) add_chunk<DTYPE, true>(x.address, walk, (int)left, pivot, s1, s2);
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
    const int lanes = (int)a.lanes, parts = (int)a.parts, depth = THREADS / lanes, t = threadIdx.x;
    const int part = blockIdx.x % parts, start = part * depth + t / lanes, step = parts * depth;
    const long long c = (long long)(blockIdx.x / parts) * lanes + t % lanes;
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

// A warp for each channel.
extern "C" __global__ void __launch_bounds__(THREADS) join_parts(LocalMoments a) {
    const long long c = ((long long)blockIdx.x * THREADS + threadIdx.x) / 32;
    if (c >= a.x.channels) return;
    double s1 = 0, s2 = 0;
    for (long long part = threadIdx.x % 32; part < a.parts; part += 32) {
        s1 += a.partials[2 * part * a.x.channels + c];
        s2 += a.partials[(2 * part + 1) * a.x.channels + c];
    }
    for (int half = 16; half; half /= 2) {
        s1 += __shfl_down_sync(0xffffffff, s1, half);
        s2 += __shfl_down_sync(0xffffffff, s2, half);
    }
    if (threadIdx.x % 32 == 0) store_moments(a, c, s1, s2);
}

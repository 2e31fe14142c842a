// The per-channel work of a step, as kernels of one block. source.py fills in the placeholders from syncbn_core.
// Every field of an argument is eight bytes wide, so that Python can pack it without padding.

struct Vector {
    void* address;
    long long is_double;

    __device__ double get(long long i) const { return is_double ? ((double*)address)[i] : ((float*)address)[i]; }

    __device__ void set(long long i, double value) const {
        if (is_double) ((double*)address)[i] = value;
        else ((float*)address)[i] = (float)value;
    }
};

// The gathered messages.
struct Rows {
    const double* words;
    long long ranks, width;
    double* pinned_headers;  // where the host looks for them later; may be null

    __device__ const double* row(long long r) const { return words + r * ($VECTORS + 2 * width); }
    __device__ double count(long long r) const { return row(r)[$COUNT]; }
    __device__ double first(long long r, long long c) const { return row(r)[$VECTORS + c]; }
    __device__ double second(long long r, long long c) const { return row(r)[$VECTORS + width + c]; }

    // Zero if the headers agree, and NaN if not. All threads must call it.
    __device__ double poison() const {
        int agreed = 1;
        for (long long i = threadIdx.x; i < ranks * $HEADER_WORDS; i += blockDim.x) {
            long long word = i % $HEADER_WORDS;
            double value = row(i / $HEADER_WORDS)[word];
            if (word < $CHECKED_WORDS && value != words[word]) agreed = 0;
            if (pinned_headers) pinned_headers[i] = value;
        }
        return __syncthreads_and(agreed) ? 0.0 : sqrt(-1.0);
    }
};

struct Pack {
    double* message;
    const double* header;  // null in a group of one
    long long width;
    double count;
    const long long* masked_count;  // replaces count, unless null
    Vector first, second;
};

extern "C" __global__ void __launch_bounds__(512) pack(Pack a) {
    for (long long i = threadIdx.x; i < $HEADER_WORDS; i += blockDim.x) a.message[i] = a.header ? a.header[i] : 0;
    if (threadIdx.x == 0) a.message[$COUNT] = a.masked_count ? (double)*a.masked_count : a.count;
    for (long long c = threadIdx.x; c < a.width; c += blockDim.x) {
        a.message[$VECTORS + c] = a.first.get(c);
        a.message[$VECTORS + a.width + c] = a.second.get(c);
    }
}

__device__ void merge(const Rows& rows, long long c, double& count, double& mean, double& m2) {
    const long long ranks = rows.ranks;
    $MERGE
}

struct PoolMoments {
    Rows rows;
    Vector statistics;  // out: count, mean, invstd and scale, each a row
    Vector weight, running_mean, running_var;  // each may be null
    long long* counter;  // may be null
    double momentum;
    long long cumulative;
    double eps;
};

extern "C" __global__ void __launch_bounds__(512) pool_moments(PoolMoments a) {
    const long long width = a.rows.width;
    // Read before any barrier, as thread 0 moves the counter after the last.
    const double momentum = a.cumulative ? 1.0 / (*a.counter + 1) : a.momentum;
    const double poison = a.rows.poison();
    double count, mean, m2, invstd, usable;
    int all_usable = 1;
    for (long long c = threadIdx.x; c < width; c += blockDim.x) {
        merge(a.rows, c, count, mean, m2);
        mean += poison;
        $NORMALIZE
        if (!usable) all_usable = 0;
        a.statistics.set(c, count);
        a.statistics.set(width + c, mean);
        a.statistics.set(2 * width + c, invstd);
        a.statistics.set(3 * width + c, a.weight.address ? invstd * a.weight.get(c) : invstd);
    }
    if (!__syncthreads_and(all_usable) || !a.running_mean.address) return;
    for (long long c = threadIdx.x; c < width; c += blockDim.x) {
        if (width > blockDim.x) merge(a.rows, c, count, mean, m2);  // else this thread still holds its one channel
        double running_mean = a.running_mean.get(c), running_var = a.running_var.get(c);
        $BLEND
        a.running_mean.set(c, running_mean);
        a.running_var.set(c, running_var);
    }
    if (threadIdx.x == 0 && a.counter) *a.counter += 1;
}

struct PoolGradients {
    Rows rows;
    Vector factors;  // out: mean_dy and slope, each a row
    Vector count, invstd;
};

extern "C" __global__ void __launch_bounds__(512) pool_gradients(PoolGradients a) {
    const Rows& rows = a.rows;
    const long long ranks = rows.ranks;
    const double poison = rows.poison(), count = a.count.get(0);
    for (long long c = threadIdx.x; c < rows.width; c += blockDim.x) {
        double invstd = a.invstd.get(c), mean_dy, slope;
        $FACTORS
        a.factors.set(c, mean_dy + poison);
        a.factors.set(rows.width + c, slope);
    }
}

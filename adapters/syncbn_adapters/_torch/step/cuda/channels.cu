// The per-channel work of a step, as kernels of one block. The maths comes from syncbn_core.as_c.
// Every field of an argument is eight bytes wide, so that Python can pack it without padding.

struct Vector {
    void* address;
    long long dtype;  // as in DTYPE_CODES

    __device__ double get(long long i) const {
        if (dtype == 1) return ((double*)address)[i];
        return dtype == 0 ? load<0>(address, i) : dtype == 2 ? load<2>(address, i) : load<3>(address, i);
    }

    // The 16-bit types go by way of float, as they do in torch.
    __device__ void set(long long i, double value) const {
        if (dtype == 1) ((double*)address)[i] = value;
        else if (dtype == 0) ((float*)address)[i] = (float)value;
        else ((unsigned short*)address)[i] = dtype == 2 ? to_bfloat16((float)value) : to_float16((float)value);
    }
};

// What a collective has brought: the ranks' messages, or one row with their sum.
struct Received {
    Rows rows;
    double* pinned_headers;  // where the host looks for them, unless null
    long long addends;       // of a sum, and otherwise 0
    const double* checksum;  // this rank's, in a sum
};

// Zero if the headers agree, and NaN if not. All threads must call it.
__device__ double check_headers(const Received& received) {
    const Rows rows = received.rows;
    int agreed = 1;
    for (long long i = threadIdx.x; i < rows.ranks * HEADER_WORDS; i += blockDim.x) {
        long long word = i % HEADER_WORDS;
        double value = row(rows, i / HEADER_WORDS)[word];
        double expected = received.addends ? received.addends * received.checksum[word] : rows.words[word];
        if (word < CHECKED_WORDS && value != expected) agreed = 0;
        if (received.pinned_headers) received.pinned_headers[i] = value;
    }
    return __syncthreads_and(agreed) ? 0.0 : sqrt(-1.0);
}

struct Pack {
    double* message;
    const double* header;  // or its checksum; null in a group of one
    long long width;
    long long addends;  // as in Received
    double count;
    const long long* masked_count;  // replaces count, unless null
    Vector first, second;
};

__device__ void write_message(const Pack& a, bool has_moments) {
    const double count = a.masked_count ? (double)*a.masked_count : a.count;
    for (long long i = threadIdx.x; i < HEADER_WORDS; i += blockDim.x) a.message[i] = a.header ? a.header[i] : 0;
    if (threadIdx.x == 0) a.message[COUNT] = count;
    for (long long c = threadIdx.x; c < a.width; c += blockDim.x) {
        double first = a.first.get(c), second = a.second.get(c);
        if (has_moments && a.addends) as_addends(count, first, second, &first, &second);
        a.message[VECTORS + c] = first;
        a.message[VECTORS + a.width + c] = second;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) pack(Pack a) { write_message(a, true); }

struct PackSums {
    Pack sums;
    Vector dweight, dbias;  // out; each may be null, or take the place of its sum
    Vector invstd, mean_remainder;
};

// A thread reads only the channels that it has packed itself, so it needs no barrier.
extern "C" __global__ void __launch_bounds__(THREADS) pack_sums(PackSums a) {
    write_message(a.sums, false);
    for (long long c = threadIdx.x; c < a.sums.width; c += blockDim.x) {
        const double sum_dy = a.sums.first.get(c), centred = a.sums.second.get(c) - a.mean_remainder.get(c) * sum_dy;
        if (a.dweight.address) a.dweight.set(c, centred * a.invstd.get(c));
        if (a.dbias.address) a.dbias.set(c, sum_dy);
    }
}

__device__ void group_moments(const Received& received, long long c, double* count, double* mean, double* m2) {
    if (received.addends) from_total(received.rows.words, received.rows.width, c, received.addends, count, mean, m2);
    else merge_moments(received.rows, c, count, mean, m2);
}

struct PoolMoments {
    Received received;
    Vector statistics;  // out: count, mean, invstd, scale and the mean's remainder, each a row
    Vector weight, running_mean, running_var;  // each may be null
    long long* counter;  // may be null
    double momentum;
    long long cumulative;
    double eps;
};

extern "C" __global__ void __launch_bounds__(THREADS) reduce_moments(PoolMoments a) {
    const long long width = a.received.rows.width;
    // Read before any barrier, as thread 0 moves the counter after the last.
    const double momentum = a.cumulative ? cumulative_momentum(*a.counter) : a.momentum;
    const double poison = check_headers(a.received);
    double count, mean, m2;
    int all_usable = 1;
    for (long long c = threadIdx.x; c < width; c += blockDim.x) {
        group_moments(a.received, c, &count, &mean, &m2);
        mean += poison;
        const double invstd = inverse_std(count, m2, a.eps);
        if (!is_usable(count, mean, m2)) all_usable = 0;
        a.statistics.set(c, count);
        a.statistics.set(width + c, mean);
        a.statistics.set(2 * width + c, invstd);
        a.statistics.set(3 * width + c, a.weight.address ? invstd * a.weight.get(c) : invstd);
        a.statistics.set(4 * width + c, mean - a.statistics.get(width + c));
    }
    if (!__syncthreads_and(all_usable) || !a.running_mean.address) return;
    for (long long c = threadIdx.x; c < width; c += blockDim.x) {
        if (width > blockDim.x) group_moments(a.received, c, &count, &mean, &m2);  // else they are still here
        double running_mean = a.running_mean.get(c), running_var = a.running_var.get(c);
        blend_running_stats(count, mean, m2, momentum, &running_mean, &running_var);
        a.running_mean.set(c, running_mean);
        a.running_var.set(c, running_var);
    }
    if (threadIdx.x == 0 && a.counter) *a.counter += 1;
}

struct PoolGradients {
    Received received;
    Vector factors;  // out: mean_dy and slope, each a row
    Vector count, invstd;
};

extern "C" __global__ void __launch_bounds__(THREADS) reduce_gradients(PoolGradients a) {
    const double poison = check_headers(a.received), count = a.count.get(0);
    for (long long c = threadIdx.x; c < a.received.rows.width; c += blockDim.x) {
        double mean_dy, slope;
        gradient_factors(a.received.rows, c, count, a.invstd.get(c), &mean_dy, &slope);
        a.factors.set(c, mean_dy + poison);
        a.factors.set(a.received.rows.width + c, slope);
    }
}

// What all our kernels share. Their text begins with the core's maths, from syncbn_core.as_c.

// kernels.py reads the host's layout from these two structs, so each field is a pointer, a long long or a double.
struct Exchange {
    struct Line* fault;  // the mailbox, or null
    struct Progress* progress;
    long long rank, patience;  // the latter in nanoseconds
    long long ranks;           // or the number of rows, if a collective has brought fewer
    char *message, *rows;
    long long bytes;              // of a message
    double header[HEADER_WORDS];  // or its checksum, in a message that is to be added up
};

// The one argument of a direction's launches. An address is null where the call has no such tensor.
struct Call : Exchange {
    // The input is dense, as [outer, channels, inner]. grid.py shares it out.
    long long outer, channels, inner, tiles, lanes;
    long long real_dtype, weight_dtype, bias_dtype, mean_dtype, var_dtype;  // as in DTYPE_CODES
    // Scratch memory of the stream.
    unsigned* arrivals;  // counters that are zero between launches
    void *merged, *work;
    // Between nodes.
    long long addends;       // of a sum, and otherwise 0
    double* pinned_headers;  // where the host looks for them
    // The tensors.
    const void *x, *residual, *mask, *y, *dy;
    void *result, *dz;  // the output or the input's gradient, and that of the activation's input
    void *statistics, *weight, *bias, *dweight, *dbias, *running_mean, *running_var;
    long long *counter, *values_seen;
    void *first, *second, *third;  // sums that were taken elsewhere, over `*count` values or else all
    const long long* count;
    double momentum, eps, slope;  // a negative momentum stands for the cumulative average
    long long rounds_each;        // as separate operators would, after the norm and after the residual
};

enum { COUNTS, MEANS, INVSTDS, SCALES, MEAN_REMAINDERS, BIASES };  // the rows of the statistics

#define EACH(index, length) _Pragma("unroll") for (int index = 0; index < (length); index++)

// ---- Dtypes

template <int CODE> struct Dtype;

template <class T> struct AsItIs {
    typedef T Stored, Real;
    __device__ static T widen(T value) { return value; }
    __device__ static T narrow(T value) { return value; }
};

template <> struct Dtype<0> : AsItIs<float> {};
template <> struct Dtype<1> : AsItIs<double> {};

template <> struct Dtype<2> {  // bfloat16
    typedef unsigned short Stored;
    typedef float Real;
    __device__ static float widen(Stored bits) { return __uint_as_float((unsigned)bits << 16); }
    __device__ static Stored narrow(float value) {
#if __CUDA_ARCH__ >= 800
        Stored bits;
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
        return bits;
#else
        const unsigned bits = __float_as_uint(value);
        return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
    }
};

template <> struct Dtype<3> {  // float16
    typedef unsigned short Stored;
    typedef float Real;
    __device__ static float widen(Stored bits) {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
        return value;
    }
    __device__ static Stored narrow(float value) {
        Stored bits;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
        return bits;
    }
};

// For the values that a channel has one of, whose dtype is not worth a compilation.
__device__ double get(const void* vector, long long dtype, long long i) {
    if (dtype < 2) return dtype ? ((const double*)vector)[i] : ((const float*)vector)[i];
    const unsigned short bits = ((const unsigned short*)vector)[i];
    return dtype == 2 ? Dtype<2>::widen(bits) : Dtype<3>::widen(bits);
}

// The 16-bit types go by way of float, as they do in torch.
__device__ void set(void* vector, long long dtype, long long i, double value) {
    if (dtype == 0) ((float*)vector)[i] = value;
    else if (dtype == 1) ((double*)vector)[i] = value;
    else ((unsigned short*)vector)[i] = dtype == 2 ? Dtype<2>::narrow(value) : Dtype<3>::narrow(value);
}

__device__ double statistic(const Call& a, int row, long long c) {
    return get(a.statistics, a.real_dtype, row * a.channels + c);
}

// ---- This rank's message

__device__ void write_header(const Call& a) {
    if (blockIdx.x == 0 && threadIdx.x < HEADER_WORDS) ((double*)a.message)[threadIdx.x] = a.header[threadIdx.x];
}

__device__ void write_channel(const Call& a, long long c, double count, double first, double second) {
    double* message = (double*)a.message;
    if (c == 0) message[COUNT] = count;
    message[VECTORS + c] = first, message[VECTORS + a.channels + c] = second;
}

__device__ void write_moments(const Call& a, long long c, double count, double centre, double offsets, double squares) {
    double mean, m2;
    moments_of_sums(count, centre, offsets, squares, &mean, &m2);
    if (a.addends) as_addends(count, mean, m2, &mean, &m2);
    if (c == 0 && a.values_seen) *a.values_seen += (long long)count;
    write_channel(a, c, count, mean, m2);
}

// `centred` was taken about the rounded mean. These are the parameters' gradients too.
__device__ void write_gradient_sums(const Call& a, long long c, double sum, double centred) {
    centred -= statistic(a, MEAN_REMAINDERS, c) * sum;
    if (a.dweight) set(a.dweight, a.weight_dtype, c, centred * statistic(a, INVSTDS, c));
    if (a.dbias) set(a.dbias, a.bias_dtype, c, sum);
    write_channel(a, c, 0, sum, centred);
}

// ---- Blocks that hand their results on, and never wait

// True in the last of so many blocks to come here, which can then read what the others wrote. All threads must call it.
__device__ bool is_last_to_arrive(unsigned* arrivals, unsigned blocks) {
    __syncthreads();
    if (blocks == 1) return true;
    bool is_last = false;
    if (threadIdx.x == 0) {
        __threadfence();
        is_last = atomicAdd(arrivals, 1u) == blocks - 1;
        if (is_last) *arrivals = 0;
        __threadfence();
    }
    return __syncthreads_or(is_last);
}

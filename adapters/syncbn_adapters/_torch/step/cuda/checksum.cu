// A checksum of the `bytes` at `x`, which begin on a 16-byte boundary: each 32-bit word times a key of its place, added
// up modulo 2^64. An edit that knows nothing of the keys leaves it as it was about once in 2^32 times. Integers add up
// alike in any order.

struct alignas(16) Words {
    unsigned values[4];
};

__device__ unsigned long long keyed(const Words& words, long long place) {
    unsigned key = (unsigned)place * 0x9e3779b1u + (unsigned)(place >> 32) + 1;
    unsigned long long total = 0;
    EACH(word, 4) {
        key = (key ^ key >> 15) * 0x2c1b3c6du + 0x297a2d39u;
        total += (unsigned long long)words.values[word] * (key | 1);
    }
    return total;
}

KERNEL checksum(Call a) {
    __shared__ unsigned long long totals[THREADS];
    const long long whole = a.bytes / sizeof(Words), step = (long long)gridDim.x * THREADS;
    unsigned long long total = 0;
    for (long long first = (long long)blockIdx.x * THREADS + threadIdx.x; first < whole; first += IN_FLIGHT * step) {
        Words loaded[IN_FLIGHT];
        EACH(u, IN_FLIGHT) loaded[u] = first + u * step < whole ? ((const Words*)a.x)[first + u * step] : Words{};
        EACH(u, IN_FLIGHT) total += keyed(loaded[u], first + u * step);
    }
    if (blockIdx.x == 0 && whole * sizeof(Words) + threadIdx.x < a.bytes)
        total += keyed(Words{{((const unsigned char*)a.x)[whole * sizeof(Words) + threadIdx.x]}}, whole + threadIdx.x);
    for (unsigned half = THREADS / 2; half; half /= 2) {
        totals[threadIdx.x] = total;
        __syncthreads();
        if (threadIdx.x < half) total += totals[threadIdx.x + half];
        __syncthreads();
    }
    unsigned long long* of_all = (unsigned long long*)a.arrivals + 1;
    if (threadIdx.x == 0) atomicAdd(of_all, total);
    if (is_last_to_arrive(a.arrivals, gridDim.x) && threadIdx.x == 0)
        *(unsigned long long*)a.result = atomicExch(of_all, 0ull);
}

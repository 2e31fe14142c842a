// To and from float. A dtype is numbered as in DTYPE_CODES.

template <int DTYPE> __device__ float load(const void* x, long long i) {
    if (DTYPE == 0) return ((const float*)x)[i];
    unsigned short bits = ((const unsigned short*)x)[i];
    if (DTYPE == 2) return __uint_as_float((unsigned)bits << 16);
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

__device__ unsigned short to_bfloat16(float value) {
    const unsigned bits = __float_as_uint(value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

__device__ unsigned short to_float16(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

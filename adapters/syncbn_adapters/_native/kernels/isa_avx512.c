#include "kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#define VECTOR_BYTES 64
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma")))
#include "vectors.h"

INLINE __mmask16 mask(size_t count) { return (__mmask16)((1u << count) - 1); }

INLINE words load_words(const void *from, size_t count)
{
    return (words)(count == WORDS ? _mm512_loadu_si512(from) : _mm512_maskz_loadu_epi32(mask(count), from));
}

INLINE void store_words(void *to, size_t count, words value)
{
    if (count == WORDS)
        _mm512_storeu_si512(to, (__m512i)value);
    else
        _mm512_mask_storeu_epi32(to, mask(count), (__m512i)value);
}

INLINE __m256i load_packed(const void *from, size_t count)
{
    return count == WORDS ? _mm256_loadu_si256(from) : _mm256_maskz_loadu_epi16(mask(count), from);
}

INLINE void store_packed(void *to, size_t count, __m256i value)
{
    if (count == WORDS)
        _mm256_storeu_si256(to, value);
    else
        _mm256_mask_storeu_epi16(to, mask(count), value);
}

INLINE words load_halves(const uint16_t *from, size_t count)
{
    return (words)_mm512_cvtepu16_epi32(load_packed(from, count));
}

INLINE void store_halves(uint16_t *to, size_t count, words value)
{
    store_packed(to, count, _mm512_cvtepi32_epi16((__m512i)value));
}

INLINE floats load_float16(const uint16_t *from, size_t count) { return _mm512_cvtph_ps(load_packed(from, count)); }

INLINE void store_float16(uint16_t *to, size_t count, floats value)
{
    store_packed(to, count, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

INLINE float sum_floats(floats value) { return _mm512_reduce_add_ps(value); }
INLINE double sum_doubles(doubles value) { return _mm512_reduce_add_pd(value); }

INLINE floats max_floats(floats limit, floats value) { return _mm512_max_ps(limit, value); }
INLINE floats min_floats(floats limit, floats value) { return _mm512_min_ps(limit, value); }
INLINE doubles max_doubles(doubles limit, doubles value) { return _mm512_max_pd(limit, value); }
INLINE doubles min_doubles(doubles limit, doubles value) { return _mm512_min_pd(limit, value); }

#include "dtypes.h"

static bool supported(void)
{
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("fma");
}

const InstructionSet isa_avx512 = {
    "avx512", supported, {&loops_float32, &loops_float64, &loops_bfloat16, &loops_float16}, hash_loop};
#endif

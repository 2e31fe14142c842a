#include "kernels.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>

#define VECTOR_BYTES 32
#define TARGET __attribute__((target("avx2,fma,f16c")))
#include "vectors.h"

INLINE words load_words(const void *from, size_t count)
{
    if (count == WORDS)
        return (words)_mm256_loadu_si256(from);
    return (words)_mm256_maskload_epi32(from, (__m256i)first_words(count));
}

INLINE void store_words(void *to, size_t count, words value)
{
    if (count == WORDS)
        _mm256_storeu_si256(to, (__m256i)value);
    else if (count == WORDS / 2) /* a masked store is slow on AMD's processors */
        _mm_storeu_si128(to, _mm256_castsi256_si128((__m256i)value));
    else
        _mm256_maskstore_epi32(to, (__m256i)first_words(count), (__m256i)value);
}

/* AVX2 masks only 32-bit lanes, so 16-bit items move in pairs and an odd one alone. */
INLINE __m128i pair_mask(size_t count) { return _mm256_castsi256_si128((__m256i)first_words(count / 2)); }

INLINE __m128i load_packed(const uint16_t *from, size_t count)
{
    if (count == WORDS)
        return _mm_loadu_si128((const void *)from);
    __m128i pairs = _mm_maskload_epi32((const void *)from, pair_mask(count));
    if (count % 2 == 0)
        return pairs;
    __m128i last_lane = _mm_xor_si128(pair_mask(count), pair_mask(count + 1));
    return _mm_or_si128(pairs, _mm_and_si128(last_lane, _mm_set1_epi32(from[count - 1])));
}

INLINE void store_packed(uint16_t *to, size_t count, __m128i value)
{
    if (count == WORDS) {
        _mm_storeu_si128((void *)to, value);
        return;
    }
    _mm_maskstore_epi32((void *)to, pair_mask(count), value);
    if (count % 2) {
        __m128 last = _mm_permutevar_ps((__m128)value, _mm_set1_epi32((int)(count / 2)));
        to[count - 1] = (uint16_t)_mm_cvtsi128_si32((__m128i)last);
    }
}

INLINE words load_halves(const uint16_t *from, size_t count)
{
    return (words)_mm256_cvtepu16_epi32(load_packed(from, count));
}

INLINE void store_halves(uint16_t *to, size_t count, words value)
{
    __m128i low = _mm256_castsi256_si128((__m256i)value), high = _mm256_extracti128_si256((__m256i)value, 1);
    store_packed(to, count, _mm_packus_epi32(low, high));
}

INLINE floats load_float16(const uint16_t *from, size_t count) { return _mm256_cvtph_ps(load_packed(from, count)); }

INLINE void store_float16(uint16_t *to, size_t count, floats value)
{
    store_packed(to, count, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

INLINE float sum_floats(floats value)
{
    __m128 four = _mm256_castps256_ps128(value) + _mm256_extractf128_ps(value, 1);
    __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}

INLINE double sum_doubles(doubles value)
{
    __m128d two = _mm256_castpd256_pd128(value) + _mm256_extractf128_pd(value, 1);
    return two[0] + two[1];
}

INLINE floats max_floats(floats limit, floats value) { return _mm256_max_ps(limit, value); }
INLINE floats min_floats(floats limit, floats value) { return _mm256_min_ps(limit, value); }
INLINE doubles max_doubles(doubles limit, doubles value) { return _mm256_max_pd(limit, value); }
INLINE doubles min_doubles(doubles limit, doubles value) { return _mm256_min_pd(limit, value); }

#include "dtypes.h"

static bool supported(void)
{
    /* Older compilers do not know __builtin_cpu_supports("f16c"). */
    unsigned eax, ebx, ecx, edx;
    bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    return f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

const InstructionSet isa_avx2 = {
    "avx2", supported, {&loops_float32, &loops_float64, &loops_bfloat16, &loops_float16}, hash_loop};
#endif

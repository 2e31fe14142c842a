/* Portable 128-bit vectors: SSE2 on x86-64, NEON on aarch64. */
#define VECTOR_BYTES 16
#define TARGET
#include "vectors.h"

INLINE words load_words(const void *from, size_t count)
{
    words value;
    if (count == WORDS) {
        memcpy(&value, from, sizeof value);
        return value;
    }
    uint32_t first = 0, second = 0, third = 0;
    if (count > 0)
        memcpy(&first, from, 4);
    if (count > 1)
        memcpy(&second, (const char *)from + 4, 4);
    if (count > 2)
        memcpy(&third, (const char *)from + 8, 4);
    return (words){first, second, third, 0};
}

INLINE void store_words(void *to, size_t count, words value)
{
    if (count == WORDS) {
        memcpy(to, &value, sizeof value);
        return;
    }
    for (size_t lane = 0; lane < WORDS - 1; lane++) {
        uint32_t word = value[lane];
        if (lane < count)
            memcpy((char *)to + 4 * lane, &word, 4);
    }
}

typedef uint16_t halves __attribute__((vector_size(VECTOR_BYTES / 2)));

INLINE words load_halves(const uint16_t *from, size_t count)
{
    if (count < WORDS)
        return (words){count > 0 ? from[0] : 0, count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0};
    halves packed;
    memcpy(&packed, from, sizeof packed);
    return __builtin_convertvector(packed, words);
}

INLINE void store_halves(uint16_t *to, size_t count, words value)
{
    if (count == WORDS) {
        halves packed = __builtin_convertvector(value, halves);
        memcpy(to, &packed, sizeof packed);
        return;
    }
    for (size_t lane = 0; lane < WORDS - 1; lane++)
        if (lane < count)
            to[lane] = (uint16_t)value[lane];
}

/* float16 has 13 fewer mantissa bits than float32, and an exponent bias of 15 against 127. Neither conversion relies
 * on subnormal floats, which torch.set_flush_denormal turns to zero. */
enum { REBIAS = (127 - 15) << 23 };

INLINE floats load_float16(const uint16_t *from, size_t count)
{
    words half = load_halves(from, count);
    integers magnitude = (integers)(half & 0x7fff);
    words normal = ((words)magnitude << 13) + REBIAS;
    words subnormal = (words)(__builtin_convertvector(magnitude, floats) * 0x1p-24f);
    words bits = choose(magnitude < 0x0400, subnormal, choose(magnitude < 0x7c00, normal, normal | 0x7f800000));
    return (floats)(bits | (half & 0x8000) << 16);
}

INLINE void store_float16(uint16_t *to, size_t count, floats value)
{
    words bits = (words)value & 0x7fffffff;
    floats magnitude = (floats)bits;
    words normal = (bits - REBIAS + 0xfff + (bits >> 13 & 1)) >> 13;
    /* Floats near 0.5 are spaced like subnormal halves, so the addition does the rounding. */
    words subnormal = (words)(magnitude + 0.5f) & 0xffff;
    words infinite_or_nan = 0x7c00 | ((words)(magnitude != magnitude) & 0x0200);
    words half = choose(magnitude < 0x1p-14f, subnormal, choose(magnitude < 0x1p16f, normal, infinite_or_nan));
    store_halves(to, count, half | ((words)value >> 16 & 0x8000));
}

INLINE float sum_floats(floats value) { return (value[0] + value[2]) + (value[1] + value[3]); }
INLINE double sum_doubles(doubles value) { return value[0] + value[1]; }

#define LIMIT_WHERE(condition) (__typeof__(value))choose((integers)(condition), (words)limit, (words)value)
INLINE floats max_floats(floats limit, floats value) { return LIMIT_WHERE(value < limit); }
INLINE floats min_floats(floats limit, floats value) { return LIMIT_WHERE(value > limit); }
INLINE doubles max_doubles(doubles limit, doubles value) { return LIMIT_WHERE(value < limit); }
INLINE doubles min_doubles(doubles limit, doubles value) { return LIMIT_WHERE(value > limit); }

#include "dtypes.h"

static bool supported(void) { return true; }

const InstructionSet isa_baseline = {
    "baseline", supported, {&loops_float32, &loops_float64, &loops_bfloat16, &loops_float16}, hash_loop};

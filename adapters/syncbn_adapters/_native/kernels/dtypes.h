/* Compiles loops.h once for each dtype, on top of the loads and stores of an isa_*.c file. */
#include "polynomials.h"

INLINE floats load_float32(const float *from, size_t count) { return (floats)load_words(from, count); }
INLINE void store_float32(float *to, size_t count, floats value) { store_words(to, count, (words)value); }

INLINE doubles load_float64(const double *from, size_t count) { return (doubles)load_words(from, 2 * count); }
INLINE void store_float64(double *to, size_t count, doubles value) { store_words(to, 2 * count, (words)value); }

INLINE floats load_bfloat16(const uint16_t *from, size_t count) { return (floats)(load_halves(from, count) << 16); }

INLINE void store_bfloat16(uint16_t *to, size_t count, floats value)
{
    words bits = (words)value;
    words to_nearest_even = 0x7fff + (bits >> 16 & 1);
    /* Rounding could carry a NaN over into zero. Arithmetic yields quiet NaNs, which survive truncation. */
    store_halves(to, count, (bits + (to_nearest_even & (words)(value == value))) >> 16);
}

static TARGET void hash_loop(const char *bytes, size_t blocks, HashLanes *lanes)
{
    words state[BLOCK_BYTES / VECTOR_BYTES], total[BLOCK_BYTES / VECTOR_BYTES];
    memcpy(state, lanes->state, BLOCK_BYTES);
    memcpy(total, lanes->total, BLOCK_BYTES);
    for (; blocks; blocks--, bytes += BLOCK_BYTES)
        for (size_t i = 0; i < BLOCK_BYTES / VECTOR_BYTES; i++) {
            fetch_ahead(bytes + i * VECTOR_BYTES);
            words mixed = state[i] ^ load_words(bytes + i * VECTOR_BYTES, WORDS);
            /* A product carries changes upwards only, so the shift first brings the sign and the exponent down. */
            state[i] = (mixed ^ mixed >> 17) * 0x9e3779b1u;
            total[i] += state[i];
        }
    memcpy(lanes->state, state, BLOCK_BYTES);
    memcpy(lanes->total, total, BLOCK_BYTES);
}

/* A SiLU with no mask or residual has cases of its own: it is common, and bound by arithmetic rather than memory. */
typedef enum { SUM_CENTRED, SUM_DY, SUM_PULLED_BACK, SUM_SILU } Summand;
typedef enum { MAP_ALONE, MAP_FUSED, MAP_SILU, MAP_GRADIENT, MAP_COMPARE } Mapping;

static bool is_bare_silu(const Affine *affine, const Operands *in)
{
    return affine && affine->activation.kind == SILU && !in->residual && !in->y && !in->keep;
}

/* These call loop(kind, masked, *in, ...) with constants for the first two, so that each case is compiled apart. */
#define FOR_MASK(loop, kind, in, ...) (in->keep ? loop(kind, true, *in, __VA_ARGS__) : loop(kind, false, *in, __VA_ARGS__))
#define FOR_SUMMAND(loop, sums, in, ...)                                                                               \
    (is_bare_silu(sums->output, in) ? loop(SUM_SILU, false, *in, __VA_ARGS__)                                          \
     : sums->output                 ? FOR_MASK(loop, SUM_PULLED_BACK, in, __VA_ARGS__)                                 \
     : in->dy                       ? FOR_MASK(loop, SUM_DY, in, __VA_ARGS__)                                          \
                                    : FOR_MASK(loop, SUM_CENTRED, in, __VA_ARGS__))
#define FOR_MAPPING(loop, affine, in, ...)                                                                             \
    (affine->dy_scale                          ? FOR_MASK(loop, MAP_GRADIENT, in, __VA_ARGS__)                         \
     : affine->differs                         ? FOR_MASK(loop, MAP_COMPARE, in, __VA_ARGS__)                          \
     : is_bare_silu(affine, in)                ? loop(MAP_SILU, false, *in, __VA_ARGS__)                               \
     : in->residual || affine->activation.kind ? FOR_MASK(loop, MAP_FUSED, in, __VA_ARGS__)                            \
                                               : FOR_MASK(loop, MAP_ALONE, in, __VA_ARGS__))

INLINE void report_unlike(const Affine *affine, words unlike)
{
    for (size_t lane = 0; affine->differs && lane < WORDS; lane++)
        if (unlike[lane])
            __atomic_store_n(affine->differs, true, __ATOMIC_RELAXED);
}

/* Where a tile begins in `Operands.keep`. */
static size_t first_position(const Tile *tile)
{
    return tile->start / tile->row_stride * tile->channel_stride + tile->start % tile->channel_stride;
}

/* Some rows of a tile of columns. */
typedef struct {
    size_t start, position, rows, stride, width;
} RowRun;

/* How many terms a lane adds up before its sum moves to a double. It bounds the rounding error. */
enum { RUN_LENGTH = 64 };

/* How many rows of columns are summed in registers at a time. */
enum { ROW_GROUP = 4 };

/* How many rows of a narrow tile of columns to treat as one, so that vectors are full and loops long. */
static size_t rows_at_once(const Operands *in, const Tile *tile)
{
    size_t width = tile->channels * tile->length;
    if (width != tile->row_stride || in->keep)
        return 1;
    size_t joined = 1;
    while ((joined * width < 256 || joined * width % WORDS) && 2 * joined * width <= TILE_WIDTH &&
           16 * joined <= tile->rows)
        joined *= 2;
    return joined;
}

/* The reverse of spreading channels over the columns of `joined` rows. Overwrites `columns`. */
static TARGET void add_columns_to_channels(double *columns, const Tile *tile, size_t joined, double *channels)
{
    size_t length = tile->length, width = tile->channels * length;
    for (size_t half = joined / 2 * width; half >= width; half /= 2)
        for (size_t column = 0; column < half; column++)
            columns[column] += columns[half + column];
    for (size_t i = 0; i < length; i++)
        for (size_t channel = 0; channel < tile->channels; channel++)
            channels[tile->first_channel + channel] += columns[channel * length + i];
}

#define real float
#define vector floats
#define lane_words words
#define sum_lanes sum_floats
#define max_lanes max_floats
#define min_lanes min_floats

#define element float
#define TYPED(name) name##_float32
#include "loops.h"

#define element uint16_t
#define TYPED(name) name##_bfloat16
#include "loops.h"

#define element uint16_t
#define TYPED(name) name##_float16
#include "loops.h"

#undef real
#undef vector
#undef lane_words
#undef sum_lanes
#undef max_lanes
#undef min_lanes
#define real double
#define vector doubles
#define lane_words double_words
#define sum_lanes sum_doubles
#define max_lanes max_doubles
#define min_lanes min_doubles

#define element double
#define TYPED(name) name##_float64
#include "loops.h"

/* The loops over one tile. dtypes.h includes this once for each dtype, having defined
 *
 *     element         the type in memory
 *     real, vector    the type to compute in, and a vector of it
 *     lane_words      a vector of unsigned integers as wide as `real`
 *     TYPED(name)     `name` with the dtype as a suffix
 *
 * Arguments such as `summand` and `masked` are constants after inlining, so no loop tests them.
 */
#define LANES (VECTOR_BYTES / sizeof(real))
#define lane_conditions __typeof__((vector){0} < 0)

INLINE vector TYPED(read)(const void *array, size_t at, size_t count)
{
    return TYPED(load)((const element *)array + at, count);
}

/* The same, for an array that a pass runs through. */
INLINE vector TYPED(read_on)(const void *array, size_t at, size_t count)
{
    fetch_ahead((const element *)array + at);
    return TYPED(read)(array, at, count);
}

INLINE vector TYPED(broadcast)(real value) { return value - (vector){0}; }

/* One number for each column (or channel) of a tile. */
typedef union {
    real items[TILE_WIDTH];
    vector vectors[TILE_WIDTH / LANES];
} TYPED(Row);

/* Turns a number for each channel into one for each column of `joined` rows, in place. */
static TARGET void TYPED(spread)(TYPED(Row) *row, const Tile *tile, size_t joined)
{
    size_t length = tile->length, width = tile->channels * length;
    if (length > 1)
        for (size_t channel = tile->channels; channel-- > 0;) {
            real value = row->items[channel];
            for (size_t i = 0; i < length; i++)
                row->items[channel * length + i] = value;
        }
    for (; joined > 1; joined /= 2, width *= 2)
        memcpy(row->items + width, row->items, width * sizeof(real));
    for (; width % LANES; width++)
        row->items[width] = 0;
}

/* `Operands.keep` for neighbouring positions, or for one position in every lane. */
INLINE words TYPED(kept_lanes)(bool masked, const void *keep, size_t position, size_t count)
{
    return masked ? load_words((const real *)keep + position, count * sizeof(real) / 4) : ~(words){0};
}

INLINE words TYPED(kept_row)(bool masked, const void *keep, size_t position)
{
    uint32_t word = ~0u;
    if (masked)
        memcpy(&word, (const real *)keep + position, sizeof word);
    return word | (words){0};
}

#include "activations.h"
#include "map_loops.h"
#include "sum_loops.h"

INLINE void TYPED(widen_lanes)(const void *from, size_t at, size_t count, double *to)
{
    vector values = TYPED(read)(from, at, count);
    for (size_t lane = 0; lane < count; lane++)
        to[at + lane] = values[lane];
}

static TARGET void TYPED(widen)(const void *from, size_t count, double *to)
{
    for (size_t at = 0; at + LANES <= count; at += LANES)
        TYPED(widen_lanes)(from, at, LANES, to);
    if (count % LANES)
        TYPED(widen_lanes)(from, count - count % LANES, count % LANES, to);
}

/* The 16-bit types go by way of float, as they do in torch. */
INLINE void TYPED(narrow_lanes)(const double *from, size_t at, size_t count, void *to)
{
    vector values = {0};
    for (size_t lane = 0; lane < count; lane++)
        values[lane] = (real)from[at + lane];
    TYPED(store)((element *)to + at, count, values);
}

static TARGET void TYPED(narrow)(const double *from, size_t count, void *to)
{
    for (size_t at = 0; at + LANES <= count; at += LANES)
        TYPED(narrow_lanes)(from, at, LANES, to);
    if (count % LANES)
        TYPED(narrow_lanes)(from, count - count % LANES, count % LANES, to);
}

static const Loops TYPED(loops) = {
    .sum = {[PLANES] = TYPED(sum_planes), [COLUMNS] = TYPED(sum_columns)},
    .map = {[PLANES] = TYPED(map_planes), [COLUMNS] = TYPED(map_columns)},
    .add_sample = TYPED(add_sample),
    .widen = TYPED(widen),
    .narrow = TYPED(narrow),
};

#undef LANES
#undef lane_conditions
#undef TYPED
#undef element

/* The loops over one tile. dtypes.h includes this once for each dtype, having defined
 *
 *     element         the type in memory
 *     real, vector    the type to compute in, and a vector of it
 *     TYPED(name)     `name` with the dtype as a suffix
 *
 * Arguments such as `summand` and `has_other` are constants after inlining, so no loop tests them.
 */
#define LANES (VECTOR_BYTES / sizeof(real))

INLINE vector TYPED(read)(const void *array, size_t at, size_t count)
{
    return TYPED(load)((const element *)array + at, count);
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

/* ---- Sums ---- */

typedef struct {
    vector plain, weighted;
} TYPED(Totals);

INLINE void TYPED(accumulate)(Summand summand, Operands in, size_t at, size_t count, vector centre,
                              TYPED(Totals) *totals)
{
    if (summand == SUM_CENTRED) /* With two inputs in flight it gains nothing. */
        fetch_ahead((const element *)in.x + at);
    vector centred = TYPED(read)(in.x, at, count) - centre;
    if (count < LANES)
        centred = (vector)((words)centred & first_words(count * sizeof(real) / 4));
    vector term = summand == SUM_CENTRED ? centred : TYPED(read)(in.other, at, count);
    if (summand == SUM_GATED) {
        term = (vector)((words)term & ~(words)(TYPED(read)(in.gate, at, count) <= 0));
        if (in.out)
            TYPED(store)((element *)in.out + at, count, term);
    }
    totals->plain += term;
    totals->weighted += term * centred;
}

/* Two sets of totals, so that an addition need not wait for the one before. */
INLINE void TYPED(accumulate_run)(Summand summand, Operands in, size_t at, size_t length, vector centre,
                                  TYPED(Totals) *even, TYPED(Totals) *odd)
{
    size_t end = at + length;
    for (; at + 2 * LANES <= end; at += 2 * LANES) {
        TYPED(accumulate)(summand, in, at, LANES, centre, even);
        TYPED(accumulate)(summand, in, at + LANES, LANES, centre, odd);
    }
    if (at + LANES <= end)
        TYPED(accumulate)(summand, in, at, LANES, centre, even);
    if (length % LANES)
        TYPED(accumulate)(summand, in, end - length % LANES, length % LANES, centre, odd);
}

INLINE void TYPED(sum_planes_of)(Summand summand, Operands in, Tile tile, Sums sums)
{
    /* Short planes of a few rows share one sum across lanes. More rows would outnumber the prefetcher's streams. */
    const size_t run = 2 * RUN_LENGTH * LANES;
    const size_t group = smaller(8, larger(1, run / tile.length));
    for (size_t first_row = 0; first_row < tile.rows; first_row += group)
        for (size_t channel = 0; channel < tile.channels; channel++) {
            vector centre = TYPED(broadcast)((real)sums.centre[tile.first_channel + channel]);
            for (size_t done = 0; done < tile.length; done += run) {
                size_t at = tile.start + channel * tile.channel_stride + done;
                size_t length = smaller(run, tile.length - done);
                TYPED(Totals) even = {{0}, {0}}, odd = {{0}, {0}};
                for (size_t row = first_row; row < smaller(first_row + group, tile.rows); row++)
                    TYPED(accumulate_run)(summand, in, at + row * tile.row_stride, length, centre, &even, &odd);
                sums.plain[tile.first_channel + channel] += sum_lanes(even.plain + odd.plain);
                sums.weighted[tile.first_channel + channel] += sum_lanes(even.weighted + odd.weighted);
            }
        }
}

static TARGET void TYPED(sum_planes)(const Operands *in, const Tile *tile, const Sums *sums)
{
    if (in->gate)
        TYPED(sum_planes_of)(SUM_GATED, *in, *tile, *sums);
    else if (in->other)
        TYPED(sum_planes_of)(SUM_OTHER, *in, *tile, *sums);
    else
        TYPED(sum_planes_of)(SUM_CENTRED, *in, *tile, *sums);
}

typedef struct {
    TYPED(Row) centre, plain, weighted;
} TYPED(ColumnSums);

INLINE void TYPED(add_strip)(Summand summand, Operands in, size_t at, size_t rows, size_t stride, size_t strip,
                             size_t count, TYPED(ColumnSums) *columns)
{
    vector centre = columns->centre.vectors[strip];
    TYPED(Totals) totals = {{0}, {0}};
    for (size_t row = 0; row < rows; row++)
        TYPED(accumulate)(summand, in, at + row * stride + strip * LANES, count, centre, &totals);
    columns->plain.vectors[strip] += totals.plain;
    columns->weighted.vectors[strip] += totals.weighted;
}

INLINE void TYPED(add_group)(Summand summand, Operands in, size_t at, size_t rows, size_t stride, size_t width,
                             TYPED(ColumnSums) *columns)
{
    for (size_t strip = 0; strip < width / LANES; strip++)
        TYPED(add_strip)(summand, in, at, rows, stride, strip, LANES, columns);
    if (width % LANES)
        TYPED(add_strip)(summand, in, at, rows, stride, width / LANES, width % LANES, columns);
}

INLINE void TYPED(add_rows_of)(Summand summand, Operands in, size_t at, size_t rows, size_t stride, size_t width,
                               TYPED(ColumnSums) *columns)
{
    /* The rows of a group lie far apart, so that each reads on in a straight line, as the prefetcher expects. */
    size_t groups = rows / ROW_GROUP;
    for (size_t group = 0; group < groups; group++)
        TYPED(add_group)(summand, in, at + group * stride, ROW_GROUP, groups * stride, width, columns);
    if (rows % ROW_GROUP)
        TYPED(add_group)(summand, in, at + groups * ROW_GROUP * stride, rows % ROW_GROUP, stride, width, columns);
}

static TARGET __attribute__((noinline)) void TYPED(add_rows)(const Operands *in, size_t at, size_t rows, size_t stride,
                                                             size_t width, TYPED(ColumnSums) *columns)
{
    if (in->gate)
        TYPED(add_rows_of)(SUM_GATED, *in, at, rows, stride, width, columns);
    else if (in->other)
        TYPED(add_rows_of)(SUM_OTHER, *in, at, rows, stride, width, columns);
    else
        TYPED(add_rows_of)(SUM_CENTRED, *in, at, rows, stride, width, columns);
}

static TARGET void TYPED(sum_columns)(const Operands *in, const Tile *tile, const Sums *sums)
{
    size_t joined = rows_to_join(tile), rows = tile->rows / joined, stride = tile->row_stride * joined;
    size_t width = tile->channels * tile->length * joined, padded = (width + LANES - 1) / LANES * LANES;
    TYPED(ColumnSums) columns;
    for (size_t channel = 0; channel < tile->channels; channel++)
        columns.centre.items[channel] = (real)sums->centre[tile->first_channel + channel];
    TYPED(spread)(&columns.centre, tile, joined);

    double plain[TILE_WIDTH], weighted[TILE_WIDTH];
    memset(plain, 0, width * sizeof(double));
    memset(weighted, 0, width * sizeof(double));
    const size_t run = RUN_LENGTH * ROW_GROUP;
    for (size_t row = 0; row < rows; row += run) {
        memset(&columns.plain, 0, padded * sizeof(real));
        memset(&columns.weighted, 0, padded * sizeof(real));
        TYPED(add_rows)(in, tile->start + row * stride, smaller(run, rows - row), stride, width, &columns);
        if (row + run >= rows) /* The rows left over from joining make one shorter row. */
            TYPED(add_rows)(in, tile->start + rows * stride, 1, 0, tile->rows % joined * tile->row_stride, &columns);
        for (size_t column = 0; column < width; column++) {
            plain[column] += columns.plain.items[column];
            weighted[column] += columns.weighted.items[column];
        }
    }
    add_columns_to_channels(plain, tile, joined, sums->plain);
    add_columns_to_channels(weighted, tile, joined, sums->weighted);
}

static TARGET void TYPED(add_sample)(const void *x, size_t start, size_t stride, size_t channels, double weight,
                                     double *totals)
{
    size_t channel = 0;
    if (stride == 1)
        for (; channel + LANES <= channels; channel += LANES) {
            vector values = TYPED(read)(x, start + channel, LANES);
            for (size_t lane = 0; lane < LANES; lane++)
                totals[channel + lane] += weight * values[lane];
        }
    for (; channel < channels; channel++)
        totals[channel] += weight * TYPED(read)(x, start + channel * stride, 1)[0];
}

/* ---- Maps ---- */

typedef struct {
    TYPED(Row) centre, scale, shift, other_scale;
} TYPED(Factors);

/* The mean is subtracted first, and what its rounding drops goes into the shift, so a large mean costs no digits. */
static TARGET void TYPED(round_factors)(TYPED(Factors) *restrict factors, const Tile *tile, Affine affine)
{
    for (size_t i = 0, channel = tile->first_channel; i < tile->channels; i++, channel++) {
        real centre = (real)affine.mean[channel];
        double shift = affine.shift ? affine.shift[channel] : 0;
        factors->centre.items[i] = centre;
        factors->scale.items[i] = (real)affine.scale[channel];
        factors->shift.items[i] = (real)(shift - (affine.mean[channel] - centre) * affine.scale[channel]);
        factors->other_scale.items[i] = affine.other_scale ? (real)affine.other_scale[channel] : 1;
    }
}

typedef struct {
    vector centre, scale, shift, other_scale;
} TYPED(LaneFactors);

INLINE void TYPED(apply)(bool has_other, Operands in, size_t at, size_t count, TYPED(LaneFactors) by, vector floor)
{
    fetch_ahead((element *)in.out + at);
    vector value = (TYPED(read)(in.x, at, count) - by.centre) * by.scale + by.shift;
    if (has_other)
        value += TYPED(read)(in.other, at, count) * by.other_scale;
    /* The floor is 0 for a ReLU and otherwise -inf. NaN is below neither. */
    TYPED(store)((element *)in.out + at, count, (vector)((words)value & ~(words)(value < floor)));
}

INLINE void TYPED(map_planes_of)(bool has_other, Operands in, Tile tile, const TYPED(Factors) *factors, vector floor)
{
    for (size_t row = 0; row < tile.rows; row++)
        for (size_t channel = 0; channel < tile.channels; channel++) {
            TYPED(LaneFactors) by = {
                TYPED(broadcast)(factors->centre.items[channel]),
                TYPED(broadcast)(factors->scale.items[channel]),
                TYPED(broadcast)(factors->shift.items[channel]),
                TYPED(broadcast)(factors->other_scale.items[channel]),
            };
            size_t at = tile.start + row * tile.row_stride + channel * tile.channel_stride, end = at + tile.length;
            for (; at + LANES <= end; at += LANES)
                TYPED(apply)(has_other, in, at, LANES, by, floor);
            if (tile.length % LANES)
                TYPED(apply)(has_other, in, at, tile.length % LANES, by, floor);
        }
}

static TARGET void TYPED(map_planes)(const Operands *in, const Tile *tile, const Affine *affine)
{
    TYPED(Factors) factors;
    TYPED(round_factors)(&factors, tile, *affine);
    vector floor = TYPED(broadcast)(affine->relu ? 0 : -INFINITY);
    if (in->other)
        TYPED(map_planes_of)(true, *in, *tile, &factors, floor);
    else
        TYPED(map_planes_of)(false, *in, *tile, &factors, floor);
}

INLINE TYPED(LaneFactors) TYPED(strip_factors)(const TYPED(Factors) *factors, size_t strip)
{
    return (TYPED(LaneFactors)){factors->centre.vectors[strip], factors->scale.vectors[strip],
                                factors->shift.vectors[strip], factors->other_scale.vectors[strip]};
}

INLINE void TYPED(map_columns_of)(bool has_other, Operands in, Tile tile, size_t joined, const TYPED(Factors) *factors,
                                  vector floor)
{
    for (size_t row = 0; row < tile.rows; row += joined) {
        size_t width = smaller(joined, tile.rows - row) * tile.channels * tile.length, strips = width / LANES;
        size_t at = tile.start + row * tile.row_stride;
        for (size_t strip = 0; strip < strips; strip++, at += LANES)
            TYPED(apply)(has_other, in, at, LANES, TYPED(strip_factors)(factors, strip), floor);
        if (width % LANES)
            TYPED(apply)(has_other, in, at, width % LANES, TYPED(strip_factors)(factors, strips), floor);
    }
}

static TARGET void TYPED(map_columns)(const Operands *in, const Tile *tile, const Affine *affine)
{
    size_t joined = rows_to_join(tile);
    TYPED(Factors) factors;
    TYPED(round_factors)(&factors, tile, *affine);
    TYPED(spread)(&factors.centre, tile, joined);
    TYPED(spread)(&factors.scale, tile, joined);
    TYPED(spread)(&factors.shift, tile, joined);
    vector floor = TYPED(broadcast)(affine->relu ? 0 : -INFINITY);
    if (in->other) {
        TYPED(spread)(&factors.other_scale, tile, joined);
        TYPED(map_columns_of)(true, *in, *tile, joined, &factors, floor);
    } else {
        TYPED(map_columns_of)(false, *in, *tile, joined, &factors, floor);
    }
}

static const Loops TYPED(loops) = {
    .sum = {[PLANES] = TYPED(sum_planes), [COLUMNS] = TYPED(sum_columns)},
    .map = {[PLANES] = TYPED(map_planes), [COLUMNS] = TYPED(map_columns)},
    .add_sample = TYPED(add_sample),
};

#undef LANES
#undef TYPED
#undef element

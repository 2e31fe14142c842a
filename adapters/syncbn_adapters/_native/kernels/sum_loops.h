/* The loops that add up a tile, as part of loops.h. */

typedef struct {
    vector plain, weighted;
} TYPED(Totals);

/* Only the summands with an activation use more of `by` than its centre. */
INLINE void TYPED(accumulate)(Summand summand, Operands in, size_t at, size_t count, TYPED(LaneFactors) by, words keep,
                              Activation activation, TYPED(Totals) *totals)
{
    vector centred = (vector)((words)(TYPED(read_on)(in.x, at, count) - by.centre) & keep);
    if (count < LANES)
        centred = (vector)((words)centred & first_words(count * sizeof(real) / 4));
    vector term = summand == SUM_CENTRED ? centred : TYPED(read_on)(in.dy, at, count);
    if (summand == SUM_SILU) { /* as constants, so that the choices below are made by the compiler */
        activation.kind = SILU;
        in.y = in.residual = NULL;
    }
    if (summand >= SUM_PULLED_BACK) {
        vector z = in.y ? TYPED(read_on)(in.y, at, count) : TYPED(affine)(MAP_FUSED, in, at, count, by, keep);
        TYPED(store)((element *)in.out + at, count, TYPED(pull_back)(activation, z, term));
        term = TYPED(read_on)(in.out, at, count); /* as rounded, since the next pass subtracts its mean from that */
    }
    if (summand != SUM_CENTRED)
        term = (vector)((words)term & keep);
    totals->plain += term;
    totals->weighted += term * centred;
}

/* Two sets of totals, so that an addition need not wait for the one before. */
INLINE void TYPED(accumulate_run)(Summand summand, bool masked, Operands in, size_t at, size_t position, size_t length,
                                  TYPED(LaneFactors) by, Activation activation, TYPED(Totals) *even, TYPED(Totals) *odd)
{
#define ADD(offset, count, totals)                                                                                     \
    TYPED(accumulate)(summand, in, at + (offset), count, by,                                                           \
                      TYPED(kept_lanes)(masked, in.keep, position + (offset), count), activation, totals)
    size_t done = 0;
    for (; done + 2 * LANES <= length; done += 2 * LANES) {
        ADD(done, LANES, even);
        ADD(done + LANES, LANES, odd);
    }
    if (done + LANES <= length)
        ADD(done, LANES, even);
    if (length % LANES)
        ADD(length - length % LANES, length % LANES, odd);
#undef ADD
}

INLINE void TYPED(sum_planes_of)(Summand summand, bool masked, Operands in, Tile tile, Sums sums,
                                 const TYPED(Factors) *factors)
{
    const Activation activation = summand >= SUM_PULLED_BACK ? sums.output->activation : (Activation){0};
    const size_t position = masked ? first_position(&tile) : 0;
    /* Short planes of a few rows share one sum across lanes. More rows would outnumber the prefetcher's streams. */
    const size_t run = 2 * RUN_LENGTH * LANES;
    const size_t group = smaller(8, larger(1, run / tile.length));
    for (size_t first_row = 0; first_row < tile.rows; first_row += group)
        for (size_t channel = 0; channel < tile.channels; channel++) {
            TYPED(LaneFactors) by = {.centre = TYPED(broadcast)((real)sums.centre[tile.first_channel + channel])};
            if (summand >= SUM_PULLED_BACK)
                by = TYPED(plane_factors)(factors, channel, false);
            for (size_t done = 0; done < tile.length; done += run) {
                size_t at = tile.start + channel * tile.channel_stride + done;
                size_t length = smaller(run, tile.length - done);
                TYPED(Totals) even = {{0}, {0}}, odd = {{0}, {0}};
                for (size_t row = first_row; row < smaller(first_row + group, tile.rows); row++)
                    TYPED(accumulate_run)(summand, masked, in, at + row * tile.row_stride,
                                          position + row * tile.channel_stride + done, length, by, activation, &even, &odd);
                sums.plain[tile.first_channel + channel] += sum_lanes(even.plain + odd.plain);
                sums.weighted[tile.first_channel + channel] += sum_lanes(even.weighted + odd.weighted);
            }
        }
}

static TARGET void TYPED(sum_planes)(const Operands *in, const Tile *tile, const Sums *sums)
{
    TYPED(Factors) factors;
    if (sums->output)
        TYPED(round_factors)(&factors, tile, *sums->output);
    FOR_SUMMAND(TYPED(sum_planes_of), sums, in, *tile, *sums, &factors);
}

typedef struct {
    TYPED(Factors) factors;
    Activation activation;
    TYPED(Row) plain, weighted;
} TYPED(ColumnSums);

INLINE void TYPED(add_strip)(Summand summand, Operands in, size_t at, size_t rows, size_t stride, size_t strip,
                             size_t count, const words *keep, TYPED(ColumnSums) *columns)
{
    TYPED(LaneFactors) by = TYPED(strip_factors)(&columns->factors, strip);
    Activation activation = columns->activation;
    TYPED(Totals) totals = {{0}, {0}};
    for (size_t row = 0; row < rows; row++)
        TYPED(accumulate)(summand, in, at + row * stride + strip * LANES, count, by, keep[row], activation, &totals);
    columns->plain.vectors[strip] += totals.plain;
    columns->weighted.vectors[strip] += totals.weighted;
}

/* `count` of the rows, from `first` on and `apart` from each other. */
INLINE void TYPED(add_group)(Summand summand, bool masked, Operands in, RowRun run, size_t first, size_t count,
                             size_t apart, TYPED(ColumnSums) *columns)
{
    words keep[ROW_GROUP];
    for (size_t row = 0; row < ROW_GROUP; row++)
        keep[row] = TYPED(kept_row)(masked && row < count, in.keep, run.position + first + row * apart);
    size_t at = run.start + first * run.stride, stride = apart * run.stride;
    for (size_t strip = 0; strip < run.width / LANES; strip++)
        TYPED(add_strip)(summand, in, at, count, stride, strip, LANES, keep, columns);
    if (run.width % LANES)
        TYPED(add_strip)(summand, in, at, count, stride, run.width / LANES, run.width % LANES, keep, columns);
}

INLINE void TYPED(add_rows_of)(Summand summand, bool masked, Operands in, RowRun run, TYPED(ColumnSums) *columns)
{
    /* The rows of a group lie far apart, so that each reads on in a straight line, as the prefetcher expects. */
    size_t groups = run.rows / ROW_GROUP;
    for (size_t group = 0; group < groups; group++)
        TYPED(add_group)(summand, masked, in, run, group, ROW_GROUP, groups, columns);
    if (run.rows % ROW_GROUP)
        TYPED(add_group)(summand, masked, in, run, groups * ROW_GROUP, run.rows % ROW_GROUP, 1, columns);
}

static TARGET __attribute__((noinline)) void TYPED(add_rows)(const Operands *in, const Sums *sums, RowRun run,
                                                             TYPED(ColumnSums) *columns)
{
    FOR_SUMMAND(TYPED(add_rows_of), sums, in, run, columns);
}

static TARGET void TYPED(sum_columns)(const Operands *in, const Tile *tile, const Sums *sums)
{
    size_t joined = rows_at_once(in, tile), rows = tile->rows / joined, stride = tile->row_stride * joined;
    size_t width = tile->channels * tile->length * joined, padded = (width + LANES - 1) / LANES * LANES;
    TYPED(ColumnSums) columns;
    if (sums->output) {
        TYPED(column_factors)(&columns.factors, tile, sums->output, joined);
        columns.activation = sums->output->activation;
    } else {
        for (size_t channel = 0; channel < tile->channels; channel++)
            columns.factors.centre.items[channel] = (real)sums->centre[tile->first_channel + channel];
        TYPED(spread)(&columns.factors.centre, tile, joined);
    }

    double plain[TILE_WIDTH], weighted[TILE_WIDTH];
    memset(plain, 0, width * sizeof(double));
    memset(weighted, 0, width * sizeof(double));
    const size_t run = RUN_LENGTH * ROW_GROUP;
    for (size_t row = 0; row < rows; row += run) {
        memset(&columns.plain, 0, padded * sizeof(real));
        memset(&columns.weighted, 0, padded * sizeof(real));
        RowRun whole = {tile->start + row * stride, first_position(tile) + row, smaller(run, rows - row), stride, width};
        TYPED(add_rows)(in, sums, whole, &columns);
        size_t left_over = tile->rows % joined * tile->row_stride; /* from joining; it makes one shorter row */
        if (left_over && row + run >= rows)
            TYPED(add_rows)(in, sums, (RowRun){tile->start + rows * stride, 0, 1, 0, left_over}, &columns);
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

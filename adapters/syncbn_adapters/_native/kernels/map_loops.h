/* The loops that write a tile, or compare one with what they would write, as part of loops.h. */

typedef struct {
    TYPED(Row) centre, scale, shift, dy_scale;
} TYPED(Factors);

/* The mean is subtracted first, and what its rounding drops goes into the shift, so a large mean costs no digits. */
static TARGET void TYPED(round_factors)(TYPED(Factors) *restrict factors, const Tile *tile, Affine affine)
{
    for (size_t i = 0, channel = tile->first_channel; i < tile->channels; i++, channel++) {
        real centre = (real)affine.mean[channel];
        factors->centre.items[i] = centre;
        factors->scale.items[i] = (real)affine.scale[channel];
        factors->shift.items[i] = (real)(affine.shift[channel] - (affine.mean[channel] - centre) * affine.scale[channel]);
    }
    for (size_t i = 0; affine.dy_scale && i < tile->channels; i++)
        factors->dy_scale.items[i] = (real)affine.dy_scale[tile->first_channel + i];
}

/* The same for each column of `joined` rows. */
static TARGET void TYPED(column_factors)(TYPED(Factors) *factors, const Tile *tile, const Affine *affine, size_t joined)
{
    TYPED(round_factors)(factors, tile, *affine);
    TYPED(spread)(&factors->centre, tile, joined);
    TYPED(spread)(&factors->scale, tile, joined);
    TYPED(spread)(&factors->shift, tile, joined);
    if (affine->dy_scale)
        TYPED(spread)(&factors->dy_scale, tile, joined);
}

typedef struct {
    vector centre, scale, shift, dy_scale;
} TYPED(LaneFactors);

INLINE TYPED(LaneFactors) TYPED(plane_factors)(const TYPED(Factors) *factors, size_t channel, bool has_dy_scale)
{
    return (TYPED(LaneFactors)){
        TYPED(broadcast)(factors->centre.items[channel]),
        TYPED(broadcast)(factors->scale.items[channel]),
        TYPED(broadcast)(factors->shift.items[channel]),
        TYPED(broadcast)(has_dy_scale ? factors->dy_scale.items[channel] : 0),
    };
}

INLINE TYPED(LaneFactors) TYPED(strip_factors)(const TYPED(Factors) *factors, size_t strip)
{
    return (TYPED(LaneFactors)){factors->centre.vectors[strip], factors->scale.vectors[strip],
                                factors->shift.vectors[strip], factors->dy_scale.vectors[strip]};
}

/* Backward takes z from here too, and so finds each value on the same side of a kink. */
INLINE vector TYPED(affine)(Mapping mapping, Operands in, size_t at, size_t count, TYPED(LaneFactors) by, words keep)
{
    vector value = (TYPED(read_on)(in.x, at, count) - by.centre) * by.scale + by.shift;
    if (mapping == MAP_GRADIENT)
        value += TYPED(read_on)(in.dy, at, count) * by.dy_scale;
    value = (vector)((words)value & keep);
    return mapping == MAP_FUSED && in.residual ? value + TYPED(read_on)(in.residual, at, count) : value;
}

INLINE vector TYPED(as_stored)(vector value)
{
    element stored[LANES];
    TYPED(store)(stored, LANES, value);
    return TYPED(load)(stored, LANES);
}

/* A comparison returns the bits that differ, and any other mapping none. */
INLINE words TYPED(apply)(Mapping mapping, Operands in, size_t at, size_t count, TYPED(LaneFactors) by, words keep,
                          Activation activation)
{
    if (mapping != MAP_COMPARE)
        fetch_ahead((element *)in.out + at);
    vector value = TYPED(affine)(mapping, in, at, count, by, keep);
    if (mapping == MAP_COMPARE) {
        value = TYPED(as_stored)(value);
        if (in.residual)
            value = TYPED(as_stored)(value + TYPED(read_on)(in.residual, at, count));
        return ((words)value ^ (words)TYPED(read_on)(in.y, at, count)) & first_words(count * sizeof(real) / 4);
    }
    if (mapping == MAP_FUSED || mapping == MAP_SILU)
        value = TYPED(activate)(mapping == MAP_SILU ? (Activation){SILU, 0} : activation, value);
    TYPED(store)((element *)in.out + at, count, value);
    return (words){0};
}

INLINE words TYPED(map_planes_of)(Mapping mapping, bool masked, Operands in, Tile tile, const TYPED(Factors) *factors,
                                  Activation activation)
{
    words unlike = {0};
    size_t position = masked ? first_position(&tile) : 0;
    for (size_t row = 0; row < tile.rows; row++, position += tile.channel_stride)
        for (size_t channel = 0; channel < tile.channels; channel++) {
            TYPED(LaneFactors) by = TYPED(plane_factors)(factors, channel, mapping == MAP_GRADIENT);
            size_t at = tile.start + row * tile.row_stride + channel * tile.channel_stride, done = 0;
            for (; done + LANES <= tile.length; done += LANES) {
                words keep = TYPED(kept_lanes)(masked, in.keep, position + done, LANES);
                unlike |= TYPED(apply)(mapping, in, at + done, LANES, by, keep, activation);
            }
            if (tile.length % LANES) {
                words keep = TYPED(kept_lanes)(masked, in.keep, position + done, tile.length % LANES);
                unlike |= TYPED(apply)(mapping, in, at + done, tile.length % LANES, by, keep, activation);
            }
        }
    return unlike;
}

static TARGET void TYPED(map_planes)(const Operands *in, const Tile *tile, const Affine *affine)
{
    TYPED(Factors) factors;
    TYPED(round_factors)(&factors, tile, *affine);
    report_unlike(affine, FOR_MAPPING(TYPED(map_planes_of), affine, in, *tile, &factors, affine->activation));
}

INLINE words TYPED(map_columns_of)(Mapping mapping, bool masked, Operands in, Tile tile, size_t joined,
                                   const TYPED(Factors) *factors, Activation activation)
{
    words unlike = {0};
    size_t position = masked ? first_position(&tile) : 0;
    for (size_t row = 0; row < tile.rows; row += joined) {
        size_t width = smaller(joined, tile.rows - row) * tile.channels * tile.length, strips = width / LANES;
        size_t at = tile.start + row * tile.row_stride;
        words keep = TYPED(kept_row)(masked, in.keep, position + row);
        for (size_t strip = 0; strip < strips; strip++, at += LANES)
            unlike |= TYPED(apply)(mapping, in, at, LANES, TYPED(strip_factors)(factors, strip), keep, activation);
        if (width % LANES)
            unlike |= TYPED(apply)(mapping, in, at, width % LANES, TYPED(strip_factors)(factors, strips), keep, activation);
    }
    return unlike;
}

static TARGET void TYPED(map_columns)(const Operands *in, const Tile *tile, const Affine *affine)
{
    size_t joined = rows_at_once(in, tile);
    TYPED(Factors) factors;
    TYPED(column_factors)(&factors, tile, affine, joined);
    report_unlike(affine, FOR_MAPPING(TYPED(map_columns_of), affine, in, *tile, joined, &factors, affine->activation));
}

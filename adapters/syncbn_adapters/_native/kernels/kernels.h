/* What an instruction set provides: loops over one tile of the activations, for each dtype. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum { FLOAT32, FLOAT64, BFLOAT16, FLOAT16, DTYPE_COUNT } Dtype;

/* The most channels in a tile of planes, and the most columns in a tile of columns. */
enum { TILE_WIDTH = 2048 };

/* Those from SILU on are smooth. */
typedef enum { NO_ACTIVATION, RELU, RELU6, LEAKY_RELU, HARDSWISH, SILU, GELU, GELU_TANH, ACTIVATION_COUNT } ActivationKind;

typedef struct {
    ActivationKind kind;
    double slope; /* of LEAKY_RELU below zero */
} Activation;

/* Arrays of one shape and dtype. Those that a pass does not use are NULL. */
typedef struct {
    const void *x, *dy, *residual;
    const void *y; /* a ReLU's output, which has the sign of its input and so may stand in for it; or one to compare */
    void *out;
    /* Or NULL. For each position in [outer, inner], all ones if it counts, else zero; as wide as the type that the
     * dtype computes in. A position that does not count adds nothing to a sum, and has nothing of x in a map. */
    const void *keep;
} Operands;

/* A box within a dense [outer, channels, inner] array. Offsets and strides count elements. */
typedef struct {
    size_t start;
    size_t rows, row_stride;
    size_t first_channel, channels, channel_stride;
    size_t length;
} Tile;

/* The output:     out = activation(z), where z = kept((x - mean) * scale + shift) + residual.
 * The gradient:   out = kept((x - mean) * scale + shift + dy * dy_scale). It is meant if dy_scale is given.
 * A comparison:   *differs is set unless y is z, rounded before the residual too. It is meant if differs is given. */
typedef struct {
    const double *mean, *scale, *shift, *dy_scale;
    Activation activation;
    bool *differs;
} Affine;

/* Adds, for each channel, sum(g) to `plain` and sum(g * (x - centre)) to `weighted`. g is dy, or without it,
 * x - centre. `centre` must be exact in the type that the dtype computes in.
 * With `output`, whose mean rounds to `centre`, g is instead the gradient of its z, and is written to `out` too. */
typedef struct {
    const double *centre;
    double *plain, *weighted;
    const Affine *output;
} Sums;

/* With planes, all lanes of a vector lie in one channel. With columns, each lane follows one position of a row down
 * the rows; that needs whole planes (length == channel_stride), and suits short ones. With `keep` their length is 1. */
typedef enum { PLANES, COLUMNS, WALK_COUNT } Walk;

typedef struct {
    void (*sum[WALK_COUNT])(const Operands *, const Tile *, const Sums *);
    void (*map[WALK_COUNT])(const Operands *, const Tile *, const Affine *);
    /* totals[c] += weight * x[start + c * stride] */
    void (*add_sample)(const void *x, size_t start, size_t stride, size_t channels, double weight, double *totals);
    /* A layer's parameters and buffers to doubles and back. */
    void (*widen)(const void *from, size_t count, double *to);
    void (*narrow)(const double *from, size_t count, void *to);
} Loops;

/* Each word of a block has a lane, whose state it changes in a way that is one-to-one and not linear. So a change to one
 * word always shows in the last state, and a later change that happens to undo it still shows in the total of all
 * states. A block is several vectors long, since each step of a lane waits for the one before. */
enum { BLOCK_WORDS = 64, BLOCK_BYTES = BLOCK_WORDS * sizeof(uint32_t) };
typedef struct {
    uint32_t state[BLOCK_WORDS], total[BLOCK_WORDS];
} HashLanes;

typedef void AddBlocks(const char *bytes, size_t blocks, HashLanes *lanes);

typedef struct {
    const char *name;
    bool (*supported)(void);
    const Loops *loops[DTYPE_COUNT];
    AddBlocks *add_blocks;
} InstructionSet;

extern const InstructionSet isa_baseline;
#ifdef __x86_64__
extern const InstructionSet isa_avx2, isa_avx512;
#endif

const Loops *loops_for(Dtype dtype);
AddBlocks add_blocks;

static inline size_t item_bytes(Dtype dtype) { return dtype == FLOAT64 ? 8 : dtype == FLOAT32 ? 4 : 2; }
static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t larger(size_t a, size_t b) { return a > b ? a : b; }

/* A dense array within a larger one, whose other bytes are zero: what padding makes. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum { MOST_AXES = 64 }; /* more, of two items each, would not fit in memory */

typedef struct {
    size_t before, inner, whole;
} Axis;

/* The innermost axis comes first. It counts bytes, so that the array lies in runs of its `inner` length. */
typedef struct {
    size_t axes;
    Axis along[MOST_AXES];
} Frame;

/* Copies out `count` of the array's bytes, from `first` on. Returns whether the zeros next to them are zeros. */
bool read_framed(const Frame *frame, const char *padded, size_t first, size_t count, char *into);

/* Writes all of `padded`. The array has `count` bytes. */
void write_framed(const Frame *frame, const char *array, size_t count, char *padded, size_t threads);

/* Reading a tensor without Python and without linking to torch, through DLPack's table of C functions. */
#pragma once

#include "../calls.h"

#include <stdint.h>

/* DLPack's DLTensor. */
typedef struct {
    void *data;
    int32_t device_type, device_id, dimensions;
    uint8_t dtype_code, dtype_bits;
    uint16_t dtype_lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} TensorView;

enum { ON_CPU = 1 };

/* False, with no exception, for anything but a strided tensor of a class that `use_dlpack` was given. */
bool view_tensor(PyObject *object, TensorView *view);

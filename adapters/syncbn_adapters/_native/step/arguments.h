/* Reading a step's arguments. Every size and address is checked here, before any memory is touched.
 * Each reader returns false with an exception set. */
#pragma once

#include "../calls.h"

#include "../kernels/frame.h"
#include "../kernels/passes.h"

/* A parameter or buffer of the layer, in place. */
typedef struct {
    void *address; /* NULL for None */
    Dtype dtype;
} Vector;

typedef struct {
    Dense dense;
    Dtype weight, bias, running_mean, running_var;
} Spec;

typedef enum { REQUIRED, OPTIONAL } Presence;

bool read_spec(PyObject *object, Py_ssize_t threads, Spec *spec);

/* From a bytearray, or anything with `data_ptr()` and `nbytes`. An optional one may be None, which gives NULL. */
bool read_tensor(PyObject *object, const char *name, Presence presence, size_t items, size_t item_bytes, void **address);
bool read_input(PyObject *object, const char *name, Presence presence, const Dense *dense, const void **address);
bool read_output(PyObject *object, const char *name, Presence presence, const Dense *dense, void **address);
bool read_vector(PyObject *object, const char *name, const Dense *dense, Dtype dtype, Vector *vector);

/* `sides` has (before, length, after) for each axis of the activations, outermost first. None means no padding. */
bool read_padded(PyObject *object, PyObject *sides, const Dense *dense, Frame *frame, void **address);

/* From None or (name, slope). */
bool read_activation(PyObject *object, Activation *activation);

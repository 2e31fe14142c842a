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
    Plan plan;
    Dtype weight, bias, running_mean, running_var;
} Layout;

typedef enum { REQUIRED, OPTIONAL } Presence;

bool read_layout(PyObject *object, Py_ssize_t threads, Layout *layout);

/* From a bytearray, or anything with `data_ptr()` and `nbytes`. An optional one may be None, which gives NULL. */
bool read_tensor(PyObject *object, const char *name, Presence presence, size_t items, size_t item_bytes, void **address);
bool read_input(PyObject *object, const char *name, Presence presence, const Plan *plan, const void **address);
bool read_output(PyObject *object, const char *name, Presence presence, const Plan *plan, void **address);
bool read_vector(PyObject *object, const char *name, const Plan *plan, Dtype dtype, Vector *vector);

/* `sides` has (before, length, after) for each axis of the activations, outermost first. None means no padding. */
bool read_padded(PyObject *object, PyObject *sides, const Plan *plan, Frame *frame, void **address);

/* From None or (name, slope). */
bool read_activation(PyObject *object, Activation *activation);

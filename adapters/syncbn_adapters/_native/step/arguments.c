#include "arguments.h"

#include <stdint.h>
#include <string.h>

#include "tensors.h"

enum { MOST_THREADS = 4096, SPEC_FIELDS = 8 };

static PyObject *data_ptr_name, *nbytes_name;

int prepare_arguments(void)
{
    data_ptr_name = PyUnicode_InternFromString("data_ptr");
    nbytes_name = PyUnicode_InternFromString("nbytes");
    return data_ptr_name && nbytes_name ? 0 : -1;
}

static bool read_size(PyObject *object, const char *name, size_t *size)
{
    *size = PyLong_AsSize_t(object);
    if (*size != (size_t)-1 || !PyErr_Occurred())
        return true;
    PyObject *kind = PyErr_ExceptionMatches(PyExc_OverflowError) ? PyExc_ValueError : PyExc_TypeError;
    PyErr_Clear();
    PyErr_Format(kind, "%s must be described by unsigned machine integers, not %R", name, object);
    return false;
}

/* An empty axis counts as 1, so that no partial product overflows either. The margin is for a step's own vectors. */
static bool fits_in_memory(const Dense *dense)
{
    Py_ssize_t bytes;
    return dense->channels <= PY_SSIZE_T_MAX >> 20 &&
           !__builtin_mul_overflow(larger(dense->outer, 1), sizeof(double), &bytes) &&
           !__builtin_mul_overflow(bytes, dense->channels, &bytes) &&
           !__builtin_mul_overflow(bytes, larger(dense->inner, 1), &bytes);
}

bool read_spec(PyObject *object, Py_ssize_t threads, Spec *spec)
{
    if (!PyTuple_Check(object) || PyTuple_Size(object) != SPEC_FIELDS) {
        PyErr_Format(PyExc_TypeError, "the spec must be a tuple of three sizes and five dtypes, not %R", object);
        return false;
    }
    size_t fields[SPEC_FIELDS];
    for (Py_ssize_t i = 0; i < SPEC_FIELDS; i++) {
        if (!read_size(PyTuple_GetItem(object, i), "the spec", &fields[i]))
            return false;
        if (i >= 3 && fields[i] >= DTYPE_COUNT) {
            PyErr_Format(PyExc_ValueError, "the spec's dtypes must be 0 to %d, not %zu", DTYPE_COUNT - 1, fields[i]);
            return false;
        }
    }
    Dense dense = {(Dtype)fields[3], fields[0], fields[1], fields[2], (size_t)threads, loops_for((Dtype)fields[3])};
    *spec = (Spec){dense, (Dtype)fields[4], (Dtype)fields[5], (Dtype)fields[6], (Dtype)fields[7]};
    if (threads < 1 || threads > MOST_THREADS)
        PyErr_Format(PyExc_ValueError, "threads must be 1 to %d, not %zd", MOST_THREADS, threads);
    else if (!dense.channels || !fits_in_memory(&dense))
        PyErr_Format(PyExc_ValueError, "the spec %R has no channel, or is larger than the address space", object);
    else
        return true;
    return false;
}

/* Takes over `answer`, which is NULL if asking failed. */
static bool read_answer(PyObject *answer, const char *name, size_t *size)
{
    bool valid = answer && read_size(answer, name, size);
    Py_XDECREF(answer);
    return valid;
}

static bool find_memory(PyObject *object, const char *name, size_t *start, size_t *bytes)
{
    TensorView view;
    if (view_tensor(object, &view)) {
        *start = view.device_type == ON_CPU ? (size_t)view.data + view.byte_offset : 0;
        *bytes = view.dtype_bits / 8;
        for (int32_t axis = 0; axis < view.dimensions; axis++)
            *bytes *= (size_t)view.shape[axis];
        return true;
    }
    if (PyByteArray_CheckExact(object)) {
        *start = (size_t)PyByteArray_AsString(object);
        *bytes = (size_t)PyByteArray_Size(object);
        return true;
    }
    return read_answer(PyObject_CallMethodObjArgs(object, data_ptr_name, NULL), name, start) &&
           read_answer(PyObject_GetAttr(object, nbytes_name), name, bytes);
}

bool read_tensor(PyObject *object, const char *name, Presence presence, size_t items, size_t item_bytes, void **address)
{
    *address = NULL;
    if (object == Py_None && presence == OPTIONAL)
        return true;
    size_t start, bytes;
    if (!find_memory(object, name, &start, &bytes))
        return false;
    *address = (void *)start;
    if (bytes != items * item_bytes)
        PyErr_Format(PyExc_ValueError, "%s has %zu bytes, but the spec describes %zu", name, bytes, items * item_bytes);
    else if (bytes && (!start || start % item_bytes || start > SIZE_MAX - bytes))
        PyErr_Format(PyExc_ValueError, "%s has the address %p, which is null, misaligned or too high", name, *address);
    else
        return true;
    return false;
}

bool read_output(PyObject *object, const char *name, Presence presence, const Dense *dense, void **address)
{
    size_t items = dense->outer * dense->channels * dense->inner;
    return read_tensor(object, name, presence, items, item_bytes(dense->dtype), address);
}

bool read_input(PyObject *object, const char *name, Presence presence, const Dense *dense, const void **address)
{
    void *writable;
    bool valid = read_output(object, name, presence, dense, &writable);
    *address = writable;
    return valid;
}

bool read_vector(PyObject *object, const char *name, const Dense *dense, Dtype dtype, Vector *vector)
{
    vector->dtype = dtype;
    return read_tensor(object, name, OPTIONAL, dense->channels, item_bytes(dtype), &vector->address);
}

/* Puts an axis around those of `frame`, which is being built from the inside out. */
static bool add_axis(PyObject *sides, Frame *frame, size_t *inner_bytes, size_t *whole_bytes)
{
    Py_ssize_t before, length, after;
    size_t whole, run = *inner_bytes;
    if (!PyArg_Parse(sides, "(nnn);an axis must be (before, length, after)", &before, &length, &after))
        return false;
    bool joins_the_run = *whole_bytes == run;
    if (before < 0 || length < 1 || after < 0 || frame->axes == MOST_AXES ||
        __builtin_add_overflow((size_t)before + (size_t)length, after, &whole) ||
        __builtin_mul_overflow(*whole_bytes, whole, whole_bytes)) {
        PyErr_Format(PyExc_ValueError, "the sides %R are negative, empty or larger than the address space", sides);
        return false;
    }
    *inner_bytes *= (size_t)length;
    if (joins_the_run)
        frame->along[0] = (Axis){(size_t)before * run, *inner_bytes, *whole_bytes};
    else
        frame->along[frame->axes++] = (Axis){(size_t)before, (size_t)length, whole};
    return true;
}

bool read_padded(PyObject *object, PyObject *sides, const Dense *dense, Frame *frame, void **address)
{
    size_t item = item_bytes(dense->dtype), inner = sides == Py_None ? activation_bytes(dense) : item, whole = inner;
    frame->axes = 1;
    frame->along[0] = (Axis){0, inner, whole};
    if (sides != Py_None && !PyTuple_Check(sides)) {
        PyErr_Format(PyExc_TypeError, "the sides must be a tuple, not %R", sides);
        return false;
    }
    for (Py_ssize_t axis = sides == Py_None ? 0 : PyTuple_Size(sides); axis-- > 0;)
        if (!add_axis(PyTuple_GetItem(sides, axis), frame, &inner, &whole))
            return false;
    if (inner != activation_bytes(dense)) {
        PyErr_Format(PyExc_ValueError, "the sides have %zu bytes, but the spec describes %zu", inner,
                     activation_bytes(dense));
        return false;
    }
    return read_tensor(object, "padded", REQUIRED, whole / item, item, address);
}

bool read_activation(PyObject *object, Activation *activation)
{
    static const char *const names[ACTIVATION_COUNT] = {
        [RELU] = "relu", [RELU6] = "relu6", [LEAKY_RELU] = "leaky_relu", [HARDSWISH] = "hardswish",
        [SILU] = "silu", [GELU] = "gelu",   [GELU_TANH] = "gelu_tanh",
    };
    const char *name;
    *activation = (Activation){NO_ACTIVATION, 0};
    if (object == Py_None)
        return true;
    if (!PyArg_Parse(object, "(sd);the activation must be (name, slope)", &name, &activation->slope))
        return false;
    while (++activation->kind < ACTIVATION_COUNT)
        if (strcmp(name, names[activation->kind]) == 0)
            return true;
    PyErr_Format(PyExc_ValueError, "there is no kernel for the activation %R", object);
    return false;
}

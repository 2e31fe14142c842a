/* Reading the arguments that several calls share. */
#include "calls.h"

#include <stdint.h>

static PyObject *dtype_name;

int prepare_arguments(void)
{
    dtype_name = PyUnicode_InternFromString("dtype");
    return dtype_name ? 0 : -1;
}

bool read_sizes(PyObject *tuple, const char *name, const char *form, size_t *sizes, Py_ssize_t count)
{
    if (!PyTuple_Check(tuple) || PyTuple_Size(tuple) != count) {
        PyErr_Format(PyExc_TypeError, "%s must be a tuple %s, not %R", name, form, tuple);
        return false;
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        sizes[i] = PyLong_AsSize_t(PyTuple_GetItem(tuple, i));
        if (sizes[i] == (size_t)-1 && PyErr_Occurred()) {
            PyObject *kind = PyErr_ExceptionMatches(PyExc_OverflowError) ? PyExc_ValueError : PyExc_TypeError;
            PyErr_Clear();
            PyErr_Format(kind, "%s must be %s as unsigned machine integers, not %R", name, form, tuple);
            return false;
        }
    }
    return true;
}

static bool has_double_format(PyObject *object)
{
    PyObject *view = PyMemoryView_FromObject(object);
    PyObject *format = view ? PyObject_GetAttrString(view, "format") : NULL;
    bool is_double = format && PyUnicode_CompareWithASCIIString(format, "d") == 0;
    Py_XDECREF(format);
    Py_XDECREF(view);
    return is_double;
}

/* Asking for the format is slow, so the dtype object of the last array that passed is remembered. */
static bool holds_doubles(PyObject *object)
{
    static PyObject *known_dtype;
    PyObject *dtype = PyObject_GetAttr(object, dtype_name);
    if (!dtype)
        PyErr_Clear();
    bool is_double = (dtype && dtype == known_dtype) || has_double_format(object);
    if (is_double && dtype) {
        PyObject *previous = known_dtype;
        known_dtype = dtype;
        dtype = previous;
    }
    Py_XDECREF(dtype);
    return is_double;
}

static bool check_vector(PyObject *object, const char *name, size_t items, const void *data, Py_ssize_t bytes)
{
    if (bytes && (uintptr_t)data % sizeof(double)) {
        PyErr_Format(PyExc_ValueError, "%s is misaligned", name);
        return false;
    }
    if (!holds_doubles(object)) {
        PyErr_Clear();
        PyErr_Format(PyExc_TypeError, "%s must hold float64", name);
        return false;
    }
    if ((size_t)bytes != items * sizeof(double)) {
        PyErr_Format(PyExc_ValueError, "%s has %zu items, not %zu", name,
                     (size_t)bytes / sizeof(double), items);
        return false;
    }
    return true;
}

static bool refuse_buffer(const char *name, const char *qualities)
{
    PyErr_Clear();
    PyErr_Format(PyExc_TypeError, "%s must be a %s float64 buffer", name, qualities);
    return false;
}

bool read_doubles(PyObject *object, const char *name, size_t items, const double **vector)
{
    const void *data;
    Py_ssize_t bytes;
    if (PyObject_AsReadBuffer(object, &data, &bytes) < 0)
        return refuse_buffer(name, "contiguous");
    *vector = data;
    return check_vector(object, name, items, data, bytes);
}

bool read_output_doubles(PyObject *object, const char *name, size_t items, double **vector)
{
    void *data;
    Py_ssize_t bytes;
    if (PyObject_AsWriteBuffer(object, &data, &bytes) < 0)
        return refuse_buffer(name, "contiguous, writable");
    *vector = data;
    return check_vector(object, name, items, data, bytes);
}

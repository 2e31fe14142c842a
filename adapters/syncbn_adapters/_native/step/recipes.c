/* What it takes to make a layer's output again: its bias as it was, a checksum of its values, and padding. */
#include "arguments.h"

#include <string.h>

#include "../kernels/checksum.h"

static PyObject *copy_bias(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *layout_object, *bias_object, *copy_object;
    Layout layout;
    void *bias, *copy;
    if (!PyArg_ParseTuple(args, "OOO:copy_bias", &layout_object, &bias_object, &copy_object) ||
        !read_layout(layout_object, 1, &layout) ||
        !read_tensor(bias_object, "bias", REQUIRED, layout.plan.channels, item_bytes(layout.bias), &bias) ||
        !read_tensor(copy_object, "copy", REQUIRED, layout.plan.channels, item_bytes(layout.bias), &copy))
        return NULL;
    memmove(copy, bias, layout.plan.channels * item_bytes(layout.bias));
    return new_none();
}

static PyObject *checksum(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *layout_object, *padded_object, *sides;
    Py_ssize_t threads;
    Layout layout;
    Frame frame;
    void *padded;
    if (!PyArg_ParseTuple(args, "OnOO:checksum", &layout_object, &threads, &padded_object, &sides) ||
        !read_layout(layout_object, threads, &layout) ||
        !read_padded(padded_object, sides, &layout.plan, &frame, &padded))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    uint64_t result = padded ? checksum_of(&frame, padded, activation_bytes(&layout.plan), layout.plan.threads) : 0;
    PyEval_RestoreThread(thread);
    return PyLong_FromUnsignedLongLong(result >> 1);
}

static PyObject *pad(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *layout_object, *y_object, *padded_object, *sides;
    Py_ssize_t threads;
    Layout layout;
    Frame frame;
    const void *y;
    void *padded;
    if (!PyArg_ParseTuple(args, "OnOOO!:pad", &layout_object, &threads, &y_object, &padded_object,
                          &PyTuple_Type, &sides) ||
        !read_layout(layout_object, threads, &layout) || !read_input(y_object, "y", REQUIRED, &layout.plan, &y) ||
        !read_padded(padded_object, sides, &layout.plan, &frame, &padded))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    write_framed(&frame, y, activation_bytes(&layout.plan), padded, layout.plan.threads);
    PyEval_RestoreThread(thread);
    return new_none();
}

PyMethodDef recipe_functions[] = {
    {"copy_bias", copy_bias, METH_VARARGS, NULL},
    {"checksum", checksum, METH_VARARGS, NULL},
    {"pad", pad, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

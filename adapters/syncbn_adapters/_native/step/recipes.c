/* What it takes to make a layer's output again: its bias as it was, a checksum of its values, and padding. */
#include "arguments.h"

#include "../kernels/checksum.h"

static PyObject *copy_bias(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *spec_object, *bias_object;
    Spec spec;
    void *bias;
    if (!PyArg_ParseTuple(args, "OO:copy_bias", &spec_object, &bias_object) || !read_spec(spec_object, 1, &spec) ||
        !read_tensor(bias_object, "bias", REQUIRED, spec.dense.channels, item_bytes(spec.bias), &bias))
        return NULL;
    return PyByteArray_FromStringAndSize(bias, (Py_ssize_t)(spec.dense.channels * item_bytes(spec.bias)));
}

static PyObject *checksum(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *spec_object, *padded_object, *sides;
    Py_ssize_t threads;
    Spec spec;
    Frame frame;
    void *padded;
    if (!PyArg_ParseTuple(args, "OnOO:checksum", &spec_object, &threads, &padded_object, &sides) ||
        !read_spec(spec_object, threads, &spec) ||
        !read_padded(padded_object, sides, &spec.dense, &frame, &padded))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    uint64_t result = padded ? checksum_of(&frame, padded, activation_bytes(&spec.dense), spec.dense.threads) : 0;
    PyEval_RestoreThread(thread);
    return PyLong_FromUnsignedLongLong(result >> 1);
}

static PyObject *pad(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *spec_object, *y_object, *padded_object, *sides;
    Py_ssize_t threads;
    Spec spec;
    Frame frame;
    const void *y;
    void *padded;
    if (!PyArg_ParseTuple(args, "OnOOO!:pad", &spec_object, &threads, &y_object, &padded_object,
                          &PyTuple_Type, &sides) ||
        !read_spec(spec_object, threads, &spec) || !read_input(y_object, "y", REQUIRED, &spec.dense, &y) ||
        !read_padded(padded_object, sides, &spec.dense, &frame, &padded))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    write_framed(&frame, y, activation_bytes(&spec.dense), padded, spec.dense.threads);
    PyEval_RestoreThread(thread);
    return new_none();
}

PyMethodDef recipe_functions[] = {
    {"copy_bias", copy_bias, METH_VARARGS, NULL},
    {"checksum", checksum, METH_VARARGS, NULL},
    {"pad", pad, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

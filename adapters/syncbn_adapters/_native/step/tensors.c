#include "tensors.h"

/* DLPack's DLPackExchangeAPI, as far as we need it. Its layout holds for one major version. */
typedef struct {
    uint32_t major, minor;
    void *older, *allocate, *to_managed, *from_managed;
    int (*view)(void *object, TensorView *view);
} ExchangeApi;

enum { KNOWN_MAJOR = 1, CLASSES = 2, MOST_WORDS = 160 };

static const ExchangeApi *api;
static PyObject *classes[CLASSES], *is_neg;

static PyObject *use_dlpack(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *capsule, *given[CLASSES], *function;
    if (!PyArg_ParseTuple(args, "O(OO)O:use_dlpack", &capsule, &given[0], &given[1], &function))
        return NULL;
    const ExchangeApi *table = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    if (!table)
        return NULL;
    if (!api && table->major == KNOWN_MAJOR && table->view) {
        api = table;
        Py_IncRef(capsule);
        Py_IncRef(is_neg = function);
        for (size_t i = 0; i < CLASSES; i++)
            Py_IncRef(classes[i] = given[i]);
    }
    return new_none();
}

bool view_tensor(PyObject *object, TensorView *view)
{
    PyObject *type = (PyObject *)Py_TYPE(object);
    if (type != classes[0] && type != classes[1])
        return false;
    if (api->view(object, view) == 0)
        return !view->dimensions || view->strides;
    PyErr_Clear();
    return false;
}

static PyObject *signature(PyObject *Py_UNUSED(module), PyObject *tensors)
{
    int64_t words[MOST_WORDS];
    size_t used = 0;
    for (Py_ssize_t i = 0, count = PyTuple_Size(tensors); i < count; i++) {
        PyObject *object = PyTuple_GetItem(tensors, i);
        TensorView view = {0};
        if ((object != Py_None && !view_tensor(object, &view)) || used + 2 + 2 * (size_t)view.dimensions > MOST_WORDS)
            return new_none();
        if (object == Py_None) {
            words[used++] = -1;
            continue;
        }
        /* DLPack does not show a negated view. A lazy zero shows by its lack of memory. */
        PyObject *negated = PyObject_CallFunctionObjArgs(is_neg, object, NULL);
        if (!negated)
            return NULL;
        words[used++] = (int64_t)view.dimensions << 32 | view.dtype_code << 16 | view.dtype_bits << 8 |
                        (negated == Py_True) << 1 | !view.data;
        words[used++] = (int64_t)view.device_type << 32 | (uint32_t)view.device_id;
        Py_DECREF(negated);
        for (int32_t axis = 0; axis < view.dimensions; axis++) {
            words[used++] = view.shape[axis];
            words[used++] = view.strides[axis];
        }
    }
    return PyBytes_FromStringAndSize((const char *)words, (Py_ssize_t)(used * sizeof(int64_t)));
}

PyMethodDef tensor_functions[] = {
    {"use_dlpack", use_dlpack, METH_VARARGS, NULL},
    {"signature", signature, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

#include "tensors.h"

#include "../kernels/kernels.h"

/* DLPack's DLPackExchangeAPI, as far as we need it. Its layout holds for one major version. */
typedef struct {
    uint32_t major, minor;
    void *older, *allocate, *to_managed, *from_managed;
    int (*view)(void *object, TensorView *view);
} ExchangeApi;

enum { KNOWN_MAJOR = 1, CLASSES = 2 };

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

/* DLPack shows neither a negated view nor a lazy zero, but the latter has no memory. Negative after an error. */
static int laziness(PyObject *object, const TensorView *view)
{
    PyObject *negated = PyObject_CallFunctionObjArgs(is_neg, object, NULL);
    Py_XDECREF(negated);
    return negated ? (negated == Py_True) << 1 | !view->data : -1;
}

static bool is_empty(const TensorView *view)
{
    for (int32_t axis = 0; axis < view->dimensions; axis++)
        if (!view->shape[axis])
            return true;
    return false;
}

/* The stride of an axis of size one means nothing. */
static bool is_dense(const TensorView *view, bool channels_last)
{
    int64_t step = channels_last ? view->shape[1] : 1;
    if (channels_last && step != 1 && view->strides[1] != 1)
        return false;
    for (int32_t axis = view->dimensions; axis-- > 0;) {
        if (channels_last && axis == 1)
            continue;
        if (view->shape[axis] != 1 && view->strides[axis] != step)
            return false;
        step *= view->shape[axis];
    }
    return true;
}

/* As in `_torch/common/layout.py`. */
static bool is_channels_last(const TensorView *view)
{
    if (view->dimensions < 3 || is_empty(view) || is_dense(view, false))
        return false;
    int64_t least = -1;
    for (int32_t axis = 2; axis < view->dimensions; axis++)
        if (view->shape[axis] > 1 && (least < 0 || view->strides[axis] < least))
            least = view->strides[axis];
    return view->strides[1] == 1 || (0 < view->strides[1] && view->strides[1] < least);
}

/* A mask has the shape of the input without its channels. */
static bool has_shape_of(const TensorView *view, const TensorView *x, bool is_mask)
{
    bool is_alike = view->dimensions + is_mask == x->dimensions;
    for (int32_t axis = 0; is_alike && axis < view->dimensions; axis++)
        is_alike = view->shape[axis] == x->shape[axis + (is_mask && axis)];
    return is_alike;
}

static PyObject *kind_of(PyObject *Py_UNUSED(module), PyObject *tensors)
{
    enum { INPUT, RESIDUAL, MASK, MOST_WORDS = 48, WORDS_EACH = 4 };
    int64_t words[MOST_WORDS];
    size_t used = 0;
    TensorView x, view;
    for (Py_ssize_t place = 0, count = PyTuple_Size(tensors); place < count; place++) {
        PyObject *object = PyTuple_GetItem(tensors, place);
        if (used + WORDS_EACH > MOST_WORDS)
            return new_none();
        if (object == Py_None && place != INPUT) {
            words[used++] = -1;
            continue;
        }
        if (!view_tensor(object, &view) || (place == INPUT && view.dimensions < 2))
            return new_none();
        int lazy = laziness(object, &view);
        if (lazy < 0)
            return NULL;
        words[used++] = (int64_t)view.dimensions << 32 | view.dtype_code << 16 | view.dtype_bits << 8 | lazy;
        words[used++] = (int64_t)view.device_type << 32 | (uint32_t)view.device_id;
        if (place == INPUT) {
            x = view;
            words[used++] = x.shape[1];
            words[used++] = is_empty(&x) << 1 | is_channels_last(&x);
        } else if (place <= MASK) {
            words[used++] = has_shape_of(&view, &x, place == MASK);
        } else if (view.dimensions) { /* One with more axes passes no check, or has one element. */
            words[used++] = view.shape[0];
            words[used++] = view.strides[0];
        }
    }
    return PyBytes_FromStringAndSize((const char *)words, (Py_ssize_t)(used * sizeof(int64_t)));
}

static bool has_dtype(const TensorView *view, long dtype)
{
    enum { DLPACK_FLOAT = 2, DLPACK_BFLOAT = 4 };
    return view->dtype_code == (dtype == BFLOAT16 ? DLPACK_BFLOAT : DLPACK_FLOAT) &&
           view->dtype_bits == (dtype == FLOAT64 ? 64 : dtype == FLOAT32 ? 32 : 16);
}

static PyObject *dense_sizes(PyObject *Py_UNUSED(module), PyObject *args)
{
    enum { CHANNELS_LAST, DTYPE, INPUT };
    Py_ssize_t count = PyTuple_Size(args);
    if (count <= INPUT)
        return PyErr_Format(PyExc_TypeError, "dense_sizes takes a layout, a dtype and at least one tensor");
    bool channels_last = PyTuple_GetItem(args, CHANNELS_LAST) == Py_True;
    long dtype = PyLong_AsLong(PyTuple_GetItem(args, DTYPE));
    if (dtype == -1 && PyErr_Occurred())
        return NULL;
    TensorView x = {0}, view;
    for (Py_ssize_t place = INPUT; place < count; place++) {
        PyObject *object = PyTuple_GetItem(args, place);
        if (object == Py_None && place != INPUT)
            continue;
        if (!view_tensor(object, &view) || view.dimensions < 2 || is_empty(&view))
            return new_none();
        x = place == INPUT ? view : x;
        int lazy = laziness(object, &view);
        if (lazy < 0)
            return NULL;
        if (lazy || !has_dtype(&view, dtype) || !has_shape_of(&view, &x, false) || !is_dense(&view, channels_last) ||
            view.device_type != x.device_type || view.device_id != x.device_id)
            return new_none();
    }
    long long rows = x.shape[0], channels = x.shape[1], positions = 1;
    for (int32_t axis = 2; axis < x.dimensions; axis++)
        positions *= x.shape[axis];
    return Py_BuildValue("LLL", channels_last ? rows * positions : rows, channels, channels_last ? 1 : positions);
}

PyMethodDef tensor_functions[] = {
    {"use_dlpack", use_dlpack, METH_VARARGS, NULL},
    {"kind_of", kind_of, METH_VARARGS, NULL},
    {"dense_sizes", dense_sizes, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

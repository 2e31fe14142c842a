/* The functions that Python calls. `_extension.pyi` documents them. */
#pragma once

#include <Python.h>
#include <stdbool.h>

/* Until 3.11 these are the stable ABI's only way to a buffer. They stay in it for good, but newer headers deprecate
 * or omit them. They do not pin the buffer: the caller's reference keeps it alive. */
PyAPI_FUNC(int) PyObject_AsReadBuffer(PyObject *object, const void **buffer, Py_ssize_t *length);
PyAPI_FUNC(int) PyObject_AsWriteBuffer(PyObject *object, void **buffer, Py_ssize_t *length);
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

extern PyMethodDef kernel_functions[], step_functions[], recipe_functions[], tensor_functions[], exchange_functions[];

void prepare_kernels(void);

/* These return -1 with an exception set on failure. */
int prepare_arguments(void);
int prepare_exchange(void);

/* Py_RETURN_NONE in newer headers omits the increment that versions before 3.12 need. */
static inline PyObject *new_none(void)
{
    Py_IncRef(Py_None);
    return Py_None;
}

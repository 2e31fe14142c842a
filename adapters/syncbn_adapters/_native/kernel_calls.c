/* The kernels as Python functions. Every size and address is checked here, before any memory is touched. */
#include "calls.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "passes.h"

enum { MOST_THREADS = 4096 };

static const InstructionSet *const instruction_sets[] = {
#ifdef __x86_64__
    &isa_avx512,
    &isa_avx2,
#endif
    &isa_baseline,
    NULL,
};
static const InstructionSet *active_set;

void prepare_kernels(void)
{
    const InstructionSet *const *set = instruction_sets;
    while (!(*set)->supported())
        set++;
    active_set = *set;
}

/* ---- Arguments. Each reader returns false with an exception set. ---- */

/* An empty axis counts as 1, so that no partial product overflows either. */
static bool fits_in_memory(const Plan *plan)
{
    Py_ssize_t bytes;
    return plan->channels <= PY_SSIZE_T_MAX / sizeof(double) &&
           !__builtin_mul_overflow(larger(plan->outer, 1), item_bytes(plan->dtype), &bytes) &&
           !__builtin_mul_overflow(bytes, larger(plan->channels, 1), &bytes) &&
           !__builtin_mul_overflow(bytes, larger(plan->inner, 1), &bytes);
}

static bool read_plan(PyObject *object, Plan *plan)
{
    size_t fields[5];
    if (!read_sizes(object, "plan", "(dtype, outer, channels, inner, threads)", fields, 5))
        return false;
    if (fields[0] >= DTYPE_COUNT) {
        PyErr_Format(PyExc_ValueError, "the plan's dtype must be 0 to %d, not %zu", DTYPE_COUNT - 1, fields[0]);
        return false;
    }
    *plan = (Plan){(Dtype)fields[0], fields[1], fields[2], fields[3], fields[4], active_set->loops[fields[0]]};
    if (plan->threads < 1 || plan->threads > MOST_THREADS) {
        PyErr_Format(PyExc_ValueError, "the plan's threads must be 1 to %d, not %zu", MOST_THREADS, plan->threads);
        return false;
    }
    if (!fits_in_memory(plan)) {
        PyErr_Format(PyExc_ValueError, "the plan %R is larger than the address space", object);
        return false;
    }
    return true;
}

static bool read_output(PyObject *object, const char *name, const Plan *plan, void **data)
{
    size_t fields[2];
    if (!read_sizes(object, name, "(address, nbytes)", fields, 2))
        return false;
    size_t address = fields[0], bytes = fields[1], needed = activation_bytes(plan);
    if (bytes != needed) {
        PyErr_Format(PyExc_ValueError, "%s has %zu bytes, but the plan describes %zu", name, bytes, needed);
        return false;
    }
    *data = (void *)address;
    if (bytes && (!address || address % item_bytes(plan->dtype) || address > SIZE_MAX - bytes)) {
        PyErr_Format(PyExc_ValueError, "%s has the address %p, which is null, misaligned or too high", name, *data);
        return false;
    }
    return true;
}

static bool read_input(PyObject *object, const char *name, const Plan *plan, const void **data)
{
    void *address = NULL;
    bool valid = read_output(object, name, plan, &address);
    *data = address;
    return valid;
}

/* ---- Kernels ---- */

static PyObject *moments(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *plan_object, *x_object, *mean_object, *m2_object;
    Plan plan;
    const void *x;
    double *mean, *m2;
    if (!PyArg_UnpackTuple(args, "moments", 4, 4, &plan_object, &x_object, &mean_object, &m2_object) ||
        !read_plan(plan_object, &plan) ||
        !read_input(x_object, "x", &plan, &x) ||
        !read_output_doubles(mean_object, "mean_out", plan.channels, &mean) ||
        !read_output_doubles(m2_object, "m2_out", plan.channels, &m2))
        return NULL;
    PyThreadState *state = PyEval_SaveThread();
    bool done = compute_moments(&plan, x, mean, m2);
    PyEval_RestoreThread(state);
    return done ? new_none() : PyErr_NoMemory();
}

static PyObject *run_affine(const Plan *plan, const Operands *operands, const Affine *affine)
{
    PyThreadState *state = PyEval_SaveThread();
    apply_affine(plan, operands, affine);
    PyEval_RestoreThread(state);
    return new_none();
}

static PyObject *normalize(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *plan_object, *x, *residual, *y, *mean, *scale, *shift;
    int relu;
    Plan plan;
    Operands operands = {0};
    Affine affine = {0};
    if (!PyArg_ParseTuple(args, "OOOOOOOp:normalize", &plan_object, &x, &residual, &y, &mean, &scale, &shift, &relu) ||
        !read_plan(plan_object, &plan) ||
        !read_input(x, "x", &plan, &operands.x) ||
        (residual != Py_None && !read_input(residual, "residual", &plan, &operands.other)) ||
        !read_output(y, "y_out", &plan, &operands.out) ||
        !read_doubles(mean, "mean", plan.channels, &affine.mean) ||
        !read_doubles(scale, "scale", plan.channels, &affine.scale) ||
        (shift != Py_None && !read_doubles(shift, "shift", plan.channels, &affine.shift)))
        return NULL;
    affine.relu = relu;
    return run_affine(&plan, &operands, &affine);
}

static PyObject *gradient_sums(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *plan_object, *dy, *x, *y, *gated, *mean_object, *plain_object, *centred_object;
    Plan plan;
    Operands operands = {0};
    const double *mean;
    double *sum_dy, *sum_dy_centred;
    if (!PyArg_UnpackTuple(args, "gradient_sums", 8, 8, &plan_object, &dy, &x, &y, &gated, &mean_object, &plain_object,
                           &centred_object) ||
        !read_plan(plan_object, &plan) ||
        !read_input(dy, "dy", &plan, &operands.other) ||
        !read_input(x, "x", &plan, &operands.x) ||
        (y != Py_None && !read_input(y, "y", &plan, &operands.gate)) ||
        (gated != Py_None && !read_output(gated, "gated_out", &plan, &operands.out)) ||
        !read_doubles(mean_object, "mean", plan.channels, &mean) ||
        !read_output_doubles(plain_object, "sum_dy_out", plan.channels, &sum_dy) ||
        !read_output_doubles(centred_object, "sum_dy_centred_out", plan.channels, &sum_dy_centred))
        return NULL;
    if (y == Py_None && gated != Py_None)
        return PyErr_Format(PyExc_ValueError, "gated_out needs y");
    PyThreadState *state = PyEval_SaveThread();
    bool done = compute_gradient_sums(&plan, &operands, mean, sum_dy, sum_dy_centred);
    PyEval_RestoreThread(state);
    return done ? new_none() : PyErr_NoMemory();
}

static PyObject *input_gradient(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *plan_object, *dy, *x, *dx, *mean, *scale, *mean_dy_object, *slope_object;
    const double *mean_dy, *slope;
    Plan plan;
    Operands operands = {0};
    Affine affine = {0};
    if (!PyArg_UnpackTuple(args, "input_gradient", 8, 8, &plan_object, &dy, &x, &dx, &mean, &scale, &mean_dy_object,
                           &slope_object) ||
        !read_plan(plan_object, &plan) ||
        !read_input(dy, "dy", &plan, &operands.other) ||
        !read_input(x, "x", &plan, &operands.x) ||
        !read_output(dx, "dx_out", &plan, &operands.out) ||
        !read_doubles(mean, "mean", plan.channels, &affine.mean) ||
        !read_doubles(scale, "scale", plan.channels, &affine.other_scale) ||
        !read_doubles(mean_dy_object, "mean_dy", plan.channels, &mean_dy) ||
        !read_doubles(slope_object, "slope", plan.channels, &slope))
        return NULL;
    /* Multiplied out, it is the same affine map that normalize applies, with dy in the place of the residual. */
    double *products = calloc(larger(plan.channels, 1), 2 * sizeof(double));
    if (!products)
        return PyErr_NoMemory();
    for (size_t channel = 0; channel < plan.channels; channel++) {
        products[channel] = -affine.other_scale[channel] * slope[channel];
        products[plan.channels + channel] = -affine.other_scale[channel] * mean_dy[channel];
    }
    affine.scale = products;
    affine.shift = products + plan.channels;
    PyObject *result = run_affine(&plan, &operands, &affine);
    free(products);
    return result;
}

/* ---- Instruction sets ---- */

static PyObject *instruction_set(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return PyUnicode_FromString(active_set->name);
}

static PyObject *list_instruction_sets(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    PyObject *names = PyList_New(0);
    for (const InstructionSet *const *set = instruction_sets; names && *set; set++) {
        if (!(*set)->supported())
            continue;
        PyObject *name = PyUnicode_FromString((*set)->name);
        if (!name || PyList_Append(names, name) < 0)
            Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static PyObject *use_instruction_set(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *name;
    if (!PyArg_ParseTuple(args, "s", &name))
        return NULL;
    for (const InstructionSet *const *set = instruction_sets; *set; set++)
        if (strcmp((*set)->name, name) == 0 && (*set)->supported()) {
            active_set = *set;
            return new_none();
        }
    return PyErr_Format(PyExc_ValueError, "this CPU has no instruction set '%s'", name);
}

PyMethodDef kernel_functions[] = {
    {"moments", moments, METH_VARARGS, NULL},
    {"normalize", normalize, METH_VARARGS, NULL},
    {"gradient_sums", gradient_sums, METH_VARARGS, NULL},
    {"input_gradient", input_gradient, METH_VARARGS, NULL},
    {"instruction_set", instruction_set, METH_NOARGS, NULL},
    {"_instruction_sets", list_instruction_sets, METH_NOARGS, NULL},
    {"_use_instruction_set", use_instruction_set, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

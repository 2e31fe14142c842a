/* A layer's step as one call each way: a pass, the exchange, the per-channel work, and another pass. */
#include "arguments.h"

#include <stdlib.h>

#include "peers.h"
#include "reducer.h"

typedef struct {
    Spec spec;
    const Dense *dense;
    size_t width;
    Peers peers;
    const void *x;
    double *statistics;
    void *mask;
    /* These are made by `begin`. */
    void *keep;
    size_t count;
    double *room, *message;
} Call;

/* The arguments that forward, normalize and backward begin with. */
#define SHARED_UNITS "OnOOO"
typedef struct {
    PyObject *spec;
    Py_ssize_t threads;
    PyObject *x, *mask, *statistics;
} Shared;
#define SHARED(shared) &shared.spec, &shared.threads, &shared.x, &shared.mask, &shared.statistics

static bool read_call(const Shared *shared, PyObject *peers, Call *call)
{
    *call = (Call){.dense = &call->spec.dense};
    if (!read_spec(shared->spec, shared->threads, &call->spec))
        return false;
    const Dense *dense = call->dense;
    void *statistics = NULL;
    call->width = dense->channels;
    bool valid = read_peers(peers, &call->peers) && read_input(shared->x, "x", REQUIRED, dense, &call->x) &&
                 read_tensor(shared->mask, "mask", OPTIONAL, dense->outer * dense->inner, 1, &call->mask) &&
                 read_tensor(shared->statistics, "statistics", REQUIRED, STATISTICS_ROWS * call->width, 8, &statistics);
    call->statistics = statistics;
    return valid;
}

/* Gives up the GIL. Whatever it returns, `end` must follow. */
static bool begin(Call *call)
{
    begin_step(&call->peers, call->width);
    call->count = call->dense->outer * call->dense->inner;
    call->room = malloc((ROOM_ROWS * call->width + gather_room(&call->peers, call->width)) * sizeof(double));
    if (!call->room)
        return false;
    call->message = call->room + ROOM_ROWS * call->width;
    return !call->mask || (call->keep = widen_mask(call->dense, call->mask, &call->count));
}

static PyObject *end(Call *call, bool done)
{
    free(call->room);
    free(call->keep);
    end_step(&call->peers);
    return done ? new_none() : PyErr_Occurred() ? NULL : PyErr_NoMemory();
}

/* What follows the statistics. Backward takes the same, to work the activation's input out again. */
typedef struct {
    Operands operands;
    Vector bias;
    Activation activation;
} Epilogue;

static bool read_epilogue(PyObject *object, Presence of_y, const Call *call, Epilogue *epilogue)
{
    PyObject *y, *bias, *residual, *activation;
    *epilogue = (Epilogue){.operands.x = call->x};
    return object == Py_None ||
           (PyArg_Parse(object, "(OOOO);the epilogue must be (y, bias, residual, activation)", &y, &bias, &residual,
                        &activation) &&
            read_output(y, "y", of_y, call->dense, &epilogue->operands.out) &&
            read_vector(bias, "bias", call->dense, call->spec.bias, &epilogue->bias) &&
            read_input(residual, "residual", OPTIONAL, call->dense, &epilogue->operands.residual) &&
            read_activation(activation, &epilogue->activation));
}

/* ---- Forward ---- */

static bool read_running(PyObject *object, const Call *call, Running *running)
{
    PyObject *mean, *var, *counter, *momentum;
    void *batches;
    *running = (Running){0};
    if (object == Py_None)
        return true;
    if (!PyArg_Parse(object, "(OOOO);running must be (mean, var, counter, momentum)", &mean, &var, &counter, &momentum) ||
        !read_vector(mean, "running_mean", call->dense, call->spec.running_mean, &running->mean) ||
        !read_vector(var, "running_var", call->dense, call->spec.running_var, &running->var) ||
        !read_tensor(counter, "counter", OPTIONAL, 1, sizeof(int64_t), &batches))
        return false;
    running->counter = batches;
    running->cumulative = momentum == Py_None;
    running->momentum = running->cumulative ? 0 : PyFloat_AsDouble(momentum);
    return !PyErr_Occurred();
}

static bool take_statistics(Call *call, Vector weight, const Running *running, double eps)
{
    Rows rows;
    Operands operands = {.x = call->x, .keep = call->keep};
    double *mean = call->message + VECTORS;
    call->message[COUNT] = (double)call->count;
    if (!compute_moments(call->dense, &operands, call->count, call->room, mean, mean + call->width) ||
        !gather(&call->peers, call->message, call->width, &rows))
        return false;
    reduce_moments(rows, weight, running, eps, call->room, call->statistics);
    return true;
}

static bool write_output(const Call *call, Epilogue *epilogue)
{
    if (epilogue->operands.out) {
        epilogue->operands.keep = call->keep;
        Affine map = output_map(call->statistics, call->width, epilogue->bias, epilogue->activation, call->room);
        apply_affine(call->dense, &epilogue->operands, &map);
    }
    return true;
}

static PyObject *forward(PyObject *Py_UNUSED(module), PyObject *args)
{
    Shared shared;
    PyObject *peers, *weight_object, *running_object, *epilogue_object;
    double eps;
    Call call;
    Vector weight;
    Running running;
    Epilogue epilogue;
    if (!PyArg_ParseTuple(args, SHARED_UNITS "OOOdO:forward", SHARED(shared), &peers, &weight_object, &running_object,
                          &eps, &epilogue_object) ||
        !read_call(&shared, peers, &call) ||
        !read_vector(weight_object, "weight", call.dense, call.spec.weight, &weight) ||
        !read_running(running_object, &call, &running) || !read_epilogue(epilogue_object, REQUIRED, &call, &epilogue))
        return NULL;
    return end(&call, begin(&call) && take_statistics(&call, weight, &running, eps) && write_output(&call, &epilogue));
}

static PyObject *normalize(PyObject *Py_UNUSED(module), PyObject *args)
{
    Shared shared;
    PyObject *epilogue_object;
    Call call;
    Epilogue epilogue;
    if (!PyArg_ParseTuple(args, SHARED_UNITS "O:normalize", SHARED(shared), &epilogue_object) ||
        !read_call(&shared, Py_None, &call) || !read_epilogue(epilogue_object, REQUIRED, &call, &epilogue))
        return NULL;
    return end(&call, begin(&call) && write_output(&call, &epilogue));
}

static PyObject *differs(PyObject *Py_UNUSED(module), PyObject *args)
{
    Shared shared;
    PyObject *epilogue_object;
    Call call;
    Epilogue epilogue;
    bool found = false;
    if (!PyArg_ParseTuple(args, SHARED_UNITS "O!:differs", SHARED(shared), &PyTuple_Type, &epilogue_object) ||
        !read_call(&shared, Py_None, &call) || !read_epilogue(epilogue_object, REQUIRED, &call, &epilogue))
        return NULL;
    if (epilogue.activation.kind != NO_ACTIVATION)
        return PyErr_Format(PyExc_ValueError, "only an output without an activation can be compared");
    bool began = begin(&call);
    if (began) {
        Affine map = output_map(call.statistics, call.width, epilogue.bias, epilogue.activation, call.room);
        Operands operands = {.x = call.x, .residual = epilogue.operands.residual, .keep = call.keep};
        operands.y = epilogue.operands.out;
        map.differs = &found;
        apply_affine(call.dense, &operands, &map);
    }
    PyObject *done = end(&call, began);
    Py_XDECREF(done);
    return done ? PyBool_FromLong(found) : NULL;
}

/* ---- Backward ---- */

typedef struct {
    const void *dy;
    void *dz, *dx;
    bool needs_dx; /* An empty dx has no address, but its rank still takes part. */
    Vector dweight, dbias;
} Gradients;

static bool take_gradients(Call *call, const Epilogue *epilogue, const Gradients *gradients)
{
    Rows rows, own = {call->message, 1, (long long)call->width};
    double *sums = call->message + VECTORS;
    const double *mean = call->statistics + MEANS * call->width;
    const Operands *forward = &epilogue->operands;
    Operands operands = {call->x, gradients->dy, forward->residual, forward->out, gradients->dz, call->keep};
    Affine forward_map = {0};
    if (epilogue->activation.kind)
        forward_map =
            output_map(call->statistics, call->width, epilogue->bias, epilogue->activation, call->room + call->width);
    call->message[COUNT] = 0;
    if (!compute_gradient_sums(call->dense, &operands, mean, epilogue->activation.kind ? &forward_map : NULL, call->room,
                               sums, sums + call->width))
        return false;
    write_parameter_gradients(own, call->statistics, gradients->dweight, gradients->dbias, call->room);
    if (!gradients->needs_dx)
        return true;
    if (!gather(&call->peers, call->message, call->width, &rows))
        return false;
    Affine map = gradient_map(rows, call->statistics, call->room);
    const void *dz = epilogue->activation.kind ? gradients->dz : gradients->dy;
    apply_affine(call->dense, &(Operands){.x = call->x, .dy = dz, .out = gradients->dx, .keep = call->keep}, &map);
    return true;
}

static PyObject *backward(PyObject *Py_UNUSED(module), PyObject *args)
{
    Shared shared;
    PyObject *peers, *epilogue_object, *dy, *dz, *dx, *dweight, *dbias;
    Call call;
    Epilogue epilogue;
    Gradients gradients;
    if (!PyArg_ParseTuple(args, SHARED_UNITS "OOOOOOO:backward", SHARED(shared), &peers, &epilogue_object, &dy, &dz, &dx,
                          &dweight, &dbias) ||
        !read_call(&shared, peers, &call) || !read_epilogue(epilogue_object, OPTIONAL, &call, &epilogue) ||
        !read_input(dy, "dy", REQUIRED, call.dense, &gradients.dy) ||
        !read_output(dz, "dz", OPTIONAL, call.dense, &gradients.dz) ||
        !read_output(dx, "dx", OPTIONAL, call.dense, &gradients.dx) ||
        !read_vector(dweight, "dweight", call.dense, call.spec.weight, &gradients.dweight) ||
        !read_vector(dbias, "dbias", call.dense, call.spec.bias, &gradients.dbias))
        return NULL;
    if ((epilogue.activation.kind == NO_ACTIVATION) != (dz == Py_None))
        return PyErr_Format(PyExc_ValueError, "an activation and dz come as a pair");
    gradients.needs_dx = dx != Py_None;
    return end(&call, begin(&call) && take_gradients(&call, &epilogue, &gradients));
}

PyMethodDef step_functions[] = {
    {"forward", forward, METH_VARARGS, NULL},
    {"normalize", normalize, METH_VARARGS, NULL},
    {"differs", differs, METH_VARARGS, NULL},
    {"backward", backward, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

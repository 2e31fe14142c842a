/* A layer's step as one call each way: a pass, the exchange, the per-channel work, and another pass. */
#include "arguments.h"

#include <stdlib.h>

#include "peers.h"
#include "reducer.h"

typedef struct {
    Layout layout;
    const Plan *plan;
    size_t width;
    Peers peers;
    const void *x;
    double *statistics;
    void *mask;
    /* These are made by `begin`. */
    void *keep;
    size_t count;
    double *room, *message;
} Step;

/* The arguments that forward, normalize and backward begin with. */
#define SHARED_FORMAT "OnOOO"
typedef struct {
    PyObject *layout;
    Py_ssize_t threads;
    PyObject *x, *mask, *statistics;
} Shared;
#define SHARED(shared) &shared.layout, &shared.threads, &shared.x, &shared.mask, &shared.statistics

static bool read_step(const Shared *shared, PyObject *peers, Step *step)
{
    *step = (Step){.plan = &step->layout.plan};
    if (!read_layout(shared->layout, shared->threads, &step->layout))
        return false;
    const Plan *plan = step->plan;
    void *statistics = NULL;
    step->width = plan->channels;
    bool valid = read_peers(peers, &step->peers) && read_input(shared->x, "x", REQUIRED, plan, &step->x) &&
                 read_tensor(shared->mask, "mask", OPTIONAL, plan->outer * plan->inner, 1, &step->mask) &&
                 read_tensor(shared->statistics, "statistics", REQUIRED, STATISTICS_ROWS * step->width, 8, &statistics);
    step->statistics = statistics;
    return valid;
}

/* Gives up the GIL. Whatever it returns, `end` must follow. */
static bool begin(Step *step)
{
    begin_step(&step->peers, step->width);
    step->count = step->plan->outer * step->plan->inner;
    step->room = malloc((ROOM_ROWS * step->width + gather_room(&step->peers, step->width)) * sizeof(double));
    if (!step->room)
        return false;
    step->message = step->room + ROOM_ROWS * step->width;
    return !step->mask || (step->keep = widen_mask(step->plan, step->mask, &step->count));
}

static PyObject *end(Step *step, bool done)
{
    free(step->room);
    free(step->keep);
    end_step(&step->peers);
    return done ? new_none() : PyErr_Occurred() ? NULL : PyErr_NoMemory();
}

/* What follows the statistics. Backward takes the same, to work the activation's input out again. */
typedef struct {
    Operands operands;
    Vector bias;
    Activation activation;
} Output;

static bool read_step_output(PyObject *object, Presence of_y, const Step *step, Output *output)
{
    PyObject *y, *bias, *residual, *activation;
    *output = (Output){.operands.x = step->x};
    return object == Py_None ||
           (PyArg_Parse(object, "(OOOO);the output must be (y, bias, residual, activation)", &y, &bias, &residual,
                        &activation) &&
            read_output(y, "y", of_y, step->plan, &output->operands.out) &&
            read_vector(bias, "bias", step->plan, step->layout.bias, &output->bias) &&
            read_input(residual, "residual", OPTIONAL, step->plan, &output->operands.residual) &&
            read_activation(activation, &output->activation));
}

/* ---- Forward ---- */

static bool read_running(PyObject *object, const Step *step, Running *running)
{
    PyObject *mean, *var, *counter, *momentum;
    void *batches;
    *running = (Running){0};
    if (object == Py_None)
        return true;
    if (!PyArg_Parse(object, "(OOOO);running must be (mean, var, counter, momentum)", &mean, &var, &counter, &momentum) ||
        !read_vector(mean, "running_mean", step->plan, step->layout.running_mean, &running->mean) ||
        !read_vector(var, "running_var", step->plan, step->layout.running_var, &running->var) ||
        !read_tensor(counter, "counter", OPTIONAL, 1, sizeof(int64_t), &batches))
        return false;
    running->counter = batches;
    running->cumulative = momentum == Py_None;
    running->momentum = running->cumulative ? 0 : PyFloat_AsDouble(momentum);
    return !PyErr_Occurred();
}

static bool take_statistics(Step *step, Vector weight, const Running *running, double eps)
{
    Rows rows;
    Operands operands = {.x = step->x, .keep = step->keep};
    double *mean = step->message + VECTORS;
    step->message[COUNT] = (double)step->count;
    if (!compute_moments(step->plan, &operands, step->count, step->room, mean, mean + step->width) ||
        !gather(&step->peers, step->message, step->width, &rows))
        return false;
    reduce_moments(rows, weight, running, eps, step->room, step->statistics);
    return true;
}

static bool write_output(const Step *step, Output *output)
{
    if (output->operands.out) {
        output->operands.keep = step->keep;
        Affine map = output_map(step->statistics, step->width, output->bias, output->activation, step->room);
        apply_affine(step->plan, &output->operands, &map);
    }
    return true;
}

static PyObject *forward(PyObject *Py_UNUSED(module), PyObject *args)
{
    Shared shared;
    PyObject *peers, *weight_object, *running_object, *output_object;
    double eps;
    Step step;
    Vector weight;
    Running running;
    Output output;
    if (!PyArg_ParseTuple(args, SHARED_FORMAT "OOOdO:forward", SHARED(shared), &peers, &weight_object, &running_object,
                          &eps, &output_object) ||
        !read_step(&shared, peers, &step) ||
        !read_vector(weight_object, "weight", step.plan, step.layout.weight, &weight) ||
        !read_running(running_object, &step, &running) || !read_step_output(output_object, REQUIRED, &step, &output))
        return NULL;
    return end(&step, begin(&step) && take_statistics(&step, weight, &running, eps) && write_output(&step, &output));
}

static PyObject *normalize(PyObject *Py_UNUSED(module), PyObject *args)
{
    Shared shared;
    PyObject *output_object;
    Step step;
    Output output;
    if (!PyArg_ParseTuple(args, SHARED_FORMAT "O:normalize", SHARED(shared), &output_object) ||
        !read_step(&shared, Py_None, &step) || !read_step_output(output_object, REQUIRED, &step, &output))
        return NULL;
    return end(&step, begin(&step) && write_output(&step, &output));
}

static PyObject *differs(PyObject *Py_UNUSED(module), PyObject *args)
{
    Shared shared;
    PyObject *output_object;
    Step step;
    Output output;
    bool found = false;
    if (!PyArg_ParseTuple(args, SHARED_FORMAT "O!:differs", SHARED(shared), &PyTuple_Type, &output_object) ||
        !read_step(&shared, Py_None, &step) || !read_step_output(output_object, REQUIRED, &step, &output))
        return NULL;
    if (output.activation.kind != NO_ACTIVATION)
        return PyErr_Format(PyExc_ValueError, "only an output without an activation can be compared");
    bool began = begin(&step);
    if (began) {
        Affine map = output_map(step.statistics, step.width, output.bias, output.activation, step.room);
        Operands operands = {.x = step.x, .residual = output.operands.residual, .y = output.operands.out, .keep = step.keep};
        map.differs = &found;
        apply_affine(step.plan, &operands, &map);
    }
    PyObject *done = end(&step, began);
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

static bool take_gradients(Step *step, const Output *output, const Gradients *gradients)
{
    Rows rows, own = {step->message, 1, (long long)step->width};
    double *sums = step->message + VECTORS;
    const double *mean = step->statistics + MEANS * step->width;
    Operands operands = {step->x, gradients->dy, output->operands.residual, output->operands.out, gradients->dz, step->keep};
    Affine forward_map = {0};
    if (output->activation.kind)
        forward_map = output_map(step->statistics, step->width, output->bias, output->activation, step->room + step->width);
    step->message[COUNT] = 0;
    if (!compute_gradient_sums(step->plan, &operands, mean, output->activation.kind ? &forward_map : NULL, step->room,
                               sums, sums + step->width))
        return false;
    write_parameter_gradients(own, step->statistics, gradients->dweight, gradients->dbias, step->room);
    if (!gradients->needs_dx)
        return true;
    if (!gather(&step->peers, step->message, step->width, &rows))
        return false;
    Affine map = gradient_map(rows, step->statistics, step->room);
    const void *dz = output->activation.kind ? gradients->dz : gradients->dy;
    apply_affine(step->plan, &(Operands){.x = step->x, .dy = dz, .out = gradients->dx, .keep = step->keep}, &map);
    return true;
}

static PyObject *backward(PyObject *Py_UNUSED(module), PyObject *args)
{
    Shared shared;
    PyObject *peers, *output_object, *dy, *dz, *dx, *dweight, *dbias;
    Step step;
    Output output;
    Gradients gradients;
    if (!PyArg_ParseTuple(args, SHARED_FORMAT "OOOOOOO:backward", SHARED(shared), &peers, &output_object, &dy, &dz, &dx,
                          &dweight, &dbias) ||
        !read_step(&shared, peers, &step) || !read_step_output(output_object, OPTIONAL, &step, &output) ||
        !read_input(dy, "dy", REQUIRED, step.plan, &gradients.dy) ||
        !read_output(dz, "dz", OPTIONAL, step.plan, &gradients.dz) ||
        !read_output(dx, "dx", OPTIONAL, step.plan, &gradients.dx) ||
        !read_vector(dweight, "dweight", step.plan, step.layout.weight, &gradients.dweight) ||
        !read_vector(dbias, "dbias", step.plan, step.layout.bias, &gradients.dbias))
        return NULL;
    if ((output.activation.kind == NO_ACTIVATION) != (dz == Py_None))
        return PyErr_Format(PyExc_ValueError, "an activation and dz come as a pair");
    gradients.needs_dx = dx != Py_None;
    return end(&step, begin(&step) && take_gradients(&step, &output, &gradients));
}

PyMethodDef step_functions[] = {
    {"forward", forward, METH_VARARGS, NULL},
    {"normalize", normalize, METH_VARARGS, NULL},
    {"differs", differs, METH_VARARGS, NULL},
    {"backward", backward, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

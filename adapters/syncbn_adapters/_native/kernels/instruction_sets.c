/* Which instruction set runs the loops. Tests may choose a lesser one. */
#include "../calls.h"

#include <string.h>

#include "kernels.h"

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

const Loops *loops_for(Dtype dtype) { return active_set->loops[dtype]; }

void add_blocks(const char *bytes, size_t blocks, HashLanes *lanes) { active_set->add_blocks(bytes, blocks, lanes); }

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
    {"instruction_set", instruction_set, METH_NOARGS, NULL},
    {"_instruction_sets", list_instruction_sets, METH_NOARGS, NULL},
    {"_use_instruction_set", use_instruction_set, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

/* The allgather as Python functions: chunks, the checks during a wait, and the life of a member. */
#include "member.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "exchange.h"

/* How much of each payload is reported when their sizes differ. */
enum { HEAD_BYTES = 512 };

static const char MEMBER_CAPSULE[] = "syncbn member";

/* The flags are guarded by the GIL, and `round_is_open` also by `busy`. */
struct Member {
    Exchange exchange;
    unsigned forks;
    bool busy;          /* An allgather is using the mapping, so it must not be unmapped. */
    bool round_is_open; /* `member_try_gather` has posted, and has not seen the round to its end. */
    const char *closed; /* Why, or NULL while open. */
};

/* How many forks lie between the import and this process. Asking for its id would cost each step two system calls. */
static unsigned forks;

static void count_fork(void) { forks++; }

int prepare_exchange(void)
{
    if (pthread_atfork(NULL, NULL, count_fork) == 0)
        return 0;
    PyErr_NoMemory();
    return -1;
}

static void raise_sync_error(const char *message)
{
    PyObject *core = PyImport_ImportModule("syncbn_core");
    PyObject *type = core ? PyObject_GetAttrString(core, "SyncError") : NULL;
    if (type)
        PyErr_SetString(type, message);
    Py_XDECREF(type);
    Py_XDECREF(core);
}

/* ---- Attaching and detaching ---- */

Member *member_of(PyObject *capsule) { return PyCapsule_GetPointer(capsule, MEMBER_CAPSULE); }

size_t member_count(const Member *member) { return member->exchange.size; }

static bool check_size(Py_ssize_t size)
{
    if (size >= 1 && size <= MOST_MEMBERS)
        return true;
    PyErr_Format(PyExc_ValueError, "a segment has 1 to %d members, not %zd", MOST_MEMBERS, size);
    return false;
}

static PyObject *segment_bytes(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "n", &size) || !check_size(size))
        return NULL;
    return PyLong_FromSize_t(exchange_segment_bytes((size_t)size));
}

static void destroy_member(PyObject *capsule)
{
    Member *member = member_of(capsule);
    exchange_detach(&member->exchange);
    free(member);
}

static PyObject *attach(PyObject *Py_UNUSED(module), PyObject *args)
{
    int descriptor;
    Py_ssize_t index, size;
    unsigned int last_round;
    if (!PyArg_ParseTuple(args, "innI", &descriptor, &index, &size, &last_round) || !check_size(size))
        return NULL;
    if (index < 0 || index >= size)
        return PyErr_Format(PyExc_ValueError, "the index must be 0 to %zd, not %zd", size - 1, index);
    Member *member = calloc(1, sizeof(Member));
    if (!member)
        return PyErr_NoMemory();
    PyObject *capsule = PyCapsule_New(member, MEMBER_CAPSULE, destroy_member);
    if (!capsule) {
        free(member);
        return NULL;
    }
    member->forks = forks;
    int error = exchange_attach(&member->exchange, descriptor, (size_t)index, (size_t)size, last_round);
    if (error) {
        Py_DECREF(capsule);
        errno = error;
        return PyErr_SetFromErrno(PyExc_OSError);
    }
    return capsule;
}

static PyObject *detach(PyObject *Py_UNUSED(module), PyObject *capsule)
{
    Member *member = member_of(capsule);
    if (!member)
        return NULL;
    if (!member->closed)
        member->closed = "this rank's shared-memory allgather has been closed.";
    if (!member->busy)
        exchange_detach(&member->exchange);
    return new_none();
}

static PyObject *has_left(PyObject *Py_UNUSED(module), PyObject *capsule)
{
    Member *member = member_of(capsule);
    return member ? PyBool_FromLong(member->closed != NULL) : NULL;
}

static PyObject *last_post(PyObject *Py_UNUSED(module), PyObject *capsule)
{
    Member *member = member_of(capsule);
    if (!member)
        return NULL;
    const Exchange *exchange = &member->exchange;
    unsigned long long bytes = exchange->seats ? exchange_total_bytes(exchange, exchange->index) : 0;
    return Py_BuildValue("IK", (unsigned int)exchange->round, bytes);
}

void member_release(Member *member)
{
    member->busy = false;
    if (member->closed)
        exchange_detach(&member->exchange);
}

/* A member that abandons a round is out of step for good. Leaving tells its peers. */
static void abandon(Member *member)
{
    if (!member->closed)
        member->closed = "this rank left its shared-memory group when an earlier wait ended in an error or an "
                         "interrupt. The ranks are out of step: restart the job.";
    member_release(member);
}

/* ---- Waiting ---- */

static bool is_missing(const Exchange *exchange, size_t member) { return !exchange_has_posted(exchange, member); }

static PyObject *members_where(const Exchange *exchange, bool (*condition)(const Exchange *, size_t))
{
    PyObject *members = PyList_New(0);
    for (size_t member = 0; members && member < exchange->size; member++) {
        if (member == exchange->index || !condition(exchange, member))
            continue;
        PyObject *index = PyLong_FromSize_t(member);
        if (!index || PyList_Append(members, index) < 0)
            Py_CLEAR(members);
        Py_XDECREF(index);
    }
    return members;
}

/* Calls wait.method(members) if any member meets the condition. Otherwise returns None. */
static PyObject *report(const Exchange *exchange, bool (*condition)(const Exchange *, size_t), PyObject *wait,
                        const char *method)
{
    PyObject *members = members_where(exchange, condition);
    /* Interned, or Python's method cache would keep a new copy of the name from each call. */
    PyObject *name = members ? PyUnicode_InternFromString(method) : NULL, *result = NULL;
    if (name)
        result = PyList_Size(members) ? PyObject_CallMethodObjArgs(wait, name, members, NULL) : new_none();
    Py_XDECREF(name);
    Py_XDECREF(members);
    return result;
}

/* Returns false, with an exception set, if the wait must end. */
static bool may_keep_waiting(const Member *member, PyObject *wait)
{
    if (PyErr_CheckSignals() < 0)
        return false;
    if (member->closed) {
        raise_sync_error(member->closed);
        return false;
    }
    PyObject *error = report(&member->exchange, exchange_is_lost, wait, "lost");
    if (error && error != Py_None)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    if (!PyErr_Occurred())
        Py_DecRef(report(&member->exchange, is_missing, wait, "check"));
    return !PyErr_Occurred();
}

/* ---- Gathering ---- */

typedef enum { GATHERED, UNEQUAL, FAILED } Outcome;

static bool sizes_agree(const Exchange *exchange, size_t bytes)
{
    for (size_t member = 0; member < exchange->size; member++)
        if (exchange_total_bytes(exchange, member) != bytes)
            return false;
    return true;
}

/* Unequal sizes show in the first round to every member alike, so all stop there and stay in step. */
static Outcome gather(Member *member, const char *payload, size_t bytes, char *out, PyObject *wait)
{
    Exchange *exchange = &member->exchange;
    bool has_posted = member->round_is_open;
    member->round_is_open = false;
    PyThreadState *state = PyEval_SaveThread();
    Outcome outcome = GATHERED;
    size_t done = 0;
    do {
        size_t chunk = bytes - done < SLOT_BYTES ? bytes - done : SLOT_BYTES;
        if (!has_posted)
            exchange_post(exchange, payload + done, chunk, bytes);
        if (chunk)
            memcpy(out + exchange->index * bytes + done, payload + done, chunk);
        for (bool first_try = !has_posted; !exchange_await(exchange, first_try); first_try = false) {
            PyEval_RestoreThread(state);
            if (!may_keep_waiting(member, wait))
                return FAILED;
            state = PyEval_SaveThread();
        }
        if (!sizes_agree(exchange, bytes)) {
            outcome = UNEQUAL;
            break;
        }
        for (size_t peer = 0; chunk && peer < exchange->size; peer++)
            if (peer != exchange->index)
                memcpy(out + peer * bytes + done, exchange_chunk(exchange, peer), chunk);
        done += chunk;
    } while (done < bytes);
    PyEval_RestoreThread(state);
    return outcome;
}

static PyObject *sizes_and_heads(const Exchange *exchange)
{
    PyObject *sizes = PyList_New(0), *heads = PyList_New(0);
    bool valid = sizes && heads;
    for (size_t member = 0; valid && member < exchange->size; member++) {
        uint64_t bytes = exchange_total_bytes(exchange, member);
        Py_ssize_t head_bytes = bytes < HEAD_BYTES ? (Py_ssize_t)bytes : HEAD_BYTES;
        PyObject *size = PyLong_FromUnsignedLongLong(bytes);
        PyObject *head = size ? PyBytes_FromStringAndSize(exchange_chunk(exchange, member), head_bytes) : NULL;
        valid = head && PyList_Append(sizes, size) == 0 && PyList_Append(heads, head) == 0;
        Py_XDECREF(size);
        Py_XDECREF(head);
    }
    PyObject *result = valid ? PyTuple_Pack(2, sizes, heads) : NULL;
    Py_XDECREF(sizes);
    Py_XDECREF(heads);
    return result;
}

static bool is_own_post(const Exchange *exchange, const void *payload, size_t bytes)
{
    return payload && exchange_total_bytes(exchange, exchange->index) == bytes && bytes <= SLOT_BYTES &&
           memcmp(exchange_chunk(exchange, exchange->index), payload, bytes) == 0;
}

static const char *reason_to_refuse(const Member *member, const void *payload, size_t bytes)
{
    if (member->forks != forks)
        return "a forked process, such as a DataLoader worker, cannot use its parent's shared-memory allgather. "
               "Put the model in eval mode there, or wrap the call in unsynced().";
    if (member->closed)
        return member->closed;
    if (member->busy || (member->round_is_open && !is_own_post(&member->exchange, payload, bytes)))
        return "two threads entered one group's shared-memory allgather at once, so the ranks cannot agree on an "
               "order. Call synchronised layers from one thread at a time.";
    return NULL;
}

static PyObject *allgather(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *capsule, *payload_object, *out_object, *wait;
    Member *member;
    const void *payload;
    void *out;
    Py_ssize_t bytes, out_bytes, needed;
    if (!PyArg_UnpackTuple(args, "allgather", 4, 4, &capsule, &payload_object, &out_object, &wait) ||
        !(member = member_of(capsule)) ||
        PyObject_AsReadBuffer(payload_object, &payload, &bytes) < 0 ||
        PyObject_AsWriteBuffer(out_object, &out, &out_bytes) < 0)
        return NULL;
    if (__builtin_mul_overflow(bytes, member->exchange.size, &needed) || out_bytes != needed)
        return PyErr_Format(PyExc_ValueError, "out has %zd bytes, not %zu times the payload's %zd", out_bytes,
                            member->exchange.size, bytes);
    const char *refusal = reason_to_refuse(member, payload, (size_t)bytes);
    if (refusal) {
        raise_sync_error(refusal);
        return NULL;
    }

    member->busy = true;
    Outcome outcome = gather(member, payload, (size_t)bytes, out, wait);
    if (outcome == FAILED) {
        abandon(member);
        return NULL;
    }
    PyObject *result = outcome == GATHERED ? new_none() : sizes_and_heads(&member->exchange);
    member_release(member);
    return result;
}

/* ---- The shortcut ---- */

bool member_claim(Member *member, size_t bytes)
{
    if (bytes > SLOT_BYTES || reason_to_refuse(member, NULL, 0))
        return false;
    return member->busy = true;
}

bool member_try_gather(Member *member, const void *message, size_t bytes, size_t header_bytes, void *rows)
{
    Exchange *exchange = &member->exchange;
    exchange_post(exchange, message, bytes, bytes);
    bool agreed = exchange_await(exchange, true) && sizes_agree(exchange, bytes);
    for (size_t peer = 0; agreed && peer < exchange->size; peer++) {
        const void *row = peer == exchange->index ? message : exchange_chunk(exchange, peer);
        if (rows)
            row = memcpy((char *)rows + peer * bytes, row, bytes);
        agreed = memcmp(row, message, header_bytes) == 0;
    }
    member->round_is_open = !agreed;
    return agreed;
}

static PyObject *agree(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *capsule, *header_object;
    Member *member;
    const void *header;
    Py_ssize_t bytes;
    if (!PyArg_UnpackTuple(args, "agree", 2, 2, &capsule, &header_object) || !(member = member_of(capsule)) ||
        PyObject_AsReadBuffer(header_object, &header, &bytes) < 0)
        return NULL;
    if (!member_claim(member, (size_t)bytes))
        return PyBool_FromLong(false);
    PyThreadState *state = PyEval_SaveThread();
    bool agreed = member_try_gather(member, header, (size_t)bytes, (size_t)bytes, NULL);
    PyEval_RestoreThread(state);
    member_release(member);
    return PyBool_FromLong(agreed);
}

void member_abandon_open_round(Member *member)
{
    if (!member->busy && member->round_is_open)
        abandon(member);
}

PyMethodDef exchange_functions[] = {
    {"segment_bytes", segment_bytes, METH_VARARGS, NULL},
    {"attach", attach, METH_VARARGS, NULL},
    {"allgather", allgather, METH_VARARGS, NULL},
    {"agree", agree, METH_VARARGS, NULL},
    {"has_left", has_left, METH_O, NULL},
    {"last_post", last_post, METH_O, NULL},
    {"detach", detach, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

// token_chunks.py, compiled: Python's own work on a token costs as much as the kernel's. See there for what each does.
#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <time.h>

enum { READ_BYTES = 32 << 10, MOST_SIZE_DIGITS = 4, SOCKETS_A_TURN = 16, CACHE_LINE_BYTES = 64 };

typedef struct {
    char *data;
    size_t used, size;
} Buffer;

typedef struct {
    PyObject_HEAD
    Py_ssize_t room, text_bytes;
    double at;
    size_t before_bytes;  // `around` has what stands before the text, and then what stands after it
    Buffer around, stamps;
    PyObject *texts;  // NULL unless they are kept
} TokenChunks;

static PyObject *token_chunks_type;

static int append(Buffer *buffer, const void *data, size_t size) {
    if (buffer->used + size > buffer->size) {
        size_t larger = 2 * buffer->size + size + 256;
        char *moved = realloc(buffer->data, larger);
        if (!moved) return PyErr_NoMemory(), -1;
        buffer->data = moved, buffer->size = larger;
    }
    if (size) memcpy(buffer->data + buffer->used, data, size);
    buffer->used += size;
    return 0;
}

static const char *past_digits(const char *at, const char *end) {
    const char *first = at;
    while (at < end && at - first < 10 && *at >= '0' && *at <= '9') at++;
    return at == first || (*first == '0' && at - first > 1) ? NULL : at;
}

// Where `at` is once it has passed what the pattern says, or NULL. A zero byte stands for a whole number.
static const char *past_pattern(const char *at, const char *end, const char *pattern, size_t size) {
    for (;;) {
        const char *number = memchr(pattern, 0, size);
        size_t literal = number ? (size_t)(number - pattern) : size;
        if ((size_t)(end - at) < literal || memcmp(at, pattern, literal)) return NULL;
        if (!number) return at + literal;
        if (!(at = past_digits(at + literal, end))) return NULL;
        pattern = number + 1, size -= literal + 1;
    }
}

// The closing quote of a JSON string that has only two-byte escapes, or NULL.
static const char *closing_quote(const char *at, const char *end, Py_ssize_t *escapes) {
    for (; at < end && (unsigned char)*at >= 0x20; at++) {
        if (*at == '"') return at;
        if (*at != '\\') continue;
        if (++at == end || !memchr("\"\\/bfnrt", *at, 8)) return NULL;
        ++*escapes;
    }
    return NULL;
}

// The end of the HTTP chunk whose size line is at `*at`, which then moves past that line. NULL unless it is whole.
static const char *chunk_end(const char **at, const char *end) {
    static const char digits[] = "0123456789abcdef";
    const char *next = *at, *digit;
    size_t size = 0;
    while (next < end && next - *at < MOST_SIZE_DIGITS && (digit = memchr(digits, *next, 16)))
        size = 16 * size + (size_t)(digit - digits), next++;
    if (!size || (size_t)(end - next) < size + 4 || memcmp(next, "\r\n", 2)) return NULL;
    *at = next + 2;
    return next + size + 4;
}

static Py_ssize_t take(TokenChunks *self, const char *data, Py_ssize_t size, double arrived) {
    const char *rest = data, *end = data + size;
    while (self->room > 0 && rest < end) {
        const char *at = rest, *last = chunk_end(&at, end), *text, *quote;
        const char *after = self->around.data + self->before_bytes;
        Py_ssize_t escapes = 0;
        if (!last || !(text = past_pattern(at, last, self->around.data, self->before_bytes))) break;
        if (!(quote = closing_quote(text, last, &escapes)) || quote == text) break;
        if (past_pattern(quote, last, after, self->around.used - self->before_bytes) != last) break;
        if (arrived > self->at) self->at = arrived;
        if (append(&self->stamps, &self->at, sizeof self->at)) return -1;
        if (self->texts) {
            PyObject *kept = PyBytes_FromStringAndSize(text, quote - text);
            int failed = !kept || PyList_Append(self->texts, kept);
            Py_XDECREF(kept);
            if (failed) return -1;
        }
        self->room--, self->text_bytes += quote - text - escapes;
        rest = last;
    }
    return rest - data;
}

static PyObject *take_method(PyObject *self, PyObject *arguments) {
    const char *data;
    Py_ssize_t size, taken;
    double at;
    if (!PyArg_ParseTuple(arguments, "y#d", &data, &size, &at)) return NULL;
    return (taken = take((TokenChunks *)self, data, size, at)) < 0 ? NULL : PyLong_FromSsize_t(taken);
}

static PyObject *expect(PyObject *object, PyObject *arguments) {
    TokenChunks *self = (TokenChunks *)object;
    const char *before, *after;
    Py_ssize_t before_bytes, after_bytes, room;
    int keep_text;
    self->room = self->around.used = 0;
    Py_CLEAR(self->texts);
    if (!PyArg_ParseTuple(arguments, "y#y#ndp", &before, &before_bytes, &after, &after_bytes, &room, &self->at, &keep_text))
        return NULL;
    if (append(&self->around, before, before_bytes) || append(&self->around, after, after_bytes)) return NULL;
    if (keep_text && !(self->texts = PyList_New(0))) return NULL;
    self->before_bytes = before_bytes, self->room = self->around.used ? room : 0;
    Py_RETURN_NONE;
}

static PyObject *collect(PyObject *object, PyObject *unused) {
    TokenChunks *self = (TokenChunks *)object;
    PyObject *texts = self->texts ? self->texts : PyList_New(0);
    PyObject *stamps = PyBytes_FromStringAndSize(self->stamps.data, self->stamps.used);
    PyObject *collected = Py_BuildValue("NnN", stamps, self->text_bytes, texts);
    self->texts = NULL;
    self->room = self->text_bytes = self->stamps.used = 0;
    return collected;
}

static void deallocate(PyObject *object) {
    TokenChunks *self = (TokenChunks *)object;
    PyTypeObject *type = Py_TYPE(object);
    free(self->around.data);
    free(self->stamps.data);
    Py_XDECREF(self->texts);
    PyObject_Free(object);
    Py_DECREF(type);
}

static double arrival(struct msghdr *message, double wall_offset_s) {
    struct cmsghdr *note = CMSG_FIRSTHDR(message);
    struct timespec stamp;
    if (note && note->cmsg_level == SOL_SOCKET && note->cmsg_type == SCM_TIMESTAMPNS)
        memcpy(&stamp, CMSG_DATA(note), sizeof stamp);
    else
        clock_gettime(CLOCK_REALTIME, &stamp);
    return stamp.tv_sec - wall_offset_s + stamp.tv_nsec * 1e-9;
}

// With hundreds of streams these have left the cache, and can come back while the kernel works.
static void prefetch(const TokenChunks *chunks) {
    for (size_t i = 0; i < chunks->around.used; i += CACHE_LINE_BYTES) __builtin_prefetch(chunks->around.data + i);
    if (chunks->stamps.data) __builtin_prefetch(chunks->stamps.data + chunks->stamps.used, 1);
}

// What is left for the receiver, None if that is nothing, or NULL with an exception.
static PyObject *read_socket(int poller, struct epoll_event event, TokenChunks *chunks, double wall_offset_s) {
    char data[READ_BYTES];
    union {
        struct cmsghdr aligned;
        char bytes[CMSG_SPACE(sizeof(struct timespec))];
    } notes;
    struct iovec place = {data, sizeof data};
    struct msghdr message = {.msg_iov = &place, .msg_iovlen = 1, .msg_control = &notes, .msg_controllen = sizeof notes};
    int fd = event.data.fd;
    if (chunks) prefetch(chunks);
    Py_ssize_t size = recvmsg(fd, &message, MSG_DONTWAIT), taken = 0;
    if (size < 0 && errno == EAGAIN) Py_RETURN_NONE;
    if (size < 0) return Py_BuildValue("iydi", fd, "", 0.0, errno);
    if (size == READ_BYTES || (size && event.events != EPOLLIN)) {
        event.events = EPOLLIN | EPOLLRDHUP | EPOLLET;
        if (epoll_ctl(poller, EPOLL_CTL_MOD, fd, &event)) return PyErr_SetFromErrno(PyExc_OSError);
    }
    double at = arrival(&message, wall_offset_s);
    if (chunks && (taken = take(chunks, data, size, at)) < 0) return NULL;
    if (size && taken == size) Py_RETURN_NONE;
    return Py_BuildValue("iy#di", fd, data + taken, size - taken, at, 0);
}

static PyObject *read_ready(PyObject *module, PyObject *arguments) {
    PyObject *epoll, *sockets, *left;
    double wall_offset_s;
    struct epoll_event events[SOCKETS_A_TURN];
    TokenChunks *chunks[SOCKETS_A_TURN];
    if (!PyArg_ParseTuple(arguments, "OO!d", &epoll, &PyList_Type, &sockets, &wall_offset_s)) return NULL;
    int poller = PyObject_AsFileDescriptor(epoll);
    if (poller < 0) return NULL;
    int ready = epoll_wait(poller, events, SOCKETS_A_TURN, 0);
    if (ready < 0) return PyErr_SetFromErrno(PyExc_OSError);
    for (int i = 0; i < ready; i++) {
        PyObject *entry = PyList_GetItem(sockets, events[i].data.fd), *own = entry ? PyTuple_GetItem(entry, 1) : NULL;
        if (!own) return NULL;
        chunks[i] = (PyObject *)Py_TYPE(own) == token_chunks_type ? (TokenChunks *)own : NULL;
    }
    if (!(left = PyList_New(0))) return NULL;
    for (int i = 0; i < ready && left; i++) {
        PyObject *rest = read_socket(poller, events[i], chunks[i], wall_offset_s);
        if (!rest || (rest != Py_None && PyList_Append(left, rest))) Py_CLEAR(left);
        Py_XDECREF(rest);
    }
    return left ? Py_BuildValue("NO", left, ready == SOCKETS_A_TURN ? Py_True : Py_False) : NULL;
}

static PyMethodDef methods[] = {
    {"expect", expect, METH_VARARGS, NULL},
    {"take", take_method, METH_VARARGS, NULL},
    {"collect", collect, METH_NOARGS, NULL},
    {NULL},
};
static PyType_Slot slots[] = {{Py_tp_methods, methods}, {Py_tp_dealloc, deallocate}, {0}};
static PyType_Spec spec = {"replayer.client._token_chunks.TokenChunks", sizeof(TokenChunks), 0, Py_TPFLAGS_DEFAULT, slots};
static PyMethodDef functions[] = {{"read_ready", read_ready, METH_VARARGS, NULL}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_token_chunks", NULL, -1, functions};

PyMODINIT_FUNC PyInit__token_chunks(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (!(token_chunks_type = PyType_FromSpec(&spec)) || PyModule_AddObjectRef(module, "TokenChunks", token_chunks_type)))
        Py_CLEAR(module);
    return module;
}

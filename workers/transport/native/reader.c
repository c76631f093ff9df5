/* A thread that reads all of a client's sockets and sends on time, and never needs the interpreter.
 *
 * It appends each read to its connection's buffer, with the kernel's time of arrival, and looks at
 * the bytes only to guess whether the response may have ended. If so it lists the connection as
 * urgent, and if another request waits for that end, sets off the alarm: a timer that Python's event
 * loop watches. Python takes the buffers when it has time.
 *
 * Chunks that wait in a socket together share one time, so a pass over the ready sockets is made
 * every millisecond. Sleeping between passes costs far less than being woken for each chunk.
 *
 * One lock guards everything. The thread holds it for one connection at a time. Times are monotonic.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/timerfd.h>
#include <time.h>
#include <unistd.h>

#define MS 1000000LL
#define PERIOD_NS MS
#define IDLE_AFTER_NS (20 * MS)
#define LONGEST_GAP_NS (200 * MS)
#define CLOCK_STEP_NS 100000
#define UNKNOWN INT64_MIN

enum {
    READ_BYTES = 1 << 16,
    MOST_BYTES = 1 << 21, /* a connection that holds this much is not read until it is taken */
    MOST_READS = 1 << 14,
    KEPT_BYTES = 1 << 16, /* a larger buffer is freed once it is taken */
    BATCH_READS = 256,
    EVENTS = 1024,
    DENSE_READS = 8,      /* after this many in one period, we poll and are no longer woken */
    DENSE_IN_CHAINS = 32, /* there a late read delays the next step, which is worth more wake-ups */
    MANY_OPEN = 64,       /* with this many open and none awaited, we only poll */
    USUAL_SPREAD = 16,    /* bytes by which a stream's encrypted events usually differ */
    QUIET_PASSES = 8,
};
enum { OPEN = 1, EAGER = 2, AWAITED = 4 }; /* a connection's state; see `listen` in connection.py */
enum { CLOSED = 1, RESET = 2, USER_TIMES = 4 };

typedef struct { int64_t end, at_ns, after_ns; } Mark;

typedef struct {
    char *data;
    Mark *marks;
    size_t bytes, data_room, reads, marks_room;
    int64_t last_ns, last_bytes, gap_ns;
    int64_t quiet_ns;  /* when an encrypted stream counts as having fallen silent, or 0 */
    int64_t paused_ns; /* if reading was paused: its unread bytes came after this. Else 0 */
    int64_t open_until_ns; /* once it is closed: when it was last seen open */
    /* A request that is not due yet. Such connections form a list, in order of due time. */
    char *request;
    int64_t request_bytes, due_ns, sent_ns, sent_bytes;
    int earlier, later;
    char state, encrypted, flags, listed, watched;
} Connection;

typedef struct {
    int64_t alarm, heard_ns, read_until_ns, urgent_since_ns; /* compiled.py reads these directly */
    int64_t packet_offset_ns, wall_offset_ns, calibrated_ns;
    int epoll, kick, stopping, dozing, open, open_awaited, encrypted, room, listed, awaited, dense_reads;
    int first_due, last_due; /* descriptors, or -1 */
    int64_t wake_ns;         /* until when the thread sleeps */
    Connection *connections; /* by descriptor */
    int *urgent;
    pthread_mutex_t lock;
    pthread_t thread;
    char scratch[READ_BYTES];
} Reader;

static int64_t clock_ns(clockid_t clock) {
    struct timespec t;
    return clock_gettime(clock, &t) ? 0 : t.tv_sec * 1000000000LL + t.tv_nsec;
}

static struct timespec as_timespec(int64_t ns) {
    return (struct timespec){ns / 1000000000, ns % 1000000000};
}

static void set_alarm(Reader *r, int64_t when_ns) {
    struct itimerspec when = {.it_value = as_timespec(when_ns < 1 ? 1 : when_ns)};
    timerfd_settime(r->alarm, TFD_TIMER_ABSTIME, &when, NULL);
}

static int watch(Reader *r, int fd, int wanted) {
    Connection *c = &r->connections[fd];
    struct epoll_event event = {EPOLLIN | EPOLLRDHUP | EPOLLET, {.fd = fd}};
    if (c->watched == wanted) return 0;
    if (epoll_ctl(r->epoll, wanted ? EPOLL_CTL_ADD : EPOLL_CTL_DEL, fd, &event) && wanted) return errno;
    c->watched = wanted;
    return 0;
}

static void make_urgent(Reader *r, int fd) {
    Connection *c = &r->connections[fd];
    c->quiet_ns = 0;
    r->awaited |= (c->state & (OPEN | AWAITED)) != OPEN;
    if (!c->listed) c->listed = 1, r->urgent[r->listed++] = fd;
}

static void forget_request(Reader *r, Connection *c) {
    if (!c->request) return;
    *(c->earlier < 0 ? &r->first_due : &r->connections[c->earlier].later) = c->later;
    *(c->later < 0 ? &r->last_due : &r->connections[c->later].earlier) = c->earlier;
    free(c->request);
    c->request = NULL;
}

/* A failure shows up as a read, and Python writes whatever the socket had no room for. */
static void send_due(Reader *r) {
    for (int fd; (fd = r->first_due) >= 0;) {
        Connection *c = &r->connections[fd];
        int64_t now_ns = clock_ns(CLOCK_MONOTONIC);
        if (c->due_ns > now_ns) return;
        ssize_t sent = send(fd, c->request, c->request_bytes, MSG_DONTWAIT | MSG_NOSIGNAL);
        c->sent_ns = now_ns, c->sent_bytes = sent >= 0 ? sent : errno == EAGAIN ? 0 : c->request_bytes;
        if (c->sent_bytes < c->request_bytes) make_urgent(r, fd), r->awaited = 1;
        forget_request(r, c);
    }
}

static void end_connection(Reader *r, int fd, int flags) {
    r->connections[fd].flags |= flags;
    r->awaited = 1;
    forget_request(r, &r->connections[fd]);
    watch(r, fd, 0);
    make_urgent(r, fd);
}

static int make_room(Connection *c, size_t bytes) {
    if (c->bytes + bytes > c->data_room) {
        size_t room = 2 * (c->bytes + bytes);
        char *data = realloc(c->data, room);
        if (!data) return 0;
        c->data = data, c->data_room = room;
    }
    if (c->reads == c->marks_room) {
        size_t room = 2 * c->reads + 4;
        Mark *marks = realloc(c->marks, room * sizeof *marks);
        if (!marks) return 0;
        c->marks = marks, c->marks_room = room;
    }
    return 1;
}

static void free_buffers(Connection *c) {
    free(c->data), free(c->marks);
    c->data = NULL, c->marks = NULL, c->data_room = c->marks_room = 0;
}

/* The packet's own time, unless the wall clock that stamped it has stepped (see clock.py). */
static int64_t arrival_ns(Reader *r, Connection *c, struct msghdr *message, int64_t after_ns) {
    struct cmsghdr *stamp = CMSG_FIRSTHDR(message);
    int64_t before_ns = clock_ns(CLOCK_MONOTONIC);
    int64_t expected_ns = clock_ns(CLOCK_REALTIME) - r->wall_offset_ns;
    int steady = expected_ns > before_ns - CLOCK_STEP_NS &&
                 (expected_ns < before_ns + CLOCK_STEP_NS ||
                  expected_ns < clock_ns(CLOCK_MONOTONIC) + CLOCK_STEP_NS);
    if (stamp && stamp->cmsg_type == SCM_TIMESTAMPNS && steady && r->packet_offset_ns != UNKNOWN &&
        after_ns >= r->calibrated_ns) {
        struct timespec t;
        memcpy(&t, CMSG_DATA(stamp), sizeof t);
        return t.tv_sec * 1000000000LL + t.tv_nsec - r->packet_offset_ns;
    }
    c->flags |= USER_TIMES;
    return before_ns;
}

static int ends_with(const char *data, size_t size, const char *end) {
    return size >= strlen(end) && !memcmp(data + size - strlen(end), end, strlen(end));
}

/* A plain read is mid-stream if a JSON event and its HTTP chunk end it. An encrypted one can only be
 * judged by its size, so an ending that has the usual size is found by the silence after it. */
static int may_end(Connection *c, const char *data, int64_t size, int64_t at_ns) {
    if (!c->encrypted) return !ends_with(data, size, "}\n\n\r\n") && !ends_with(data, size, "}\r\n\r\n\r\n");
    int64_t gap_ns = at_ns - c->last_ns < LONGEST_GAP_NS ? at_ns - c->last_ns : LONGEST_GAP_NS;
    c->gap_ns = gap_ns > c->gap_ns ? gap_ns : (c->gap_ns + gap_ns) / 2;
    c->quiet_ns = at_ns + 2 * c->gap_ns + (c->state & AWAITED ? 2 * PERIOD_NS : IDLE_AFTER_NS);
    return c->state & AWAITED && llabs(size - c->last_bytes) > USUAL_SPREAD;
}

static int is_only_a_head(const char *data, size_t size) {
    return size > 16 && !memcmp(data, "HTTP/1.1 200", 12) && !ends_with(data, size, "\n0\r\n\r\n") &&
           memmem(data, size, "\r\n\r\n", 4) == data + size - 4 && memmem(data, size, "chunked", 7);
}

/* epoll is edge-triggered here, so all that the socket holds must be read. */
static void read_connection(Reader *r, int fd, int ending, int64_t after_ns) {
    Connection *c = &r->connections[fd];
    if (!c->watched) return; /* it was removed since the pass began */
    __builtin_prefetch(c->data + c->bytes, 1), __builtin_prefetch(c->marks + c->reads, 1);
    if (c->paused_ns) after_ns = c->paused_ns, c->paused_ns = 0;
    for (ssize_t got = READ_BYTES; got == READ_BYTES || ending;) {
        if (c->bytes + READ_BYTES > MOST_BYTES || c->reads == MOST_READS) {
            c->paused_ns = after_ns;
            end_connection(r, fd, 0);
            return;
        }
        union { struct cmsghdr aligned; char bytes[CMSG_SPACE(sizeof(struct timespec))]; } control;
        struct iovec into = {r->scratch, READ_BYTES};
        struct msghdr message = {
            .msg_iov = &into, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
        got = recvmsg(fd, &message, MSG_DONTWAIT);
        if (got < 0 && (errno == EAGAIN || errno == EINTR)) return;
        if (got <= 0 || c->request || !make_room(c, got)) { /* data before our send means a close */
            c->open_until_ns = after_ns;
            end_connection(r, fd, got ? CLOSED | RESET : CLOSED);
            return;
        }
        int64_t at_ns = arrival_ns(r, c, &message, after_ns);
        if (at_ns < c->last_ns) at_ns = c->last_ns; /* as after a lost packet */
        memcpy(c->data + c->bytes, r->scratch, got);
        c->bytes += got;
        c->marks[c->reads++] = (Mark){c->bytes, at_ns, after_ns};
        int news = may_end(c, r->scratch, got, at_ns) || c->state & EAGER || c->reads >= BATCH_READS;
        if (!c->state || (news && !is_only_a_head(r->scratch, got))) make_urgent(r, fd);
        c->last_ns = at_ns, c->last_bytes = got;
        if (at_ns > r->heard_ns) r->heard_ns = at_ns;
    }
}

/* Returns how many sockets were ready. All that they held arrived after `after_ns`. */
static int make_pass(Reader *r, int64_t after_ns) {
    struct epoll_event ready[EVENTS];
    int total = 0;
    for (int count = EVENTS, room = EVENTS; count == EVENTS && total < room + EVENTS; total += count) {
        count = epoll_wait(r->epoll, ready, EVENTS, 0);
        for (int i = 0; i < count; i++) {
            pthread_mutex_lock(&r->lock);
            send_due(r);
            read_connection(r, ready[i].data.fd, ready[i].events != EPOLLIN, after_ns);
            room = r->room;
            pthread_mutex_unlock(&r->lock);
        }
    }
    return total;
}

static void *read_until_stopped(void *reader) {
    Reader *r = reader;
    int64_t period_ns = 0, needed_ns = 0, after_ns = r->read_until_ns;
    int in_period = 0, polling = 0;
    prctl(PR_SET_TIMERSLACK, 1000);
    for (unsigned pass = 0;;) {
        int64_t began_ns = clock_ns(CLOCK_MONOTONIC);
        int passing = !polling || began_ns - after_ns >= PERIOD_NS / 2; /* early, if a send woke us */
        if (passing) {
            if (began_ns - period_ns >= PERIOD_NS) period_ns = began_ns, in_period = 0;
            in_period += make_pass(r, after_ns);
            after_ns = began_ns;
        }

        pthread_mutex_lock(&r->lock);
        send_due(r);
        if (passing && r->encrypted && pass++ % QUIET_PASSES == 0)
            for (int fd = 0; fd < r->room; fd++)
                if (r->connections[fd].quiet_ns && r->connections[fd].quiet_ns < began_ns) make_urgent(r, fd);
        int sound = r->awaited && !r->urgent_since_ns, stopping = r->stopping;
        if (sound) r->urgent_since_ns = clock_ns(CLOCK_MONOTONIC);
        polling = in_period >= r->dense_reads || (r->open >= MANY_OPEN && !r->open_awaited);
        if (r->open) needed_ns = began_ns;
        int dozing = r->dozing = began_ns - needed_ns > IDLE_AFTER_NS;
        int64_t wake_ns = after_ns + PERIOD_NS;
        if (r->first_due >= 0 && r->connections[r->first_due].due_ns < wake_ns)
            wake_ns = r->connections[r->first_due].due_ns;
        r->read_until_ns = after_ns, r->wake_ns = wake_ns;
        pthread_mutex_unlock(&r->lock);
        if (stopping) return NULL;
        if (sound) set_alarm(r, 0); /* outside the lock: this may switch to Python's thread, which needs it */

        int64_t left_ns = wake_ns - clock_ns(CLOCK_MONOTONIC);
        struct timespec left = as_timespec(left_ns < 0 ? 0 : left_ns);
        struct pollfd waits[] = {{r->kick, POLLIN, 0}, {r->epoll, POLLIN, 0}};
        ppoll(waits, polling ? 1 : 2, dozing ? NULL : &left, NULL);
        eventfd_t kicks;
        if (waits[0].revents) eventfd_read(r->kick, &kicks);
    }
}

static void release(Reader *r) {
    for (int fd = 0; fd < r->room; fd++) free_buffers(&r->connections[fd]), free(r->connections[fd].request);
    close(r->epoll), close(r->kick), close(r->alarm);
    pthread_mutex_destroy(&r->lock);
    free(r->connections), free(r->urgent), free(r);
}

/* NULL, with errno set, if it cannot be started. */
Reader *reader_start(int chains) {
    Reader *r = calloc(1, sizeof *r);
    if (!r) return NULL;
    pthread_mutex_init(&r->lock, NULL);
    r->first_due = r->last_due = -1;
    r->dense_reads = chains ? DENSE_IN_CHAINS : DENSE_READS;
    r->packet_offset_ns = UNKNOWN, r->read_until_ns = clock_ns(CLOCK_MONOTONIC);
    r->epoll = epoll_create1(EPOLL_CLOEXEC);
    r->kick = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    r->alarm = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
    int error = r->epoll < 0 || r->kick < 0 || r->alarm < 0 ? errno : 0;
    sigset_t all, before; /* only Python's thread may receive signals */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (!error) error = pthread_create(&r->thread, NULL, read_until_stopped, r);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!error) return r;
    release(r);
    errno = error;
    return NULL;
}

void reader_stop(Reader *r) {
    pthread_mutex_lock(&r->lock);
    r->stopping = 1;
    pthread_mutex_unlock(&r->lock);
    eventfd_write(r->kick, 1);
    pthread_join(r->thread, NULL);
    release(r);
}

int64_t reader_cpu_ns(Reader *r) {
    clockid_t clock;
    return pthread_getcpuclockid(r->thread, &clock) ? 0 : clock_ns(clock);
}

/* Packets that came before `since_ns` may have been stamped by another clock. */
void reader_calibrate(Reader *r, int64_t packet_offset_ns, int64_t wall_offset_ns, int64_t since_ns) {
    pthread_mutex_lock(&r->lock);
    r->packet_offset_ns = packet_offset_ns, r->wall_offset_ns = wall_offset_ns, r->calibrated_ns = since_ns;
    pthread_mutex_unlock(&r->lock);
}

static int grow_table(Reader *r, int room) {
    int *urgent = realloc(r->urgent, room * sizeof *urgent);
    if (!urgent) return ENOMEM;
    r->urgent = urgent;
    Connection *connections = realloc(r->connections, room * sizeof *connections);
    if (!connections) return ENOMEM;
    memset(connections + r->room, 0, (room - r->room) * sizeof *connections);
    r->connections = connections, r->room = room;
    return 0;
}

/* Returns 0, or an errno. The calls below take only a descriptor that was added. */
int reader_add(Reader *r, int fd, int encrypted) {
    pthread_mutex_lock(&r->lock);
    int error = fd < r->room ? 0 : grow_table(r, 2 * fd + 64);
    if (!error && !(error = watch(r, fd, 1))) r->encrypted += r->connections[fd].encrypted = encrypted != 0;
    pthread_mutex_unlock(&r->lock);
    return error;
}

static void set_state(Reader *r, Connection *c, int state) {
    r->open += (state & OPEN) - (c->state & OPEN);
    r->open_awaited += !!(state & AWAITED) - !!(c->state & AWAITED);
    c->state = state;
    if (!state) forget_request(r, c);
}

static void unlock_and_wake(Reader *r, int64_t by_ns) {
    int kick = (r->open && r->dozing) || by_ns < r->wake_ns;
    if (kick) r->dozing = r->wake_ns = 0;
    pthread_mutex_unlock(&r->lock);
    if (kick) eventfd_write(r->kick, 1);
}

/* A state of 0 also cancels a request that has not been sent. */
void reader_set_state(Reader *r, int fd, int state) {
    pthread_mutex_lock(&r->lock);
    set_state(r, &r->connections[fd], state);
    unlock_and_wake(r, INT64_MAX);
}

/* Call this before closing the descriptor. */
void reader_remove(Reader *r, int fd) {
    pthread_mutex_lock(&r->lock);
    Connection *c = &r->connections[fd];
    set_state(r, c, 0);
    watch(r, fd, 0);
    free_buffers(c);
    r->encrypted -= c->encrypted;
    *c = (Connection){.listed = c->listed};
    pthread_mutex_unlock(&r->lock);
}

void reader_send_at(Reader *r, int fd, const char *request, int64_t bytes, int64_t due_ns) {
    char *copy = malloc(bytes + 1);
    if (copy) memcpy(copy, request, bytes);
    pthread_mutex_lock(&r->lock);
    Connection *c = &r->connections[fd];
    forget_request(r, c);
    if (!copy || c->flags & CLOSED || c->reads) {
        free(copy);
        end_connection(r, fd, CLOSED);
    } else {
        c->request = copy, c->request_bytes = bytes, c->due_ns = due_ns;
        c->earlier = r->last_due, c->later = -1;
        while (c->earlier >= 0 && r->connections[c->earlier].due_ns > due_ns)
            c->later = c->earlier, c->earlier = r->connections[c->earlier].earlier;
        *(c->earlier < 0 ? &r->first_due : &r->connections[c->earlier].later) = fd;
        *(c->later < 0 ? &r->last_due : &r->connections[c->later].earlier) = fd;
    }
    unlock_and_wake(r, due_ns);
}

typedef struct { int64_t flags, reads, bytes, sent_ns, sent_bytes, open_until_ns; Mark marks[]; } Taken;

int64_t reader_take_bytes(void) { return sizeof(Taken) + MOST_READS * sizeof(Mark) + MOST_BYTES; }

/* Moves what has come into `out`, which has room for reader_take_bytes(). The bytes follow the marks. */
void reader_take(Reader *r, int fd, Taken *out) {
    pthread_mutex_lock(&r->lock);
    Connection *c = &r->connections[fd];
    *out = (Taken){c->flags, c->reads, c->bytes, c->sent_ns, c->sent_bytes, c->open_until_ns};
    if (c->reads) {
        memcpy(out->marks, c->marks, c->reads * sizeof(Mark));
        memcpy(out->marks + c->reads, c->data, c->bytes);
    }
    c->bytes = c->reads = c->quiet_ns = c->sent_ns = 0, c->flags &= ~USER_TIMES;
    if (c->data_room > KEPT_BYTES) free_buffers(c);
    if (!(c->flags & CLOSED) && watch(r, fd, 1)) end_connection(r, fd, CLOSED | RESET);
    pthread_mutex_unlock(&r->lock);
}

/* Moves the oldest of the urgent descriptors into `out`, and returns how many. */
int reader_urgent(Reader *r, int *out, int room) {
    pthread_mutex_lock(&r->lock);
    int count = r->listed < room ? r->listed : room;
    for (int i = 0; i < count; i++) r->connections[out[i] = r->urgent[i]].listed = 0;
    if ((r->listed -= count)) memmove(r->urgent, r->urgent + count, r->listed * sizeof *out);
    else r->urgent_since_ns = r->awaited = 0;
    pthread_mutex_unlock(&r->lock);
    return count;
}

/* Makes the alarm readable from `when_ns` on, or at once if something awaited is urgent. */
void reader_set_alarm(Reader *r, int64_t when_ns) {
    pthread_mutex_lock(&r->lock);
    set_alarm(r, r->urgent_since_ns ? 0 : when_ns);
    pthread_mutex_unlock(&r->lock);
}

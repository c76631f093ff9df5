/* Random input for the compiled transport; scripts/fuzz builds and runs it.
 *
 * `skim` gets damaged streams and patterns, in buffers of their exact size. The reader gets real TCP
 * connections that are written to, closed, reset and dropped at random, and must hand back the very
 * bytes that were written.
 */
#include "../../workers/transport/native/reader.c"
#include "../../workers/transport/native/repeats.c"
#include <arpa/inet.h>
#include <assert.h>
#include <stdio.h>

static uint64_t seed;
static int64_t skimmed, carried;

static size_t below(size_t limit) {
    seed = seed * 6364136223846793005u + 1442695040888963407u;
    return (seed >> 33) % limit;
}

static size_t damage(char *data, size_t size, size_t times) {
    static const char likely[] = "\"\\\r\n0019af{}: \1\2\3\4";
    for (; times && size; times--) {
        size_t at = below(size);
        switch (below(4)) {
        case 0: data[at] = below(256); break;
        case 1: data[at] = likely[below(sizeof likely - 1)]; break;
        case 2: memmove(data + at, data + at + 1, --size - at); break;
        default: if (!below(4)) size = at;
        }
    }
    return size;
}

static void fuzz_skim(void) {
    static const char *texts[] = {"a", " word", "\\\"", "\\\\", "\\u00e9", ""};
    char pattern[] = "data: {\"n\":\3,\"a\":\"\1\",\"b\":\"\1\",\"c\":\2,\"d\":\"\4\"}\n\n", all[1 << 14];
    int64_t reads = 1 + below(8), *marks = malloc(3 * reads * sizeof *marks), size = 0;
    for (int read = 0; read < reads; read++) {
        char *start = all + size, *at = start, events[600];
        for (int chunk = below(3); chunk >= 0; chunk--) {
            int bytes = 0;
            for (int event = below(3); event >= 0; event--) {
                const char *text = texts[below(50) ? below(5) : 5];
                bytes += sprintf(events + bytes, "data: {\"n\":%zu,\"a\":\"%s\",\"b\":\"%s\",\"c\":%zu%s,\"d\":\"xy\"}\n\n",
                                 below(1000), text, text, below(99), below(99) ? "" : "99999999999999999999");
            }
            at += sprintf(at, "%x\r\n%s\r\n", bytes, events);
        }
        size += damage(start, at - start, below(4) ? 0 : 1 + below(3));
        marks[3 * read] = size, marks[3 * read + 1] = marks[3 * read + 2] = read;
    }
    pattern[damage(pattern, strlen(pattern), !below(8))] = 0;
    unsigned char *data = memcpy(malloc(size + !size), all, size);
    int64_t room = 1 + below(400), from = below(reads + 1);
    Found found = {room, 0, 0, 0, 0, malloc(8 * room), malloc(8 * room), malloc(8 * room), malloc(room)};
    int64_t next = skim(pattern, data, marks, from, reads, &found);
    assert(from <= next && next <= reads && found.overtaken <= found.events);
    assert(found.text_bytes >= 4 * found.events && found.text_bytes <= room);
    for (int event = 0; event < found.events; event++)
        assert(from <= found.times_ns[event] && found.times_ns[event] < next);
    skimmed += found.events;
    free(found.times_ns), free(found.counts), free(found.overtaken_events), free(found.texts);
    free(data), free(marks);
}

typedef struct { int ours, theirs, ending; size_t written, taken; int64_t due_ns; } Pair;
static unsigned char stream[2 * MOST_BYTES + 251]; /* byte n of every connection is n mod 251 */

static int take(Reader *r, Pair *p, Taken *out) {
    reader_take(r, p->ours, out);
    Mark *marks = out->marks;
    for (int n = 1; n < out->reads; n++) assert(marks[n].end > marks[n - 1].end && marks[n].at_ns >= marks[n - 1].at_ns);
    assert(out->bytes == (out->reads ? marks[out->reads - 1].end : 0));
    assert(!memcmp(marks + out->reads, stream + p->taken % 251, out->bytes));
    p->taken += out->bytes, carried += out->bytes;
    assert(p->taken <= p->written && (p->ending || p->due_ns || !(out->flags & CLOSED)));
    assert(!(out->flags & CLOSED) || p->ending == RESET || p->due_ns || p->taken == p->written);
    assert(!out->sent_ns || out->sent_ns >= p->due_ns);
    return out->flags & CLOSED;
}

static void forget(Reader *r, Pair *p) {
    struct linger at_once = {1, 0}; /* or the ports would run out */
    reader_remove(r, p->ours);
    setsockopt(p->ours, SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
    close(p->ours);
    if (!p->ending) close(p->theirs);
    *p = (Pair){0};
}

static void fuzz_reader(int door, struct sockaddr_in *at, Taken *out) {
    Pair pairs[100] = {0};
    Reader *r = reader_start(0);
    int on = 1, urgent[8];
    size_t used = 1 + below(100);
    reader_calibrate(r, below(2) ? UNKNOWN : 0, clock_ns(CLOCK_REALTIME) - clock_ns(CLOCK_MONOTONIC), 0);
    for (int step = 0; step < 3000; step++) {
        Pair *p = &pairs[below(used)];
        size_t move = below(100);
        if (!p->ours) {
            p->ours = socket(AF_INET, SOCK_STREAM, 0);
            setsockopt(p->ours, SOL_SOCKET, SO_TIMESTAMPNS, &on, sizeof on);
            assert(!connect(p->ours, (void *)at, sizeof *at) && (p->theirs = accept(door, NULL, NULL)) > 0);
            assert(!reader_add(r, p->ours, below(2)));
        } else if (move < 60 && !p->ending) {
            ssize_t sent = send(p->theirs, stream + p->written % 251, 1 + below(below(100) ? 300 : 2 * MOST_BYTES), MSG_DONTWAIT);
            p->written += sent > 0 ? sent : 0;
        } else if (move < 75) {
            if (take(r, p, out)) forget(r, p);
        } else if (move < 78 && !p->due_ns) {
            p->due_ns = clock_ns(CLOCK_MONOTONIC) + below(2 * MS);
            reader_send_at(r, p->ours, (char *)stream, below(below(20) ? 2000 : 2 * MOST_BYTES), p->due_ns);
        } else if (move < 85) {
            reader_set_state(r, p->ours, below(8));
        } else if (move < 94) {
            assert(reader_urgent(r, urgent, 8) <= 8);
            reader_set_alarm(r, below(1000));
        } else if (move < 98 && !p->ending) {
            p->ending = below(2) ? CLOSED : RESET;
            setsockopt(p->theirs, SOL_SOCKET, SO_LINGER, &(struct linger){p->ending == RESET, 0}, sizeof(struct linger));
            close(p->theirs);
        } else if (move == 99) {
            forget(r, p);
        }
    }
    int64_t limit_ns = clock_ns(CLOCK_MONOTONIC) + 60000 * MS;
    for (Pair *p = pairs; p < pairs + used; p++) {
        while (p->ours && !take(r, p, out) && (p->ending || p->taken < p->written))
            assert(usleep(200) == 0 && clock_ns(CLOCK_MONOTONIC) < limit_ns);
        if (p->ours) forget(r, p);
    }
    assert(!r->open && !r->open_awaited && !r->encrypted && r->first_due < 0 && r->last_due < 0);
    reader_stop(r);
}

static int open_descriptors(void) {
    int count = 0;
    for (int fd = 0, copy; fd < 1000; fd++)
        if ((copy = dup(fd)) >= 0) count += !close(copy);
    return count;
}

int main(int argc, char **argv) {
    assert(argc == 3);
    int64_t until_ns = clock_ns(CLOCK_MONOTONIC) + atoi(argv[1]) * 1000 * MS, rounds = 0;
    Taken *out = malloc(reader_take_bytes());
    seed = atoi(argv[2]);
    for (size_t n = 0; n < sizeof stream; n++) stream[n] = n % 251;
    struct sockaddr_in at = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int door = socket(AF_INET, SOCK_STREAM, 0), descriptors = open_descriptors();
    assert(!bind(door, (void *)&at, sizeof at) && !listen(door, 8));
    getsockname(door, (void *)&at, &(socklen_t){sizeof at});
    for (; !rounds || clock_ns(CLOCK_MONOTONIC) < until_ns; rounds++) {
        for (int n = 0; n < 5000; n++) fuzz_skim();
        fuzz_reader(door, &at, out);
    }
    assert(open_descriptors() == descriptors && skimmed && carried);
    printf("No fault in %ld streams (%ld events skimmed), or in %ld MB through the reader.\n",
           5000 * rounds, skimmed, carried >> 20);
    free(out);
}

/* An OpenAI-style streaming server that knows the truth.
 *
 * It sends tokens on a fixed schedule and records when each request reached the
 * kernel and when each token left, so a client's figures can be held against
 * what really happened. Linux only. It listens on loopback, or on the address REFEREE_HOST.
 *
 * usage: referee PORT TTFT_MS ITL_MS SLOTS LOG.csv [MAX_SECONDS]
 *
 * PORT 0 picks a port, and prints it. SLOTS above 0 serves that many requests at once and queues
 * the rest, so the capacity is SLOTS / (TTFT + (tokens - 1) * ITL). LOG.csv is complete after
 * SIGTERM. With REFEREE_HOLD_HEAD set, the response head leaves with the first token.
 *
 * REFEREE_SHAPE changes the events: `usage` has running counts in each, `tools` sends tool-call
 * deltas, `crlf` ends lines with CR LF, and `vllm` and `llamacpp` have those servers' fields. With
 * `json` an answer is {"words": [...]}, and `calls` sends that as the arguments of a tool. The
 * route /v1/messages streams in Anthropic's format. With REFEREE_STEP set, first tokens wait for
 * the next multiple of TTFT on the clock, as in a batching engine, so that streams end together.
 * With REFEREE_RESET=N, every Nth request's connection is reset in place of its last token.
 *
 * Built with -DTLS and OpenSSL, it speaks only TLS, with the key and certificate in REFEREE_PEM.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>
#ifdef TLS
#include <openssl/ssl.h>
#endif

enum { MAX_FDS = 65536, MAX_TIMERS = 1 << 20, GAP_BUCKETS = 1000000, GAP_BUCKET_NS = 10000 };

typedef struct {
    char *in, id[80];
    size_t len, cap;
    unsigned generation; /* tells a live request from an earlier one on the same fd */
    int busy, has_slot, chat, anthropic, want, sent, body_bytes;
    int64_t arrived, first, last;
} Conn;
typedef struct { int64_t due; int fd; unsigned generation; } Timer;

static Conn conns[MAX_FDS];
static Timer heap[MAX_TIMERS], waiting[MAX_TIMERS];
static unsigned heap_len, wait_head, wait_tail;
static uint32_t gaps[GAP_BUCKETS];
static int64_t ttft_ns, itl_ns, slots, slots_used;
static int hold_head; /* send the response head with the first token, as llama.cpp does */
static int in_json, in_calls, in_step, reset_every, endings;
static const char *shape, *blank; /* REFEREE_SHAPE, and the blank line that ends an event */
static const char HEAD[] = "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n";
static FILE *truth;
static volatile sig_atomic_t stopping;

static int64_t now(void) {
    struct timespec t;
    clock_gettime(CLOCK_REALTIME, &t);
    return t.tv_sec * 1000000000LL + t.tv_nsec;
}

static void push(Timer t) {
    unsigned i = heap_len++;
    for (; i && heap[(i - 1) / 2].due > t.due; i = (i - 1) / 2) heap[i] = heap[(i - 1) / 2];
    heap[i] = t;
}

static Timer pop(void) {
    Timer top = heap[0], t = heap[--heap_len];
    unsigned i = 0;
    for (unsigned c; (c = 2 * i + 1) < heap_len; i = c) {
        if (c + 1 < heap_len && heap[c + 1].due < heap[c].due) c++;
        if (heap[c].due >= t.due) break;
        heap[i] = heap[c];
    }
    heap[i] = t;
    return top;
}

static void admit(void) {
    while (wait_head != wait_tail && (!slots || slots_used < slots)) {
        Timer t = waiting[wait_head++ % MAX_TIMERS];
        if (conns[t.fd].generation != t.generation) continue;
        conns[t.fd].has_slot = 1;
        slots_used++;
        t.due = now() + ttft_ns;
        if (in_step) t.due += ttft_ns - t.due % ttft_ns;
        push(t);
    }
}

static void end_request(Conn *c, int finished) {
    if (!c->busy) return;
    fprintf(truth, "%s,%ld,%ld,%ld,%d,%d,%d\n", c->id, c->arrived, c->first, c->last, c->sent,
            finished, c->body_bytes);
    slots_used -= c->has_slot;
    c->busy = c->has_slot = 0;
    c->generation++;
    admit();
}

#ifdef TLS
/* OpenSSL only sees memory, so that the socket's reads keep the kernel's times. */
static SSL *sessions[MAX_FDS];

static void begin_session(int fd) {
    static SSL_CTX *context;
    const char *pem = getenv("REFEREE_PEM");
    if (!context) {
        context = SSL_CTX_new(TLS_server_method());
        if (SSL_CTX_use_certificate_chain_file(context, pem) != 1 ||
            SSL_CTX_use_PrivateKey_file(context, pem, SSL_FILETYPE_PEM) != 1)
            fputs("REFEREE_PEM must name a key and its certificate\n", stderr), exit(1);
    }
    SSL_free(sessions[fd]);
    SSL_set_bio(sessions[fd] = SSL_new(context), BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
    SSL_set_accept_state(sessions[fd]);
}

static int send_all(int fd, const char *data, int len) {
    char out[8192];
    if (len) SSL_write(sessions[fd], data, len);
    len = BIO_read(SSL_get_wbio(sessions[fd]), out, sizeof out);
    return len <= 0 || send(fd, out, len, MSG_NOSIGNAL) == len;
}

/* Puts the plain text in place of what was read, and returns its size. */
static size_t decrypt(int fd, char *data, size_t size, size_t room) {
    BIO_write(SSL_get_rbio(sessions[fd]), data, size);
    size = 0;
    for (int got; (got = SSL_read(sessions[fd], data + size, room - size)) > 0;) size += got;
    send_all(fd, NULL, 0); /* any part of the handshake */
    return size;
}
#else
static void begin_session(int fd) {}
static int send_all(int fd, const char *data, int len) { return send(fd, data, len, MSG_NOSIGNAL) == len; }
static size_t decrypt(int fd, char *data, size_t size, size_t room) { return size; }
#endif

static void drop(int fd) {
    end_request(&conns[fd], 0);
    conns[fd].len = 0;
    close(fd);
}

/* A client that lets its socket buffer fill is dropped, and the log shows it. */
static int put(int fd, const char *data, int len) {
    if (send_all(fd, data, len)) return 1;
    drop(fd);
    return 0;
}

static int event(char *out, const Conn *c, const char *rest) {
    char line[700];
    int n = !strcmp(shape, "llamacpp")
        ? snprintf(line, sizeof line,
                   "data: {%s,\"created\":%ld,\"id\":\"chatcmpl-%032lx\",\"model\":\"referee\","
                   "\"system_fingerprint\":\"b1-3c585b3\",\"object\":\"chat.completion.chunk\"}\n\n",
                   rest, now() / 1000000000, c->arrived)
        : snprintf(line, sizeof line,
                   "data: {\"id\":\"cmpl-%032lx\",\"object\":\"%s\",\"created\":%ld,"
                   "\"model\":\"referee\",%s}%s",
                   c->arrived, c->chat ? "chat.completion.chunk" : "text_completion",
                   c->arrived / 1000000000, rest, blank);
    return sprintf(out, "%x\r\n%s\r\n", n, line);
}

static int named_event(char *out, const char *name, const char *rest) {
    char line[400];
    int n = sprintf(line, "event: %s\ndata: {\"type\":\"%s\"%s}\n\n", name, name, rest);
    return sprintf(out, "%x\r\n%s\r\n", n, line);
}

static int anthropic_token(char *out, const Conn *c, const char *word, int done) {
    char rest[300];
    int n = 0;
    if (!c->sent) {
        sprintf(rest, ",\"message\":{\"id\":\"msg_%lx\",\"role\":\"assistant\",\"content\":[],"
                      "\"usage\":{\"input_tokens\":%d,\"output_tokens\":0}}", c->arrived, c->body_bytes / 4);
        n += named_event(out + n, "message_start", rest);
        n += named_event(out + n, "content_block_start", ",\"index\":0,\"content_block\":{\"type\":\"text\",\"text\":\"\"}");
    }
    sprintf(rest, ",\"index\":0,\"delta\":{\"type\":\"text_delta\",\"text\":\"%s\"}", word);
    n += named_event(out + n, "content_block_delta", rest);
    if (!done) return n;
    n += named_event(out + n, "content_block_stop", ",\"index\":0");
    sprintf(rest, ",\"delta\":{\"stop_reason\":\"max_tokens\"},\"usage\":{\"output_tokens\":%d}", c->want);
    n += named_event(out + n, "message_delta", rest);
    n += named_event(out + n, "message_stop", "");
    return n + sprintf(out + n, "0\r\n\r\n");
}

static int openai_token(char *out, const Conn *c, const char *word, int done) {
    char rest[500];
    const char *said = !c->chat ? "\"text\":\"%s\""
                       : !in_calls ? "\"delta\":{\"content\":\"%s\"}"
                       : in_json && !c->sent ? "\"delta\":{\"tool_calls\":[{\"index\":0,\"id\":\"1\",\"function\":{\"name\":\"note\",\"arguments\":\"%s\"}}]}"
                       : "\"delta\":{\"tool_calls\":[{\"index\":0,\"function\":{\"arguments\":\"%s\"}}]}";
    const char *usage = ",\"usage\":{\"prompt_tokens\":%d,\"completion_tokens\":%d,\"total_tokens\":%d}";
    int prompt = c->body_bytes / 4, n, at = sprintf(rest, "\"choices\":[{\"index\":0,");
    at += sprintf(rest + at, said, word);
    at += sprintf(rest + at, ",\"logprobs\":null,\"finish_reason\":%s%s}]", !done ? "null" : in_json ? "\"stop\"" : "\"length\"",
                  strcmp(shape, "vllm") ? "" : ",\"token_ids\":null");
    if (!strcmp(shape, "usage")) sprintf(rest + at, usage, prompt, c->sent + 1, prompt + c->sent + 1);
    n = event(out, c, rest);
    if (!done) return n;
    at = sprintf(rest, "\"choices\":[]");
    sprintf(rest + at, usage, prompt, c->want, prompt + c->want);
    n += event(out + n, c, rest);
    return n + sprintf(out + n, "%zx\r\ndata: [DONE]%s\r\n0\r\n\r\n", 12 + strlen(blank), blank);
}

static void send_token(Timer t) {
    static const char *words[] = {" the", " of", " and", " time", " light", " river", " stone"};
    Conn *c = &conns[t.fd];
    char out[2048];
    int done = c->sent + 1 == c->want;
    if (done && reset_every && ++endings % reset_every == 0) {
        setsockopt(t.fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
        return drop(t.fd);
    }
    int n = hold_head && !c->sent ? sprintf(out, "%s", HEAD) : 0;
    static const char *items[] = {"the", "\\\",", " \\\"", "river", "\\\",", " \\\"", "old "};
    const char *word = !in_json ? words[c->sent % 7]
                       : !c->sent ? "{\\\"words\\\": [\\\""
                       : !done ? items[(c->sent - 1) % 7]
                       : (c->sent - 1) % 7 % 3 == 2 ? "\\\"\\\"]}" : "\\\"]}";
    n += (c->anthropic ? anthropic_token : openai_token)(out + n, c, word, done);
    int64_t at = now(), bucket = (at - c->last) / GAP_BUCKET_NS;
    if (!put(t.fd, out, n)) return;
    if (c->sent++) gaps[bucket < GAP_BUCKETS ? bucket : GAP_BUCKETS - 1]++;
    else c->first = at;
    c->last = at;
    if (done) end_request(c, 1);
    else push((Timer){t.due + itl_ns, t.fd, t.generation});
}

static void reply(int fd, const char *status, const char *body) {
    char out[600];
    put(fd, out, sprintf(out, "HTTP/1.1 %s\r\nContent-Type: application/json\r\nContent-Length: %zu\r\n\r\n%s",
                         status, strlen(body), body));
}

static int number_after(const char *text, const char *key) {
    const char *p = strcasestr(text, key);
    return p ? atoi(p + strlen(key) + strspn(p + strlen(key), ": ")) : 0;
}

static void serve(int fd, const char *head, const char *body, int64_t arrived) {
    Conn *c = &conns[fd];
    if (!strncmp(head, "GET /v1/models", 14))
        return reply(fd, "200 OK", "{\"object\":\"list\",\"data\":[{\"id\":\"referee\",\"object\":\"model\"}]}");
    if (!strncmp(head, "GET /health", 11)) return reply(fd, "200 OK", "{}");
    c->chat = !strncmp(head, "POST /v1/chat/completions", 25);
    c->anthropic = !strncmp(head, "POST /v1/messages", 17);
    if (!c->chat && !c->anthropic && strncmp(head, "POST /v1/completions", 20))
        return reply(fd, "404 Not Found", "{\"error\":{\"message\":\"no such route\"}}");

    const char *id = strcasestr(head, "\r\nx-request-id: ");
    c->id[0] = 0;
    if (id) sscanf(id + 16, "%79[^\r,]", c->id);
    c->want = number_after(body, "\"max_completion_tokens\"");
    if (c->want < 1) c->want = number_after(body, "\"max_tokens\"");
    if (c->want < 1) c->want = 16;
    c->busy = 1, c->sent = 0, c->first = c->last = 0, c->arrived = arrived, c->body_bytes = strlen(body);

    if (!hold_head && !put(fd, HEAD, sizeof HEAD - 1)) return;
    waiting[wait_tail++ % MAX_TIMERS] = (Timer){0, fd, c->generation};
    admit();
}

static void receive(int fd) {
    Conn *c = &conns[fd];
    enum { RECORD = 1 << 14 }; /* room for a TLS record that an earlier read began */
    if (c->cap - c->len < RECORD + 4096) c->in = realloc(c->in, c->cap = c->cap * 2 + 2 * RECORD);
    char control[64];
    struct iovec io = {c->in + c->len, c->cap - c->len - RECORD - 1};
    struct msghdr m = {.msg_iov = &io, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
    ssize_t got = recvmsg(fd, &m, 0);
    if (got < 0 && errno == EAGAIN) return;
    if (got <= 0 || c->busy) return drop(fd);
    c->len += decrypt(fd, c->in + c->len, got, c->cap - c->len - 1);
    c->in[c->len] = 0;

    char *body = strstr(c->in, "\r\n\r\n");
    if (!body) return;
    body[2] = 0;
    if (c->len - (body + 4 - c->in) < (size_t)number_after(c->in, "\r\ncontent-length")) {
        body[2] = '\r';
        return;
    }
    struct cmsghdr *stamp = CMSG_FIRSTHDR(&m);
    struct timespec *t = stamp ? (struct timespec *)CMSG_DATA(stamp) : NULL;
    c->len = 0;
    serve(fd, c->in, body + 4, t ? t->tv_sec * 1000000000LL + t->tv_nsec : now());
}

static double gap_ms(double quantile) {
    int64_t total = 0, seen = 0;
    for (int i = 0; i < GAP_BUCKETS; i++) total += gaps[i];
    for (int i = 0; i < GAP_BUCKETS; i++)
        if ((seen += gaps[i]) >= quantile * total) return (i + 0.5) * GAP_BUCKET_NS / 1e6;
    return 0;
}

static void stop(int signal) { stopping = signal; }

int main(int argc, char **argv) {
    if (argc < 6) return fputs("usage: referee PORT TTFT_MS ITL_MS SLOTS LOG.csv [MAX_SECONDS]\n", stderr), 2;
    ttft_ns = atof(argv[2]) * 1e6, itl_ns = atof(argv[3]) * 1e6, slots = atoi(argv[4]);
    if (!(truth = fopen(argv[5], "w"))) return perror(argv[5]), 1;
    fputs("request_id,arrived_ns,first_ns,last_ns,tokens,finished,body_bytes\n", truth);
    signal(SIGINT, stop), signal(SIGTERM, stop), signal(SIGALRM, stop);
    alarm(argc > 6 ? atoi(argv[6]) : 900);
    prctl(PR_SET_TIMERSLACK, 1000);
    hold_head = getenv("REFEREE_HOLD_HEAD") != NULL;
    in_step = ttft_ns && getenv("REFEREE_STEP");
    reset_every = getenv("REFEREE_RESET") ? atoi(getenv("REFEREE_RESET")) : 0;
    shape = getenv("REFEREE_SHAPE") ? getenv("REFEREE_SHAPE") : "plain";
    in_calls = !strcmp(shape, "tools") || !strcmp(shape, "calls");
    in_json = !strcmp(shape, "json") || !strcmp(shape, "calls");
    blank = strcmp(shape, "crlf") ? "\n\n" : "\r\n\r\n";
    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});

    int on = 1, poller = epoll_create1(0), door = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    struct sockaddr_in at = {.sin_family = AF_INET, .sin_port = htons(atoi(argv[1])), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof at;
    if (getenv("REFEREE_HOST")) inet_aton(getenv("REFEREE_HOST"), &at.sin_addr);
    setsockopt(door, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    setsockopt(door, SOL_SOCKET, SO_TIMESTAMPNS, &on, sizeof on);
    setsockopt(door, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    if (bind(door, (void *)&at, size) || listen(door, 65535)) return perror("listen"), 1;
    getsockname(door, (void *)&at, &size);
    printf("%d\n", ntohs(at.sin_port)), fflush(stdout);
    epoll_ctl(poller, EPOLL_CTL_ADD, door, &(struct epoll_event){EPOLLIN, {.fd = door}});

    while (!stopping) {
        struct epoll_event ready[256];
        int64_t wait = heap_len ? heap[0].due - now() : 100000000;
        wait = wait < 0 ? 0 : wait > 100000000 ? 100000000 : wait;
        int n = epoll_pwait2(poller, ready, 256, &(struct timespec){0, wait}, NULL);
        for (int i = 0, fd; i < n; i++) {
            if (ready[i].data.fd != door) receive(ready[i].data.fd);
            else while ((fd = accept4(door, NULL, NULL, SOCK_NONBLOCK)) >= 0) {
                if (fd >= MAX_FDS) close(fd);
                else begin_session(fd), epoll_ctl(poller, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {.fd = fd}});
            }
        }
        for (int burst = 0; burst < 256 && heap_len && heap[0].due <= now(); burst++) {
            Timer t = pop();
            if (conns[t.fd].generation == t.generation) send_token(t);
        }
    }
    for (int fd = 0; fd < MAX_FDS; fd++) end_request(&conns[fd], 0);
    fclose(truth);
    printf("{\"itl_p50_ms\": %.3f, \"itl_p90_ms\": %.3f, \"itl_p95_ms\": %.3f, \"itl_p99_ms\": %.3f}\n",
           gap_ms(0.5), gap_ms(0.9), gap_ms(0.95), gap_ms(0.99));
}

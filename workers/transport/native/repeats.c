/* Skims reads whose events all repeat one pattern. repeats.py does the same, and explains it. */
#include <stdint.h>
#include <string.h>

/* In a pattern, these bytes stand for what may vary. Any other stands for itself. */
enum { TEXT = 1, COUNT = 2, DIGITS = 3, WORD = 4 };
enum { MOST_DIGITS = 18, MOST_SIZE_DIGITS = 6 };

typedef const unsigned char *Bytes;

/* The caller gives `room`: the size of `texts` in bytes, and of each other list in items. */
typedef struct {
    int64_t room, events, text_bytes, counted, overtaken;
    int64_t *times_ns, *counts, *overtaken_events;
    unsigned char *texts;
} Found;

/* Each of these returns where its part ends, or NULL if it is not there. */

static Bytes past_text(Bytes at, Bytes end) {
    for (Bytes first = at; at < end && *at >= ' '; at++) {
        if (*at == '"') return at > first ? at : NULL;
        if (*at == '\\' && (++at == end || *at < ' ')) break;
    }
    return NULL;
}

static Bytes past_number(Bytes at, Bytes end, int64_t *value) {
    Bytes first = at;
    for (*value = 0; at < end && at - first < MOST_DIGITS && *at >= '0' && *at <= '9'; at++) {
        *value = *value * 10 + (*at - '0');
        if (!*value) return at + 1; /* JSON has no leading zeros */
    }
    return at > first ? at : NULL;
}

static Bytes past_word(Bytes at, Bytes end) {
    while (at < end && *at >= ' ' && *at <= '~' && *at != '"' && *at != '\\') at++;
    return at;
}

static Bytes past_event(const char *pattern, Bytes at, Bytes end, Found *found) {
    Bytes text = NULL;
    int64_t text_size = 0, value = 0;
    for (;; pattern++) {
        size_t size = strcspn(pattern, "\1\2\3\4");
        if ((size_t)(end - at) < size || memcmp(at, pattern, size)) return NULL;
        Bytes first = at += size;
        if (!*(pattern += size)) break;
        at = *pattern == TEXT ? past_text(at, end) : *pattern == WORD ? past_word(at, end) : past_number(at, end, &value);
        if (!at) return NULL;
        if (*pattern == TEXT) {
            if (text && (at - first != text_size || memcmp(text, first, text_size))) return NULL;
            text = first, text_size = at - first;
        } else if (*pattern == COUNT) {
            if (found->counted == found->room) return NULL;
            found->counts[found->counted++] = value;
        }
    }
    if (!text || found->text_bytes + text_size + 3 > found->room) return NULL;
    memcpy(found->texts + found->text_bytes, text, text_size);
    memcpy(found->texts + found->text_bytes + text_size, "\",\"", 3);
    found->text_bytes += text_size + 3; /* which bounds the events too */
    found->events++;
    return at;
}

static Bytes past_line_end(Bytes at, Bytes end) {
    return end - at >= 2 && at[0] == '\r' && at[1] == '\n' ? at + 2 : NULL;
}

static int hex_digit(unsigned char c) {
    return c >= '0' && c <= '9' ? c - '0' : (c | 32) >= 'a' && (c | 32) <= 'f' ? (c | 32) - 'a' + 10 : -1;
}

static Bytes past_chunk(const char *pattern, Bytes at, Bytes end, Found *found) {
    int64_t size = 0;
    for (Bytes first = at; at < end && at - first < MOST_SIZE_DIGITS && hex_digit(*at) >= 0; at++)
        size = size * 16 + hex_digit(*at);
    if (!size || !(at = past_line_end(at, end)) || size > end - at) return NULL;
    for (Bytes last = at + size; at < last;)
        if (!(at = past_event(pattern, at, last, found))) return NULL;
    return past_line_end(at, end);
}

/* `marks` has three numbers a read: where it ends in `data`, its time, and one that is not used here.
 * Takes whole reads from `read` on, and returns the first that it did not take. */
int64_t skim(const char *pattern, Bytes data, const int64_t *marks, int64_t read, int64_t reads, Found *found) {
    found->events = found->text_bytes = found->counted = found->overtaken = 0;
    for (; read < reads; read++) {
        Found more = *found;
        Bytes at = data + (read ? marks[3 * read - 3] : 0), end = data + marks[3 * read];
        while (at && at < end) at = past_chunk(pattern, at, end, &more);
        if (!at) break;
        for (int64_t event = found->events; event < more.events; event++) {
            more.times_ns[event] = marks[3 * read + 1];
            if (event + 1 < more.events) more.overtaken_events[more.overtaken++] = event;
        }
        *found = more;
    }
    return read;
}

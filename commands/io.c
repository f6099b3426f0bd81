// Reading what people save, and printing text so that it stays text.
#include "commands/job.h"

#include <errno.h>
#include <stdarg.h>
#include <time.h>
#include <unistd.h>

FILE *open_input(const char *path, ph_error *err) {
    FILE *in = strcmp(path, "-") == 0 ? stdin : fopen(path, "rb");
    return in ? in : fail(err, PH_IO, "%s: %s", path, strerror(errno));
}

bool read_line(Buffer *line, bool *has_line, FILE *in, ph_error *err) {
    int c;
    line->size = 0;
    while ((c = getc_unlocked(in)) != EOF && c != '\n') {
        if (line->size == JSON_MAX_BYTES)
            return fail(err, PH_UNSUPPORTED, "a line is past the limit of 256 MiB");
        if (!buffer_add(line, &(char){(char)c}, 1, err)) return false;
        if (span_is(text_of(line), BYTE_ORDER_MARK)) line->size = 0;
    }
    *has_line = c != EOF || line->size;
    if (line->size && text_of(line).data[line->size - 1] == '\r') line->size--;
    return !ferror(in) || fail(err, PH_IO, "cannot read: %s", strerror(errno));
}

bool check_encoding(Span text, bool strict, ph_error *err) {
    if (span_starts(text, "\xFF\xFE") || span_starts(text, "\xFE\xFF"))
        return fail(err, PH_FORMAT, "is UTF-16; save it as UTF-8");
    for (size_t at = 0, size; strict && at < text.size; at += size)
        if (utf8_read(&size, text.data + at, text.size - at) == UTF8_INVALID)
            return fail(err, PH_FORMAT, "is not UTF-8 (byte %zu is 0x%02X); save it as UTF-8", at,
                        (uint8_t)text.data[at]);
    return true;
}

bool flush_output(ph_error *err) {
    return (fflush(stdout) == 0 && !ferror(stdout)) ||
           fail(err, PH_IO, "cannot write the output: %s", strerror(errno));
}

void print_text(Span text) {
    size_t start = 0;
    for (size_t at = 0, size; at < text.size; at += size) {
        int32_t c = utf8_read(&size, text.data + at, text.size - at);
        if (!is_control(c) || c == '\n' || c == '\t' || !isatty(STDOUT_FILENO)) continue;
        fwrite(text.data + start, 1, at - start, stdout);
        printf("\\x%02X", c < 0 ? (uint8_t)text.data[at] : (unsigned)c);
        start = at + size;
    }
    fwrite(text.data + start, 1, text.size - start, stdout);
}

// Enough to keep columns straight for accents, CJK and emoji.
static int columns_of(int32_t c) {
    if (c >= 0x300 && c < 0x370) return 0;
    bool is_wide = (c >= 0x2E80 && c < 0xA4D0) || (c >= 0xAC00 && c < 0xD7A4) ||
                   (c >= 0xFF00 && c < 0xFF61) || c >= 0x1F300;
    return 1 + is_wide;
}

int escape_piece(char *out, size_t size, const ph_tokenizer *tokenizer, int32_t id, int max_columns) {
    if (!tokenizer) return snprintf(out, size, "#%d", id);
    Span piece;
    piece.data = ph_piece(&piece.size, tokenizer, id);
    int columns = 0;
    size_t length = 0;
    for (size_t at = 0, n; at < piece.size; at += n) {
        char shown[16] = "";
        int32_t c = utf8_read(&n, piece.data + at, piece.size - at);
        bool reorders = (c >= 0x2028 && c <= 0x202E) || (c >= 0x2066 && c <= 0x2069); // text direction
        if (c < 0) n = 1;
        int width = c == '\n' || c == '\t' || c == '\\' ? snprintf(shown, sizeof shown, "\\%c",
                                                                   c == '\n'   ? 'n'
                                                                   : c == '\t' ? 't'
                                                                               : '\\')
                    : c < 0x80 && is_control(c)
                        ? snprintf(shown, sizeof shown, "\\x%02X", (uint8_t)piece.data[at])
                    : is_control(c) || reorders ? snprintf(shown, sizeof shown, "\\u%04X", (unsigned)c)
                                                : (memcpy(shown, piece.data + at, n), columns_of(c));
        if (columns + width > max_columns || length + strlen(shown) >= size) break;
        length += (size_t)snprintf(out + length, size - length, "%s", shown);
        columns += width;
    }
    out[length] = 0;
    return columns;
}

void print_json_ids(FILE *out, const int32_t *ids, int count) {
    fputc('[', out);
    for (int i = 0; i < count; i++) fprintf(out, "%s%d", i ? ", " : "", ids[i]);
    fputc(']', out);
}

void print_json_numbers(FILE *out, const double *numbers, int count) {
    fputc('[', out);
    for (int i = 0; i < count; i++) fputs(i ? ", " : "", out), json_write_number(out, numbers[i]);
    fputc(']', out);
}

void print_json_field(FILE *out, const char *key, double number) {
    fprintf(out, ", \"%s\": ", key);
    json_write_number(out, number);
}

void note(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
}

double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

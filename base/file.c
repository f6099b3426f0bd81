#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

bool is_folder(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

bool file_exists(const char *path) {
    struct stat status;
    return lstat(path, &status) == 0; // a broken link exists, so that opening it reports it
}

static bool is_real_content(Span file, ph_error *err) {
    if (span_starts(file, "version https://git-lfs"))
        return fail(err, PH_FORMAT, "is a Git LFS pointer, not the file itself; run `git lfs pull`");
    span_take(&file, BYTE_ORDER_MARK);
    while (span_take(&file, "\n") || span_take(&file, "\r") || span_take(&file, " ")) {
    }
    if (file.size >= 9 && (!strncasecmp(file.data, "<!doctype", 9) || !strncasecmp(file.data, "<html", 5)))
        return fail(err, PH_FORMAT,
                    "is a web page, not the file itself; download it again by its direct link");
    return true;
}

static bool map_descriptor(Span *file, int descriptor, ph_error *err) {
    struct stat status;
    if (fstat(descriptor, &status)) return fail(err, PH_IO, "%s", strerror(errno));
    if (!S_ISREG(status.st_mode)) return fail(err, PH_IO, "is not a regular file");
    if (status.st_size == 0) return fail(err, PH_FORMAT, "is empty (0 bytes); download it again");
    void *data = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (data == MAP_FAILED) return fail(err, PH_IO, "cannot be mapped: %s", strerror(errno));
#ifdef MADV_HUGEPAGE // what is read from disk then comes in huge pages, with far fewer faults and TLB misses
    madvise(data, (size_t)status.st_size, MADV_HUGEPAGE);
#endif
    *file = (Span){data, (size_t)status.st_size};
    return true;
}

bool file_map(Span *file, const char *path, ph_error *err) {
    *file = (Span){0};
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); // do not wait for a pipe's writer
    if (descriptor < 0) return fail(err, PH_IO, "%s", strerror(errno));
    bool ok = map_descriptor(file, descriptor, err) && is_real_content(*file, err);
    close(descriptor);
    if (!ok) file_unmap(file);
    return ok;
}

void file_unmap(Span *file) {
    if (file->data) munmap((void *)file->data, file->size);
    *file = (Span){0};
}

Span read_bytes(Reader *reader, uint64_t count, uint64_t size) {
    uint64_t start = reader->at, bytes;
    if (__builtin_mul_overflow(count, size, &bytes) || __builtin_add_overflow(start, bytes, &reader->at))
        reader->at = UINT64_MAX;
    return reader->at <= reader->file.size ? (Span){reader->file.data + start, bytes} : (Span){0};
}

uint64_t read_uint(Reader *reader, int size) {
    Span bytes = read_bytes(reader, 1, (uint64_t)size);
    uint64_t value = 0;
    if (bytes.data) memcpy(&value, bytes.data, bytes.size);
    return value;
}

float read_float(Reader *reader) {
    uint32_t bits = (uint32_t)read_uint(reader, 4);
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

bool reader_ok(const Reader *reader, ph_error *err) {
    if (reader->at <= reader->file.size) return true;
    return fail(err, PH_FORMAT,
                "is cut short: at least %llu bytes are needed, but it has %zu; download it again",
                (unsigned long long)reader->at, reader->file.size);
}

bool output_open(Output *output, const char *path, ph_error *err) {
    *output = (Output){.path = path};
    struct stat status;
    bool direct = stat(path, &status) == 0 && !S_ISREG(status.st_mode);
    if (!direct) {
        // Replace the file that a link points to, not the link.
        if (!realpath(path, output->target)) snprintf(output->target, sizeof output->target, "%s", path);
        snprintf(output->temporary, sizeof output->temporary, "%s.%ld.part", output->target, (long)getpid());
    }
    output->stream = direct ? fopen(path, "wb") : fopen(output->temporary, "wbx");
    return output->stream || fail(err, PH_IO, "%s: cannot write: %s", path, strerror(errno));
}

bool output_close(Output *output, bool keep, ph_error *err) {
    if (!output->stream) return false;
    bool direct = !output->temporary[0], written = !ferror(output->stream);
    written = fclose(output->stream) == 0 && written;
    output->stream = NULL;
    if (keep && written && (direct || rename(output->temporary, output->target) == 0)) return true;
    if (keep) set_error(err, PH_IO, "%s: cannot write: %s", output->path, strerror(errno));
    if (!direct) remove(output->temporary);
    return false;
}

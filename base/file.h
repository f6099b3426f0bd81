// Mapping a file, reading it without trusting its lengths, and writing one whole or not at all.
#ifndef PHASOR_FILE_H
#define PHASOR_FILE_H

#include "base/error.h"
#include "base/utf8.h"

#include <stdio.h>

bool is_folder(const char *path);
bool file_exists(const char *path);

// Refuses what a failed download leaves behind: an empty file, a Git LFS pointer, a web page.
// The message does not name the path: callers `blame` it once, for every kind of failure.
bool file_map(Span *file, const char *path, ph_error *err);
void file_unmap(Span *file);

// Reading past the end gives zeros and is remembered, so one check can follow many reads.
typedef struct {
    Span file;
    uint64_t at; // past file.size once too much was asked for
} Reader;

// The next count x size bytes; {NULL, 0} if the file ends before them.
Span read_bytes(Reader *reader, uint64_t count, uint64_t size);
uint64_t read_uint(Reader *reader, int size); // little-endian, 1 to 8 bytes
float read_float(Reader *reader);

// Fails with the bytes needed and the bytes found.
bool reader_ok(const Reader *reader, ph_error *err);

// A file that takes its name only once it is complete. A device or a pipe is written directly.
typedef struct {
    FILE *stream;
    const char *path;
    char target[4096], temporary[4128];
} Output;

bool output_open(Output *output, const char *path, ph_error *err);

// Gives the file its name if `keep` is true and every write worked, else removes it. Returns
// whether it was kept. Leaves `err` alone if `keep` is false. Accepts a zeroed Output.
bool output_close(Output *output, bool keep, ph_error *err);

#endif

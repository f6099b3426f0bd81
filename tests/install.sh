#!/bin/sh
# Installs from `make dist`'s archive and from a clone, removes the source, and uses what is left.
set -eu
top=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

make -s dist
mv phasor-*.tar.gz "$work"
cd "$work"
tar xzf phasor-*.tar.gz && rm phasor-*.tar.gz && mv phasor-* archive
git clone --quiet "file://$top" clone

for source in archive clone; do
    prefix="$work/from $source"
    make -s -C $source demo >story && grep -q "^Once upon a time. *[a-z]" story || exit 1
    make -s -C $source install DESTDIR="$work/stage" PREFIX=/opt/phasor
    make -s -C $source uninstall DESTDIR="$work/stage" PREFIX=/opt/phasor
    test -z "$(find stage ! -type d)"
    make -s -C $source install PREFIX="$prefix"
    rm -rf $source

    "$prefix/bin/phasor" --version
    "$prefix/bin/phasor" "$prefix/share/phasor/tales.gguf" -t 0 --max-new 20 | grep "^Once upon a time"
    grep -q "$prefix/share/phasor/tales.gguf" "$prefix/share/man/man1/phasor.1"
    test -z "$(nm -D --defined-only "$prefix/lib/libphasor.so" | grep -v ' ph_')"
done

# pkg-config escapes the space in the prefix for a shell, hence the eval.
export PKG_CONFIG_PATH="$prefix/lib/pkgconfig" LD_LIBRARY_PATH="$prefix/lib"
model="$prefix/share/phasor/tales.gguf"
eval "cc \"\$top/examples/generate.c\" -o shared $(pkg-config --cflags --libs phasor)"
eval "cc \"\$top/examples/generate.c\" -o static -static $(pkg-config --static --cflags --libs phasor)" 2>/dev/null
eval "cc \"\$top/examples/observe.c\" -o observe $(pkg-config --cflags --libs phasor)"
"$prefix/bin/phasor" "$model" -i "One day" -t 0.7 -s 1 --max-new 100 >expected
./shared "$model" "One day" | cmp - expected
./static "$model" "One day" | cmp - expected
test "$(./observe "$model" "Tom had a red ball" | grep -c '^layer')" = 6

echo '#include <model.h>
int main(int, char **argv) { ph_error err; return !ph_model_load(argv[1], nullptr, &err); }' >from.cpp
eval "c++ -Wall -Wextra -pedantic -Werror from.cpp -o cpp $(pkg-config --cflags --libs phasor)"
./cpp "$model"

# The manual's recipe for many processes gives what one process does.
seq 60 | sed 's/.*/{"prompt": "Tom had & cats", "id": &, "seed": &, "max_new": 20}/' >prompts.jsonl
"$prefix/bin/phasor" "$model" --prompts prompts.jsonl | sed 's/^{"line": [0-9]*//' >expected
parallel -q --pipe -N 16 --keep-order "$prefix/bin/phasor" "$model" -j 1 --prompts - <prompts.jsonl | sed 's/^{"line": [0-9]*//' | cmp - expected
test "$(wc -l <expected)" -eq 60
echo "install: ok"

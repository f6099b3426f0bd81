#!/bin/sh
# clang-format, clang-tidy, ruff and mypy. The last two come from `make test-reference`'s environment.
set -eu
PATH=$PWD/build/python/bin:$PATH
make -s build/report.inc
git ls-files '*.c' '*.h' | xargs clang-format --dry-run --Werror

flags="-std=c11 -D_GNU_SOURCE -I. -Ibuild -fopenmp -Wall -Wextra -Wshadow -Wno-missing-field-initializers"
# shellcheck disable=SC2086
{
    git ls-files '*.c' | xargs -P 2 -I {} clang-tidy --quiet {} -- $flags
    clang-tidy --quiet kernels/kernels.c -- $flags -DISA_avx2 -march=haswell
    clang-tidy --quiet kernels/kernels.c -- $flags -DISA_avx512 -march=cooperlake
    clang-tidy --quiet kernels/kernels.c -- $flags -DISA_neon --target=aarch64-linux-gnu -march=armv8.2-a+dotprod
}

ruff format --check --quiet
ruff check --quiet
mypy export.py tools/*.py bench/*.py examples/*.py

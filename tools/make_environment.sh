#!/bin/sh
# Makes the pinned Python environment for `make test-reference` in the given folder.
set -eu
folder=$1
case $folder in /*) ;; *) folder=$PWD/$folder ;; esac
rm -rf "$folder"

if command -v micromamba >/dev/null; then
    # conda-forge has a PyTorch without CUDA, and llama.cpp's tools.
    micromamba create --quiet --yes --prefix "$folder" --channel conda-forge python=3.12 pip pytorch-cpu=2.13.0 llama.cpp=9222
else
    echo "No micromamba: using python3 (3.12 or later). Tests that need llama.cpp will be skipped." >&2
    python3 -m venv "$folder"
    "$folder/bin/python" -m pip install --quiet torch==2.13.0
fi
"$folder/bin/python" -m pip install --quiet --requirement tests/reference/requirements.txt
"$folder/bin/python" -m pip install --quiet --no-deps trl==1.21.0 # only for its copies of chat templates

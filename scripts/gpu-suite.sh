#!/usr/bin/env bash
# Runs the Rust tests that need a GPU. They read the whole card's memory use, so nothing else may be using it.
#
#   scripts/gpu-suite.sh [WORD]                     build and run them, or only those whose names contain WORD
#   scripts/gpu-suite.sh --build FOLDER             only build them, into FOLDER; this needs no GPU
#   scripts/gpu-suite.sh --prebuilt FOLDER [WORD]   run what was built; this needs Python, but no Rust
exec python3 "$(dirname "$0")/run_tests.py" --needing "a GPU" "$@"

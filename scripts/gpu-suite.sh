#!/usr/bin/env bash
# Runs the tests that need a GPU: the ignored tests named gpu_* of lowtide-cuda and lowtide.
#
#   scripts/gpu-suite.sh [WORD]                     build with cargo, and run (the tests whose names contain WORD)
#   scripts/gpu-suite.sh --build FOLDER             only build, into FOLDER; this needs no GPU
#   scripts/gpu-suite.sh --prebuilt FOLDER [WORD]   run what was built; this needs no Rust
#
# Each test has a process of its own, since most are about the process's CUDA context. They read the whole card's memory
# use, so nothing else may be using the GPU. It goes on after a failure.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
seconds_per_test=${LOWTIDE_TEST_SECONDS:-900}

# The binaries are named after their crate, whose folder they run in.
build() {
    local folder=$1 crate binary
    mkdir -p "$folder"
    for crate in lowtide-cuda lowtide; do
        rm -f "$folder/$crate".*.test
        (cd "$root" && cargo test --no-run --tests --message-format=json-render-diagnostics -p "$crate") |
            sed -n 's/.*"executable":"\([^"]*\)".*/\1/p' |
            while read -r binary; do
                if [[ -n $(gpu_tests "$binary") ]]; then
                    strip -o "$folder/$crate.$(basename "$binary").test" "$binary"
                fi
            done
    done
}

gpu_tests() {
    "$1" --list --ignored --format terse | sed -n -E 's/^((.*::)?gpu_[^:]*): test$/\1/p'
}

run_test() {
    local binary=$1 name=$2 crate outcome=passed start=$SECONDS output
    crate=$(basename "$binary")
    output=$(cd "$root/crates/${crate%%.*}" && timeout "$seconds_per_test" "$binary" --ignored --exact --nocapture "$name" 2>&1) ||
        outcome=FAILED
    if [[ $outcome == passed && $output == *"skipped: "* ]]; then outcome=skipped; fi
    echo "$outcome $name ($((SECONDS - start)) s)" | tee -a "$work/outcomes"
    sed -E '/^(running 1 test|test .*ok|test result: ok.*|ok|)$/d; s/^/    /' <<<"$output"
}

run() {
    local folder word=${2:-} binary name
    folder=$(cd "$1" && pwd)
    nvidia-smi --query-gpu=name,driver_version --format=csv,noheader
    export LOWTIDE_CACHE_DIR=${LOWTIDE_CACHE_DIR:-$work/cache}
    touch "$work/outcomes"
    # The operator suites spend their time compiling and measure no memory, so they can run side by side.
    for together in true false; do
        for binary in "$folder"/*.test; do
            for name in $(gpu_tests "$binary"); do
                case $together:$name in
                    true:*gpu_operators_*) [[ $name != *"$word"* ]] || run_test "$binary" "$name" & ;;
                    true:* | false:*gpu_operators_*) ;;
                    *) [[ $name != *"$word"* ]] || run_test "$binary" "$name" ;;
                esac
            done
        done
        wait
    done
    echo
    cut -d' ' -f1 "$work/outcomes" | sort | uniq -c
    ! grep '^FAILED' "$work/outcomes" && grep -q '^passed' "$work/outcomes"
}

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
case ${1:-} in
    --build) build "${2:?give a folder}" ;;
    --prebuilt) run "${2:?give a folder}" "${3:-}" ;;
    -*) sed -n '2,9s/^# \?//p' "$0" >&2 && exit 2 ;;
    *) build "$work/tests"; run "$work/tests" "${1:-}" ;;
esac

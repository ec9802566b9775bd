#!/usr/bin/env bash
# Tests the C and C++ interfaces as their users meet them: installed to a prefix.
#
#     run.sh [--prefix FOLDER] [--valgrind] [--require-gpu]
#
# Without --prefix it installs the dev profile to a temporary one. It needs cmake, make, a C and C++ compiler, binutils,
# pkg-config and libavcodec. Leaks are looked for with LeakSanitizer, or on request with the slower valgrind.
# shellcheck disable=SC2317 # `step` calls the tests by name.
set -uo pipefail

tests=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
prefix='' with_valgrind=false require_gpu=false
while (($#)); do
    case $1 in
    --prefix) prefix=$(cd "${2:?give a folder}" && pwd) && shift || exit 2 ;;
    --valgrind) with_valgrind=true ;;
    --require-gpu) require_gpu=true ;;
    *) echo "usage: run.sh [--prefix FOLDER] [--valgrind] [--require-gpu]" >&2 && exit 2 ;;
    esac
    shift
done

cd "$tests/../../.." || exit 2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
: "${CC:=cc}" "${CXX:=c++}"
strict=(-Wall -Wextra -Wpedantic -Werror)
digits=examples/digits/digits.pt
results=$work/results
export RUST_BACKTRACE=0

record() { echo "$*" | tee -a "$results"; }

# Runs a command as one test, and shows its output if it fails.
step() {
    "$@" >"$work/output" 2>&1 && record "passed $1" && return
    sed 's/^/  /' "$work/output"
    record "failed $1"
    return 1
}

# The same, where a tool is there.
step_with() {
    if command -v "$1" >/dev/null; then step "$2"; else record "skipped $2: there is no $1"; fi
}

# Runs a program that prints a line for each of its own tests.
program() {
    timeout 300 "$@" >"$work/output" 2>&1
    local status=$?
    tee -a "$results" <"$work/output"
    ((status == 0)) && grep -qE '^(passed|failed|skipped) ' "$work/output" && return
    record "failed $*: it ended with status $status"
}

count() { grep -c "^$1 " "$results"; }

finish() {
    if $require_gpu && grep -q 'there is no GPU' "$results"; then record "failed a GPU is required"; fi
    echo "$(count passed) passed, $(count failed) failed, $(count skipped) skipped"
    exit $(($(count failed) > 0))
}

the_header_is_up_to_date() {
    cargo run --quiet --locked --manifest-path crates/lowtide-c/header/Cargo.toml --target-dir target/header
}

it_installs_to_a_prefix_that_can_be_moved() {
    scripts/install-c.sh --dev "$work/first place" && mv "$work/first place" "$prefix"
}

# Padding would hold stray bytes, which a later release could take for a field.
the_c_header_is_strict_c99_without_padding() {
    "$CC" -std=c99 "${strict[@]}" -Wpadded -Wstrict-prototypes -fsyntax-only -x c "$prefix/include/lowtide.h"
}

the_cpp_header_is_strict_cpp20() {
    "$CXX" -std=c++20 "${strict[@]}" -Wconversion -Wsign-conversion -Wold-style-cast -Wshadow -fsyntax-only \
        -I"$prefix/include" -x c++ - <<<'#include <lowtide.hpp>'
}

exports_match_the_header() {
    diff <(grep -v '^ *//' "$prefix/include/lowtide.h" | grep -oP 'lowtide_\w+(?=\()' | sort) \
        <(nm --defined-only "$@" | awk 'NF == 3 { print $3 }' | sort)
}

the_shared_library_exports_only_the_header() {
    exports_match_the_header --dynamic "$library" && grep 'SONAME.*\[liblowtide\.so\.0\]' <(readelf -d "$library")
}

the_static_library_exports_only_the_header() { exports_match_the_header --extern-only "$prefix/lib/liblowtide.a"; }

build() {
    cmake -S "$1" -B "$2" -DCMAKE_PREFIX_PATH="$prefix" "${@:3}" && cmake --build "$2" --parallel "$(nproc)"
}

the_examples_build_with_cmake() { build examples/cpp "$work/examples" -DCMAKE_CXX_FLAGS="${strict[*]}"; }
the_tests_build_with_cmake() { build "$tests" "$work/tests"; }

passes() { "$@" | tee "$work/lines" && grep -q '^passed ' "$work/lines" && ! grep -q '^failed ' "$work/lines"; }

a_program_builds_with_pkg_config() {
    local flags
    read -ra flags < <(PKG_CONFIG_PATH=$prefix/lib/pkgconfig pkg-config --cflags --libs 'lowtide >= 0.1')
    "$CC" "$tests/c_api.c" "${flags[@]}" -lm -o "$work/configured" &&
        LD_LIBRARY_PATH=$prefix/lib passes "$work/configured"
}

a_program_links_statically_with_cmake() {
    passes "$work/tests/c_api_static" && ! grep liblowtide <(readelf -d "$work/tests/c_api_static")
}

# The other library comes first and whole, so that every name that the two could share is defined by it.
the_static_library_links_beside_another_rust_library() {
    rustc --crate-type staticlib --crate-name other -o "$work/libother.a" - \
        <<<'#[no_mangle] extern "C" fn other() -> bool { std::panic::catch_unwind(|| panic!()).is_err() }' &&
        "$CC" -I"$prefix/include" "$tests/c_api.c" -Wl,--gc-sections,--strip-debug,--undefined=other,--whole-archive \
            "$work/libother.a" "$prefix/lib/liblowtide.a" -Wl,--no-whole-archive -lpthread -ldl -lm -o "$work/beside" &&
        passes "$work/beside"
}

# A checker counts only if it finds a leak that is planted.
leak_checker_works() {
    "$CC" -x c -include stdlib.h -o "$work/leak" - <<<'int main(void) { for (int n = 9; n-- && malloc(99);) {} }'
    "${leak_check[@]}" "$work/leak" >"$work/leaked" 2>&1
    grep -qE 'Direct leak|definitely lost' "$work/leaked"
}

check_frames() {
    "$@" "$work/examples/frames" "$digits" | tee "$work/lines" &&
        [[ $(grep -cE '^shown (.), seen \1 ' "$work/lines") == 10 ]]
}

# The leak checkers would count what the CUDA driver keeps, so this run has a stand-in for it that finds no GPU.
the_frames_example_sees_every_digit() {
    mkdir "$work/no-gpu" &&
        "$CC" -shared -fPIC -x c -o "$work/no-gpu/libcuda.so.1" - <<<'int cuInit(unsigned flags) { return 100; }' &&
        LD_LIBRARY_PATH=$work/no-gpu check_frames "${leak_check[@]}"
}

the_frames_example_sees_every_digit_on_the_gpu() { check_frames && grep '^running on CUDA' "$work/lines"; }

check_cameras() {
    local video=examples/digits/digits.mp4
    "$work/examples/cameras" "$1" "$digits" $video $video $video | tee "$work/lines" &&
        [[ $(grep -c '^camera . frame' "$work/lines") == 90 && $(grep -c ': 30 frames, 0 dropped' "$work/lines") == 3 ]]
}

the_cameras_example_reads_three_videos() { check_cameras cpu; }
the_cameras_example_reads_three_videos_on_the_gpu() { check_cameras cuda; }

the_reload_example_runs() { "${leak_check[@]}" "$work/examples/reload" "$digits" 3 32; }

the_reload_example_shows_flat_memory() {
    "$work/examples/reload" "$digits" 30 | tee "$work/lines" &&
        awk '/^round/ { if (++rounds == 3) early = $8; last = $8 }
             END { exit !(rounds == 30 && early > 0 && last - early < 0.5) }' "$work/lines"
}

step_with cargo the_header_is_up_to_date
if [[ -z $prefix ]]; then
    prefix=$work/prefix
    step it_installs_to_a_prefix_that_can_be_moved || finish
fi
library=$prefix/lib/liblowtide.so
step the_c_header_is_strict_c99_without_padding
step the_cpp_header_is_strict_cpp20
step the_shared_library_exports_only_the_header
step the_examples_build_with_cmake
step the_tests_build_with_cmake || finish
step_with pkg-config a_program_builds_with_pkg_config
if [[ -e $prefix/lib/liblowtide.a ]]; then
    step the_static_library_exports_only_the_header
    step a_program_links_statically_with_cmake
    step_with rustc the_static_library_links_beside_another_rust_library
else
    record "skipped the static library: it is not installed"
fi

leak_check=(env "LD_PRELOAD=$("$CC" -print-file-name=liblsan.so)")
if $with_valgrind; then leak_check=(valgrind --quiet --leak-check=full --fair-sched=yes --error-exitcode=1); fi
if leak_checker_works; then
    record "passed leak_checker_works"
else
    record "skipped looking for leaks: ${leak_check[*]} does not work here"
    leak_check=(env)
fi
for name in c_api c_errors c_feeds cpp_api feeds; do program "${leak_check[@]}" "$work/tests/$name"; done
step the_frames_example_sees_every_digit
step the_cameras_example_reads_three_videos
step the_reload_example_runs
step the_reload_example_shows_flat_memory
program "$work/tests/lifetimes"
program "$work/tests/allocations"
program "$work/tests/unload" "$library" cpu 100

# With an empty cache of kernels, the first round also loads the compiler and starts its threads.
export LOWTIDE_CACHE_DIR=$work/kernels
program "$work/tests/unload" "$library" cuda 100
program "$work/tests/feeds" cuda
program "$work/tests/gpu"
if grep -q 'there is no GPU' "$work/output"; then
    record "skipped the examples on a GPU: there is no GPU"
else
    step the_frames_example_sees_every_digit_on_the_gpu
    step the_cameras_example_reads_three_videos_on_the_gpu
fi
finish

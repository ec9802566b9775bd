#!/usr/bin/env bash
# Fuzzes each target for some seconds of processor time, and fails if it finds a panic, a crash or a slow input.
#
#   fuzz/run.sh [SECONDS [TARGET]...]    600 seconds for every target by default
#
# It needs `cargo install cargo-fuzz` and Python 3. Stable Rust will do: the parsers have no unsafe code, so no
# sanitizer is used. Findings go to fuzz/artifacts/TARGET, and `cargo fuzz run -s none TARGET FILE` replays one.
set -euo pipefail
cd "$(dirname "$0")"

seconds=${1:-600}
targets=("${@:2}")
[[ ${#targets[@]} -gt 0 ]] || mapfile -t targets < <(cargo fuzz list)

[[ -d corpus ]] || python3 seed.py
cargo fuzz build --sanitizer none --codegen-units 16
programs=target/$(rustc --print host-tuple)/release

status=0
for target in "${targets[@]}"; do
    findings=artifacts/$target log=artifacts/$target.log
    mkdir -p "$findings"
    # libFuzzer's own limit is on the clock, which says little on a busy machine.
    (
        ulimit -c 0
        ulimit -S -t "$seconds"
        LOWTIDE_FUZZ_FINDINGS=$findings exec "$programs/$target" "corpus/$target" -artifact_prefix="$findings/" \
            -len_control=0 -timeout=300 -report_slow_units=300 -rss_limit_mb=1024 -malloc_limit_mb=256
    ) 2>"$log" || true
    echo "$target: $(grep -a '^#[0-9]' "$log" | tail -1)"
    grep -a -e '^finding' -e '^==.*ERROR' "$log" || true
    [[ -z $(ls "$findings") ]] || status=1
done
exit $status

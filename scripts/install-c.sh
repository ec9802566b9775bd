#!/usr/bin/env bash
# Builds lowtide's C and C++ interfaces, and installs them to a prefix.
set -euo pipefail

usage() {
    cat <<'END'
Usage: scripts/install-c.sh [--dev] [--no-static] PREFIX

Installs liblowtide.so, liblowtide.a, the headers, a CMake package and a pkg-config file. It needs Linux, cargo, a C
compiler and binutils.

  --dev        Use cargo's dev profile, which builds sooner than release
  --no-static  Leave out liblowtide.a
END
}

fail() {
    echo "install-c.sh: $1" >&2
    exit 2
}

profile=release with_static=true prefix=
for argument in "$@"; do
    case $argument in
    --dev) profile=dev ;;
    --no-static) with_static=false ;;
    -h | --help) usage && exit ;;
    -*) fail "$argument is not an option. See --help" ;;
    *) [[ -z $prefix ]] || fail "give one prefix. See --help"; prefix=$argument ;;
    esac
done
[[ -n $prefix ]] || fail "give the prefix to install to, such as /usr/local. See --help"
[[ $(uname) == Linux ]] || fail "the libraries can be made only on Linux"
for tool in cargo "${CC:-cc}" ld objcopy ar nm; do
    command -v "$tool" >/dev/null || fail "$tool is not on the PATH. It needs cargo, a C compiler and binutils"
done
mkdir -p "$prefix"/{include/lowtide,lib/cmake/lowtide,lib/pkgconfig}

crate=$(cd "$(dirname "${BASH_SOURCE[0]}")/../crates/lowtide-c" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# The number in the soname changes only if a program built for an earlier release would stop working.
soname=liblowtide.so.0
system_libraries=(-lpthread -ldl -lrt -lm)

cargo build --manifest-path "$crate/Cargo.toml" --profile $profile --message-format json-render-diagnostics >"$work/log"
archive=$(grep -o '"[^"]*/liblowtide_c\.a"' "$work/log" | tr -d '"')
version=$(cargo pkgid --manifest-path "$crate/Cargo.toml" | sed 's/.*[#@]//')

# Cargo's archive exports all of Rust's standard library, which would clash with another Rust library's. So the code
# that the header's functions reach is merged into one object, and every other name in it is made local. Section groups
# are dissolved, or the final link would drop ours in favour of the other library's, which our local names cannot reach.
grep -oP '^[a-z].*?\b\Klowtide_\w+(?=\()' "$crate/include/lowtide.h" >"$work/exports"
sed 's/^/--require-defined=/' "$work/exports" >"$work/roots"
ld --relocatable --gc-sections --force-group-allocation --strip-debug "@$work/roots" "$archive" -o "$work/merged.o"
objcopy --keep-global-symbols="$work/exports" --remove-section=.llvmbc --remove-section=.llvmcmd \
    "$work/merged.o" "$work/lowtide.o"

# Older linkers export their own symbols, such as _end, from a library. This version script hides them.
echo '{ global: lowtide_*; local: *; };' >"$work/exports.map"
link=(-shared "-Wl,-soname,$soname,--version-script=$work/exports.map,--gc-sections,--as-needed")
link+=("-Wl,-z,defs,-z,relro,-z,now,-z,noexecstack")
[[ $profile == dev ]] || link+=(-s)
"${CC:-cc}" "${link[@]}" "$work/lowtide.o" "${system_libraries[@]}" -o "$work/liblowtide.so"

install -m 755 "$work/liblowtide.so" "$prefix/lib/liblowtide.so.$version"
ln -sf "liblowtide.so.$version" "$prefix/lib/$soname"
ln -sf $soname "$prefix/lib/liblowtide.so"
if $with_static; then
    ar rcsD "$work/liblowtide.a" "$work/lowtide.o"
    install -m 644 "$work/liblowtide.a" "$prefix/lib"
fi
install -m 644 "$crate"/include/lowtide.{h,hpp} "$prefix/include"
install -m 644 "$crate"/include/lowtide/*.hpp "$prefix/include/lowtide"
for file in cmake/lowtide/lowtide-config{,-version}.cmake pkgconfig/lowtide.pc; do
    sed "s/@VERSION@/$version/; s/@SONAME@/$soname/; s/@SYSTEM_LIBRARIES@/${system_libraries[*]}/" \
        "$crate/packaging/${file##*/}" >"$work/filled"
    install -m 644 "$work/filled" "$prefix/lib/$file"
done
echo "Installed lowtide $version in $prefix"

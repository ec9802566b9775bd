"""Writes include/lowtide.h from the Rust source, or with --check fails if it is out of date.

It reads the few forms that the crate uses, as rustfmt lays them out, and stops at any other `pub` item or type.
"""

import argparse
import difflib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

CRATE = Path(__file__).resolve().parent
HEADER = CRATE / "include/lowtide.h"
SECTIONS = ["error", "device", "options", "value", "tensor", "runtime", "model", "description", "memory"]
SECTIONS += ["feed_options", "feed", "feed_group"]
WIDTH = 120

TYPES = {
    "bool": "bool",
    "i32": "int32_t",
    "i64": "int64_t",
    "usize": "size_t",
    "f32": "float",
    "f64": "double",
    "c_char": "char",
    "c_void": "void",
    "Text": "const char *",
    "Buffer": "void *",
    "Status": "lowtide_error *",
}
POINTER = re.compile(r"(?:\*mut |Handle<|Record<|Out<)(.+?)>?")
CONST_POINTER = re.compile(r"(?:\*const |Lent<|Items<|Versioned<)(.+?)>?")
ITEM = re.compile(r"((?:^(?:///|#\[).*\n)*)^pub ([^{;]*)(?:;|\{\n((?:.*\n)*?)\})", re.MULTILINE)
FIELD = re.compile(r"((?: *///.*\n)*) *(?:pub )?(\w+): (.+),\n")


def c_type(rust: str) -> str:
    if match := POINTER.fullmatch(rust):
        return join(c_type(match[1]), "*")
    if match := CONST_POINTER.fullmatch(rust):
        target = c_type(match[1])
        return f"{target}const *" if target.endswith("*") else f"const {target} *"
    return rust if re.fullmatch(r"lowtide_\w+", rust) else TYPES[rust]


def join(type_name: str, name: str) -> str:
    return type_name + name if type_name.endswith("*") else f"{type_name} {name}"


def declare(name: str, rust: str) -> str:
    array = re.fullmatch(r"\[(.+); (\d+)\]", rust)
    return join(c_type(array[1]), f"{name}[{array[2]}]") if array else join(c_type(rust), name)


def comment(prefix: str, indent: str = "") -> str:
    return "".join(f"{indent}///{line}\n" for line in re.findall(r"///(.*)", prefix))


def function(name: str, parameters: str, result: str | None) -> str:
    declared = [declare(*pair) for pair in re.findall(r"(\w+): ([^,]+)", parameters)] or ["void"]
    opening = join(c_type(result) if result else "void", f"{name}(")
    line = f"{opening}{', '.join(declared)});"
    return line if len(line) <= WIDTH else opening + ",".join(f"\n    {each}" for each in declared) + ");"


def struct(name: str, body: str) -> str:
    fields = "".join(
        f"{comment(docs, '    ')}    {declare(field, rust)};\n" for docs, field, rust in FIELD.findall(body)
    )
    return f"typedef struct {name} {{\n{fields}}} {name};"


def declarations(source: str) -> Iterator[str]:
    items = [(prefix, " ".join(head.split()), body) for prefix, head, body in ITEM.findall(source)]
    for prefix, head, body in items:
        if match := re.fullmatch(r'extern "C" fn (\w+)\((.*)\)(?: -> (.+))?', head):
            yield comment(prefix) + function(match[1], match[2], match[3])
        elif match := re.fullmatch(r"struct (\w+)", head):
            is_opaque = "#[repr(C)]" not in prefix
            yield comment(prefix) + (f"typedef struct {match[1]} {match[1]};" if is_opaque else struct(match[1], body))
        elif match := re.fullmatch(r"type (\w+) = (\w+)", head):
            constants = "".join(
                f"{comment(docs, '    ')}    {constant[1]} = {constant[2]},\n"
                for docs, other, _ in items
                if (constant := re.fullmatch(rf"const (\w+): {match[1]} = (\d+)", other))
            )
            # A C enum's size is up to the compiler, so enums only name the numbers.
            enum = f"\nenum {{\n{constants}}};" if constants else ""
            yield f"{comment(prefix)}typedef {declare(match[1], match[2])};{enum}"
        elif match := re.fullmatch(r"const (LOWTIDE_\w+): usize = (\d+)", head):
            yield f"{comment(prefix)}#define {match[1]} {match[2]}"
        elif not re.fullmatch(r"const LOWTIDE_\w+: lowtide_\w+ = \d+", head):
            sys.exit(f"cannot write `pub {head}` in C")


def header() -> str:
    parts = [
        (CRATE / "preamble.h").read_text(),
        "/* Written by generate_header.py from the Rust source. Do not edit. */\n",
        "#ifndef LOWTIDE_H\n#define LOWTIDE_H\n",
        "#include <stdbool.h>\n#include <stddef.h>\n#include <stdint.h>\n",
        '#ifdef __cplusplus\nextern "C" {\n#endif\n',
    ]
    for section in SECTIONS:
        source = (CRATE / f"src/{section}.rs").read_text()
        title = source.splitlines()[0].removeprefix("//! ")
        parts.append(f"/* ---- {title} ---- */\n")
        parts.extend(f"{declaration}\n" for declaration in declarations(source))
    return "\n".join([*parts, "#ifdef __cplusplus\n}\n#endif\n", "#endif\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="change nothing")
    if not parser.parse_args().check:
        HEADER.write_text(header())
    elif drift := list(difflib.unified_diff(HEADER.read_text().splitlines(), header().splitlines(), lineterm="")):
        sys.exit("\n".join([*drift, f"{HEADER.name} is out of date. Run {Path(__file__).name}"]))


if __name__ == "__main__":
    main()

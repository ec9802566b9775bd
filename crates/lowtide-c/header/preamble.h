/* lowtide: an inference runtime that tells you the memory first, never exceeds it, and gives it all back.
 *
 * Errors     A function that returns `lowtide_error *` returns NULL if it succeeds. If it fails, it sets its result to
 *            zero or NULL. Other functions give zero, false or NULL for a NULL handle or a value of the wrong kind.
 * Ownership  Every handle, error, description, plan, report, frame and batch that you receive is yours to free, with
 *            the `_free` function of its type. Those take NULL. What a struct's fields point to goes with it. Functions
 *            keep nothing that you pass, except the memory and stream of a blob, and an adopted CUDA context.
 * Options    Fill a struct with zeros, set `struct_size` to its `sizeof`, then set the fields that you need. Zero is
 *            always the default, and NULL options are all defaults. Structs grow only at their ends, so a program
 *            works with every later release. `struct_size` in a struct that you receive tells which fields it has.
 * Threads    Any thread may use any handle, several at once, until it is freed.
 * Text       Strings are UTF-8 and end in a zero byte. Paths may be any bytes.
 */

/* Written by cbindgen from the Rust source. Do not edit. */

#ifndef LOWTIDE_H
#define LOWTIDE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

//! The C interface of lowtide.
//!
//! The program in `header/` writes `include/lowtide.h` from the `pub` items of these modules, so their names and doc
//! comments are written for C. The first line of each module becomes a heading there. A released item never changes,
//! and a struct grows only at its end.
//!
//! The exported functions are safe Rust. What the header requires of C's callers is carried by the types in
//! `pointer` and `handle`.
//!
//! Read the files in this order: `pointer`, `handle`, `error`, `device`, `options`, `value`, `tensor`, `runtime`,
//! `arguments`, `model`, `description`, `memory`, `feed_options`, `feed` and `feed_group`. Each one uses only those
//! before it.

#![expect(non_camel_case_types, reason = "the names are those of the header")]

mod arguments;
mod description;
mod device;
mod error;
mod feed;
mod feed_group;
mod feed_options;
mod handle;
mod memory;
mod model;
mod options;
mod pointer;
mod runtime;
mod tensor;
mod value;

const _: () = assert!(usize::BITS == 64, "shapes are lent to C as arrays of int64_t");

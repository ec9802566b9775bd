//! The C interface of lowtide.
//!
//! `generate_header.py` writes `include/lowtide.h` from the `pub` items of these modules, with their documentation, so
//! both are spelled for C. A released item never changes, and a struct grows only at its end.
//!
//! Exported functions are safe Rust. What C's callers promise is carried by the types of [`pointer`] and [`handle`].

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

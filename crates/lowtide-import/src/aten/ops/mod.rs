//! The tables of PyTorch operators, with one file for each family.
//!
//! Each file starts with its table, `OPERATORS`, and continues with the lowerings that are too long for a closure.
//! [`entry`](super::entry) explains a row of the table. In a lowering, `c` is the [`Call`](super::call::Call) and `b`
//! is the graph's [`Builder`](lowtide_ir::Builder).

mod activation;
mod arithmetic;
mod attention;
mod convert;
mod convolution;
mod einsum;
mod factory;
mod indexing;
mod linear;
mod math;
mod metadata;
mod movement;
mod normalization;
mod pooling;
mod recurrent;
mod reduction;
mod resize;
mod scatter;
mod search;
mod slicing;
mod view;

use super::entry::Entry;

pub(super) const FAMILIES: &[&[Entry]] = &[
    activation::OPERATORS,
    arithmetic::OPERATORS,
    attention::OPERATORS,
    convert::OPERATORS,
    convolution::OPERATORS,
    einsum::OPERATORS,
    factory::OPERATORS,
    indexing::OPERATORS,
    linear::OPERATORS,
    math::OPERATORS,
    metadata::OPERATORS,
    movement::OPERATORS,
    normalization::OPERATORS,
    pooling::OPERATORS,
    recurrent::OPERATORS,
    reduction::OPERATORS,
    resize::OPERATORS,
    scatter::OPERATORS,
    search::OPERATORS,
    slicing::OPERATORS,
    view::OPERATORS,
];

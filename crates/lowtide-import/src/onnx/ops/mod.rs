//! The tables of ONNX operators, with one file for each family.
//!
//! Each table entry names an operator and the function that lowers it. See [`operator`](super::operator) for what an
//! entry can declare, and CONTRIBUTING.md for how to add one.

mod activation;
mod attention;
mod common;
mod control;
mod convolution;
mod create;
mod index;
mod linear;
mod loss;
mod math;
mod microsoft;
mod normalization;
mod pooling;
mod quantized;
mod recurrent;
mod reduce;
mod resize;
mod sampling;
mod scatter;
mod sequence;
mod shape;
mod signal;

use super::model::{Node, OperatorId};
use super::operator::Operator;

const FAMILIES: &[&[Operator]] = &[
    activation::OPERATORS,
    attention::OPERATORS,
    convolution::OPERATORS,
    create::OPERATORS,
    index::OPERATORS,
    linear::OPERATORS,
    loss::OPERATORS,
    math::OPERATORS,
    microsoft::OPERATORS,
    normalization::OPERATORS,
    pooling::OPERATORS,
    quantized::OPERATORS,
    recurrent::OPERATORS,
    reduce::OPERATORS,
    resize::OPERATORS,
    sampling::OPERATORS,
    scatter::OPERATORS,
    sequence::OPERATORS,
    shape::OPERATORS,
    signal::OPERATORS,
    control::OPERATORS,
];

/// Every entry of the tables, with its position.
pub fn all() -> impl Iterator<Item = (OperatorId, &'static Operator)> {
    FAMILIES.iter().zip(0..).flat_map(|(table, family)| {
        table.iter().zip(0..).map(move |(operator, row)| (OperatorId { family, row }, operator))
    })
}

/// The entry for `node`, if lowtide has its operator.
pub fn entry(node: &Node) -> Option<&'static Operator> {
    node.operator.map(|OperatorId { family, row }| &FAMILIES[usize::from(family)][usize::from(row)])
}

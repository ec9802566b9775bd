//! Parses TensorFlow's protobuf messages, keeping only what inference needs.
//!
//! [`data_type`], [`tensor`], [`node`], [`graph`] and [`saved_model`] read the binary format, each building on those
//! before it. A file in the text format is first translated to binary by [`text`], with the help of [`schema`],
//! [`scanner`] and [`text_elements`].

mod data_type;
mod fields;
mod graph;
mod node;
mod saved_model;
mod scanner;
mod schema;
mod tensor;
mod text;
mod text_elements;

pub(super) use data_type::DataType;
pub(super) use graph::{FunctionDef, GraphDef, Library, Reference};
use lowtide_error::Result;
use lowtide_ir::Budget;
pub(super) use node::{Attribute, NodeDef};
pub(super) use saved_model::{MetaGraph, Signature, TensorInfo};
pub(super) use tensor::{PartialShape, Tensor, read_shape, stored_tensor};

use crate::protobuf::Message;
use crate::recognise::TensorFlowFile;

/// Reads a file in either encoding. A bare `GraphDef` becomes a meta graph with nothing around it.
pub(super) fn read(source: &TensorFlowFile, budget: &Budget) -> Result<MetaGraph> {
    let root = if source.saved_model { schema::Kind::SavedModel } else { schema::Kind::Graph };
    let file = source.file.clone();
    let message = if source.text { text::to_binary(file, root, budget)? } else { Message::new(file, budget) };
    if source.saved_model {
        return MetaGraph::choose(message);
    }
    Ok(MetaGraph { graph: GraphDef::read(message)?, ..MetaGraph::default() })
}

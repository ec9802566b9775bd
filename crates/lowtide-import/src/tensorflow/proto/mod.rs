//! Parses TensorFlow's protobuf messages, keeping only what inference needs.
//!
//! [`data_type`], [`tensor`], [`node`], [`graph`] and [`saved_model`] read the binary format, each building on those
//! before it. A file in the text format is first translated to binary by [`text`], with the help of [`schema`],
//! [`scanner`] and [`text_elements`].

mod graph;
mod node;
mod saved_model;
mod scanner;
mod schema;
mod spelled;
mod tensor;
mod text;

pub(super) use graph::{FunctionDef, GraphDef, Library, Reference};
use lowtide_error::Result;
use lowtide_ir::Budget;
pub(super) use node::{Attribute, NodeDef};
pub(super) use saved_model::{MetaGraph, Signature, TensorInfo};
pub(super) use tensor::{DataType, PartialShape, Tensor, read_shape, stored_tensor};

use crate::protobuf::{Field, Message};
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

/// The first field of `message` with this number.
fn find(mut message: Message, number: u32) -> Result<Option<Field>> {
    while let Some(field) = message.next_field()? {
        if field.number == number {
            return Ok(Some(field));
        }
    }
    Ok(None)
}

fn find_string(message: Message, number: u32) -> Result<String> {
    find(message, number)?.map_or(Ok(String::new()), |field| field.string())
}

/// One entry of a map with string keys.
fn map_entry(entry: &Field) -> Result<(String, Option<Field>)> {
    let (mut message, mut key, mut value) = (entry.message()?, String::new(), None);
    while let Some(field) = message.next_field()? {
        match field.number {
            1 => key = field.string()?,
            2 => value = Some(field),
            _ => {}
        }
    }
    Ok((key, value))
}

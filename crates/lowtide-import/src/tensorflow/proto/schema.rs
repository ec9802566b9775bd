//! Maps the field names of protobuf's text format to field numbers and types, for the fields that the importer reads.

use crate::protobuf::Number;

/// The field of a tensor that holds its raw elements.
pub(super) const TENSOR_CONTENT: u32 = 4;

/// The encodings of `TensorProto`'s repeated fields: `float_val`, `double_val`, and those of integers and 16-bit
/// floats.
pub(super) fn field_encoding(field: u32) -> Option<Number> {
    match field {
        5 => Some(Number::Float),
        6 => Some(Number::Double),
        7 | 10 | 11 | 13 | 16 => Some(Number::Int),
        _ => None,
    }
}

/// The type of a field: a scalar, or one of TensorFlow's messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// An integer, a bool or an element type.
    Int,
    Float,
    Double,
    Bytes,
    /// A field that the importer does not read.
    Skipped,
    SavedModel,
    MetaGraph,
    MetaInfo,
    Saver,
    CollectionEntry,
    Collection,
    NodeList,
    SignatureEntry,
    Signature,
    TensorInfoEntry,
    TensorInfo,
    Graph,
    Versions,
    Library,
    Function,
    FunctionSignature,
    StringEntry,
    Named,
    Node,
    AttributeEntry,
    Attribute,
    List,
    Shape,
    Dimension,
    Tensor,
}

impl Kind {
    /// The number and kind of one of this message's fields.
    pub fn field(self, name: &str) -> Option<(u32, Self)> {
        use Kind::*;
        Some(match (self, name) {
            (SavedModel, "meta_graphs") => (2, MetaGraph),
            (MetaGraph, "meta_info_def") => (1, MetaInfo),
            (MetaGraph, "graph_def") => (2, Graph),
            (MetaGraph, "saver_def") => (3, Saver),
            (MetaGraph, "collection_def") => (4, CollectionEntry),
            (MetaGraph, "signature_def") => (5, SignatureEntry),
            (MetaInfo, "tags") => (4, Bytes),
            (MetaInfo, "tensorflow_version") => (5, Bytes),
            (Saver, "restore_op_name") => (3, Bytes),
            (CollectionEntry | SignatureEntry | TensorInfoEntry | StringEntry | AttributeEntry, "key") => (1, Bytes),
            (CollectionEntry, "value") => (2, Collection),
            (SignatureEntry, "value") => (2, Signature),
            (TensorInfoEntry, "value") => (2, TensorInfo),
            (StringEntry, "value") => (2, Bytes),
            (AttributeEntry, "value") => (2, Attribute),
            (Collection, "node_list") => (1, NodeList),
            (NodeList, "value") => (1, Bytes),
            (Signature, "inputs") => (1, TensorInfoEntry),
            (Signature, "outputs") => (2, TensorInfoEntry),
            (TensorInfo | FunctionSignature | Named | Node, "name") => (1, Bytes),
            (TensorInfo, "dtype") => (2, Int),
            (TensorInfo, "tensor_shape") => (3, Shape),
            (Graph, "node") => (1, Node),
            (Graph, "library") => (2, Library),
            (Graph, "versions") => (4, Versions),
            (Versions, "producer") => (1, Int),
            (Library, "function") => (1, Function),
            (Function, "signature") => (1, FunctionSignature),
            (Function, "node_def") => (3, Node),
            (Function, "ret") => (4, StringEntry),
            (Function, "control_ret") => (6, StringEntry),
            (FunctionSignature, "input_arg") => (2, Named),
            (FunctionSignature, "output_arg") => (3, Named),
            (Node, "op") => (2, Bytes),
            (Node, "input") => (3, Bytes),
            (Node, "attr") => (5, AttributeEntry),
            (Attribute, "list") => (1, List),
            (Attribute, "s") => (2, Bytes),
            (Attribute | List, "i") => (3, Int),
            (Attribute, "f") => (4, Float),
            (Attribute | List, "b") => (5, Int),
            (Attribute | List, "type") => (6, Int),
            (Attribute, "shape") => (7, Shape),
            (Attribute, "tensor") => (8, Tensor),
            (Attribute, "placeholder") => (9, Bytes),
            (Attribute, "func") => (10, Named),
            (List, "func") => (9, Named),
            (Shape, "dim") => (2, Dimension),
            (Shape, "unknown_rank") => (3, Int),
            (Dimension, "size") => (1, Int),
            (Tensor, "dtype") => (1, Int),
            (Tensor, "tensor_shape") => (2, Shape),
            (Tensor, "tensor_content") => (TENSOR_CONTENT, Bytes),
            (Tensor, "float_val") => (5, Float),
            (Tensor, "double_val") => (6, Double),
            (Tensor, "int_val") => (7, Int),
            (Tensor, "string_val") => (8, Bytes),
            (Tensor, "int64_val") => (10, Int),
            (Tensor, "bool_val") => (11, Int),
            (Tensor, "half_val") => (13, Int),
            (Tensor, "uint32_val") => (16, Int),
            _ => return None,
        })
    }

    pub fn is_message(self) -> bool {
        !matches!(self, Self::Int | Self::Float | Self::Double | Self::Bytes)
    }
}

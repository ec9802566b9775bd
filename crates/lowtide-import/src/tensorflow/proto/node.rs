//! Parses `NodeDef`, and reads its attributes with checks on their types.

use std::fmt;
use std::sync::Arc;

use lowtide_error::{Error, Result, ensure, error};

use super::data_type::DataType;
use super::fields::{find_string, map_entry};
use super::tensor::{PartialShape, Tensor, read_shape};
use crate::heap_size::{HeapSize, heap_size};
use crate::protobuf::Message;

/// Attributes are searched linearly in every iteration of a loop, so their number is limited.
const MAX_ATTRIBUTES: usize = 256;
/// The estimated memory of a node, including its entries in the tracer's tables.
const NODE_BYTES: usize = 160;

#[derive(Default)]
pub(crate) struct NodeDef {
    pub name: Arc<str>,
    pub op: String,
    pub inputs: Vec<String>,
    pub attributes: Vec<(String, Attribute)>,
}

pub(crate) enum Attribute {
    /// An integer, a bool or an element type.
    Int(i64),
    Float(f32),
    /// A string, or the name of a function.
    Text(String),
    Shape(PartialShape),
    Tensor(Tensor),
    List {
        ints: Vec<i64>,
        texts: Vec<String>,
    },
    /// A placeholder that the caller of a generic function would fill in.
    Unbound,
}

impl NodeDef {
    pub fn read(mut message: Message) -> Result<Self> {
        let mut node = Self::default();
        while let Some(field) = message.next_field()? {
            match field.number {
                1 => node.name = field.string()?.into(),
                2 => node.op = field.string()?,
                3 => node.inputs.push(field.string()?),
                // Attributes with an underscore are hints for placement and optimisation.
                5 => match map_entry(&field)? {
                    (name, Some(value)) if !name.starts_with('_') => {
                        let value = Attribute::read(value.message()?);
                        node.attributes.push((name, value.map_err(|error| error.at(&node))?));
                    }
                    _ => {}
                },
                _ => {}
            }
        }
        ensure!(node.attributes.len() <= MAX_ATTRIBUTES, Model, "{node} has more attributes than any operator");
        message.budget().charge(192 + 32 * node.inputs.len(), NODE_BYTES + 24 * node.inputs.len())?;
        node.inputs.shrink_to_fit();
        node.attributes.shrink_to_fit();
        Ok(node)
    }

    pub fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.attributes.iter().rev().find(|(key, _)| key == name).map(|(_, value)| value)
    }

    pub fn int(&self, name: &str) -> Result<i64> {
        let Some(Attribute::Int(value)) = self.attribute(name) else { return Err(self.unreadable(name)) };
        Ok(*value)
    }

    /// Reads an integer attribute, or `default` if it is absent. SavedModels leave out every attribute that has its
    /// default value, so most attributes are read with one of the `_or` methods.
    pub fn int_or(&self, name: &str, default: i64) -> Result<i64> {
        self.attribute(name).map_or(Ok(default), |_| self.int(name))
    }

    pub fn flag_or(&self, name: &str, default: bool) -> Result<bool> {
        Ok(self.int_or(name, default.into())? != 0)
    }

    pub fn flag(&self, name: &str) -> Result<bool> {
        self.flag_or(name, false)
    }

    pub fn float(&self, name: &str) -> Result<f64> {
        let Some(Attribute::Float(value)) = self.attribute(name) else { return Err(self.unreadable(name)) };
        Ok(f64::from(*value))
    }

    pub fn float_or(&self, name: &str, default: f32) -> Result<f64> {
        self.attribute(name).map_or(Ok(default.into()), |_| self.float(name))
    }

    pub fn text(&self, name: &str) -> Result<&str> {
        let Some(Attribute::Text(value)) = self.attribute(name) else { return Err(self.unreadable(name)) };
        Ok(value)
    }

    pub fn text_or<'a>(&'a self, name: &str, default: &'a str) -> Result<&'a str> {
        self.attribute(name).map_or(Ok(default), |_| self.text(name))
    }

    /// Reads a list of integers, which is empty if the attribute is absent.
    pub fn ints(&self, name: &str) -> Result<&[i64]> {
        match self.attribute(name) {
            Some(Attribute::List { ints, .. }) => Ok(ints),
            Some(_) => Err(self.unreadable(name)),
            None => Ok(&[]),
        }
    }

    pub fn texts(&self, name: &str) -> Result<&[String]> {
        let Some(Attribute::List { texts, .. }) = self.attribute(name) else { return Err(self.unreadable(name)) };
        Ok(texts)
    }

    pub fn data_type(&self, name: &str) -> Result<DataType> {
        self.int(name).map(DataType::new)
    }

    pub fn data_type_or(&self, name: &str, default: DataType) -> Result<DataType> {
        self.attribute(name).map_or(Ok(default), |_| self.data_type(name))
    }

    /// Reads a shape, whose rank is unknown if the attribute is absent.
    pub fn shape(&self, name: &str) -> Result<PartialShape> {
        match self.attribute(name) {
            Some(Attribute::Shape(shape)) => Ok(shape.clone()),
            Some(_) => Err(self.unreadable(name)),
            None => Ok(PartialShape(None)),
        }
    }

    pub fn tensor(&self, name: &str) -> Result<&Tensor> {
        let Some(Attribute::Tensor(tensor)) = self.attribute(name) else { return Err(self.unreadable(name)) };
        Ok(tensor)
    }

    fn unreadable(&self, name: &str) -> Error {
        match self.attribute(name) {
            Some(Attribute::Unbound) => error!(Unsupported, "attribute `{name}` is a parameter of a generic function"),
            _ => error!(Model, "attribute `{name}` is missing or has the wrong type. Export the model again"),
        }
    }
}

impl fmt::Display for NodeDef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (node {})", self.op, self.name)
    }
}

impl Attribute {
    fn read(mut message: Message) -> Result<Self> {
        let mut value = Self::List { ints: Vec::new(), texts: Vec::new() };
        while let Some(field) = message.next_field()? {
            value = match field.number {
                1 => Self::read_list(field.message()?)?,
                2 => Self::Text(field.short_string()?.unwrap_or_else(|| "(a long text)".into())),
                3 | 5 | 6 => Self::Int(field.int()?),
                4 => Self::Float(field.float()?),
                7 => Self::Shape(read_shape(field.message()?)?),
                8 => Self::Tensor(Tensor::read(field.message()?)?),
                9 => Self::Unbound,
                10 => Self::Text(find_string(field.message()?, 1)?),
                _ => continue,
            };
        }
        Ok(value)
    }

    fn read_list(mut message: Message) -> Result<Self> {
        let (mut ints, mut texts) = (Vec::new(), Vec::new());
        while let Some(field) = message.next_field()? {
            match field.number {
                3 | 5 | 6 => field.push_ints(&mut ints)?,
                9 => texts.push(find_string(field.message()?, 1)?),
                _ => {}
            }
        }
        Ok(Self::List { ints, texts })
    }
}

heap_size! {
    NodeDef { name, op, inputs, attributes }
}

impl HeapSize for Attribute {
    fn heap_bytes(&self) -> usize {
        match self {
            Self::Int(_) | Self::Float(_) | Self::Unbound => 0,
            Self::Text(text) => text.heap_bytes(),
            Self::Shape(shape) => shape.heap_bytes(),
            Self::Tensor(tensor) => tensor.heap_bytes(),
            Self::List { ints, texts } => ints.heap_bytes() + texts.heap_bytes(),
        }
    }
}

//! Parses `TensorShapeProto` and `TensorProto`. Large tensors stay in the file.

use std::fmt;
use std::sync::Arc;

use lowtide_error::{Error, Result, ensure, error};
use lowtide_ir::{Array, Builder, Constant, Layout, NodeId, Span, Storage, TensorType};

use super::data_type::DataType;
use super::fields::find;
use super::schema::{TENSOR_CONTENT, field_encoding};
use super::text_elements::{TEXT_ELEMENTS_FIELD, TextElements};
use crate::heap_size::{HeapSize, heap_size};
use crate::protobuf::Message;
use crate::repeated::RepeatedFields;

/// Tensors up to this size are read at once, so that shape arithmetic and loop counters never wait for the file.
const SMALL_ELEMENTS: usize = 64;

/// The most axes that a declared shape may have, which is TensorFlow's own limit.
const MAX_DECLARED_RANK: usize = 254;

/// A shape whose rank, or any of whose sizes, may be unknown.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct PartialShape(pub Option<Vec<Option<usize>>>);

impl PartialShape {
    pub fn is_compatible_with(&self, shape: &[usize]) -> bool {
        self.0.as_ref().is_none_or(|sizes| {
            sizes.len() == shape.len() && sizes.iter().zip(shape).all(|(size, given)| size.is_none_or(|n| n == *given))
        })
    }

    pub fn complete(&self) -> Option<Vec<usize>> {
        self.0.as_ref()?.iter().copied().collect()
    }
}

impl fmt::Display for PartialShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size_text = |size: &Option<usize>| size.map_or("?".into(), |size| size.to_string());
        match self.0.as_deref() {
            None => f.write_str("any"),
            Some([]) => f.write_str("scalar"),
            Some(sizes) => f.write_str(&sizes.iter().map(size_text).collect::<Vec<_>>().join("x")),
        }
    }
}

pub(crate) fn read_shape(mut message: Message) -> Result<PartialShape> {
    let mut sizes = Vec::new();
    while let Some(field) = message.next_field()? {
        match field.number {
            2 => sizes.push(usize::try_from(find(field.message()?, 1)?.map_or(Ok(0), |size| size.int())?).ok()),
            3 if field.int()? != 0 => return Ok(PartialShape(None)),
            _ => {}
        }
    }
    ensure!(sizes.len() <= MAX_DECLARED_RANK, Model, "a shape has {} axes. The file is damaged", sizes.len());
    Ok(PartialShape(Some(sizes)))
}

/// A parsed `TensorProto`.
#[derive(Clone)]
pub(crate) enum Tensor {
    Whole(Constant),
    /// Only the first elements are stored, and the last of them repeats to fill the shape.
    Repeating(Constant, Vec<usize>),
    /// Strings are needed only as checkpoint keys and messages, so long ones are left empty.
    Strings(Arc<[Arc<str>]>),
    /// A tensor that lowtide cannot read. The error is raised only if the model uses it.
    Unsupported(Error),
}

impl Tensor {
    pub(super) fn read(mut message: Message) -> Result<Self> {
        let (mut data_type, mut shape) = (DataType::default(), PartialShape(Some(Vec::new())));
        let (mut content, mut strings) = (None, Vec::new());
        let (mut lists, mut text_elements) = (RepeatedFields::new(&message, field_encoding), TextElements::default());
        while let Some(field) = message.next_field()? {
            match field.number {
                1 => data_type = DataType::new(field.int()?),
                2 => shape = read_shape(field.message()?)?,
                TENSOR_CONTENT => content = Some(field.storage()?).filter(|content| content.size() > 0),
                8 => strings.push(field.short_string()?.unwrap_or_default().into()),
                TEXT_ELEMENTS_FIELD if message.text().is_some() => text_elements = TextElements::read(&field)?,
                _ => lists.add(field)?,
            }
        }
        message.budget().charge(128, 512 + 32 * strings.len())?;
        let dtype = match data_type.dtype() {
            Ok(dtype) => dtype,
            Err(_) if data_type == DataType::STRING => return Ok(Self::Strings(strings.into())),
            Err(error) => return Ok(Self::Unsupported(error)),
        };
        let sizes = shape.complete().ok_or_else(|| error!(Model, "a constant has the incomplete shape {shape}"))?;
        let ty = TensorType::new(dtype, sizes)?;
        if let Some(text) = message.text() {
            content = text_elements.content(text)?;
        }
        if let Some(content) = content {
            return stored_tensor(content, ty).map(Self::Whole);
        }
        let given = if message.text().is_some() { text_elements.count(dtype) } else { lists.count(dtype) };
        let given = given.min(ty.elements() as u64);
        let head = match message.text() {
            // A tensor that stores no elements is all zeros.
            _ if given == 0 => vec![0; ty.bytes().min(dtype.size())].into(),
            Some(text) => text_elements.elements(text, dtype, given)?,
            None => lists.elements(dtype, given)?,
        };
        if head.size() == ty.bytes() as u64 {
            return stored_tensor(head, ty).map(Self::Whole);
        }
        Ok(Self::Repeating(stored_tensor(head, TensorType::new(dtype, [given.max(1) as usize])?)?, ty.shape))
    }

    pub fn add_to(&self, builder: &mut Builder) -> Result<NodeId> {
        match self {
            Self::Whole(constant) => Ok(builder.constant(constant.clone())),
            Self::Repeating(head, shape) => {
                let (given, head) = (head.ty().elements(), builder.constant(head.clone()));
                let last = builder.slice(head, 0, Span::new(given - 1, 1))?;
                if given == 1 {
                    return builder.broadcast(last, shape);
                }
                let rest = builder.broadcast(last, &[shape.iter().product::<usize>() - given])?;
                let whole = builder.concat(&[head, rest], 0)?;
                builder.reshape(whole, shape)
            }
            Self::Strings(_) => Err(error!(Unsupported, "tensors of type string are not supported")),
            Self::Unsupported(error) => Err(error.clone()),
        }
    }
}

/// A tensor whose raw elements are exactly `content`.
pub(crate) fn stored_tensor(content: Storage, ty: TensorType) -> Result<Constant> {
    let size = content.size();
    ensure!(size == ty.bytes() as u64, Model, "a tensor of type {ty} has {size} bytes of data. The file is damaged");
    if ty.elements() <= SMALL_ELEMENTS {
        return Array::from_bytes(ty, &content.to_vec()?).map(Constant::literal);
    }
    Constant::stored(content, ty.dtype, Layout::contiguous(&ty.shape))
}

heap_size! {
    PartialShape { 0 }
}

impl HeapSize for Tensor {
    fn heap_bytes(&self) -> usize {
        match self {
            Self::Whole(constant) => constant.heap_bytes(),
            Self::Repeating(head, shape) => head.heap_bytes() + shape.heap_bytes(),
            Self::Strings(strings) => strings.heap_bytes(),
            Self::Unsupported(error) => error.heap_bytes(),
        }
    }
}

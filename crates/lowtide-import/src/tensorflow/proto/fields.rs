//! Shortcuts for reading single fields and map entries, which TensorFlow's messages use throughout.

use lowtide_error::Result;

use crate::protobuf::{Field, Message};

/// The first field of `message` with this number.
pub(super) fn find(mut message: Message, number: u32) -> Result<Option<Field>> {
    while let Some(field) = message.next_field()? {
        if field.number == number {
            return Ok(Some(field));
        }
    }
    Ok(None)
}

pub(super) fn find_string(message: Message, number: u32) -> Result<String> {
    find(message, number)?.map_or(Ok(String::new()), |field| field.string())
}

/// One entry of a map with string keys.
pub(super) fn map_entry(entry: &Field) -> Result<(String, Option<Field>)> {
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

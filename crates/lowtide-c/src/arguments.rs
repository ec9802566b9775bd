//! Arguments
//!
//! C passes a call's arguments and outputs as arrays of handles, and a model takes slices of values. This module makes
//! those slices on the stack, from bitwise copies that are never dropped, so that a call allocates nothing.

use std::mem::{ManuallyDrop, MaybeUninit};
use std::{ptr, slice};

use lowtide::{Argument, Tensor};
use lowtide_error::Result;

use crate::handle::{Handle, Lent};
use crate::pointer::{Items, Text};
use crate::value::lowtide_value;

/// The longest list that is kept on the stack. Longer ones go on the heap.
const ON_STACK: usize = 64;

/// One argument of a call.
#[repr(C)]
pub struct lowtide_argument {
    /// The name of the model's input. Arguments whose name is NULL go to the inputs in order.
    pub name: Text,
    /// A tensor, a plain value or a container. Each new plain value makes a new plan, as each new shape does.
    pub value: Lent<lowtide_value>,
}

/// Calls `body` with the arguments that C gave.
pub(crate) fn with_arguments<R>(
    given: &Items<lowtide_argument>,
    count: usize,
    body: impl FnOnce(&[Argument]) -> Result<R>,
) -> Result<R> {
    let copies = given.get(count, "arguments")?.iter().map(|argument| {
        let (name, value) = (argument.name.optional("an argument's name")?, argument.value.get("an argument")?);
        // SAFETY: the copy is only read, and only while C's reference keeps the original alive. `ManuallyDrop` prevents
        // a second drop.
        Ok(ManuallyDrop::new(Argument { name, value: unsafe { ptr::read(&value.view) } }))
    });
    with_slice(copies, |arguments| body(arguments))
}

/// Calls `body` with the tensors that C gave for the results.
pub(crate) fn with_outputs<R>(
    given: &Items<Handle<lowtide_value>>,
    count: usize,
    body: impl FnOnce(&mut [Tensor]) -> Result<R>,
) -> Result<R> {
    let copies = given.get(count, "outputs")?.iter().map(|output| {
        let tensor = output.get("an output")?.tensor()?;
        // SAFETY: the tensor is a view, which owns nothing and so may be copied. The header gives this call sole use of
        // an output's elements, and the model refuses an output that overlaps another tensor of the call.
        Ok(ManuallyDrop::new(unsafe { ptr::read(tensor) }))
    });
    with_slice(copies, body)
}

/// Collects `items` into a slice for `body`, and drops none of them.
fn with_slice<T, R>(
    items: impl ExactSizeIterator<Item = Result<ManuallyDrop<T>>>,
    body: impl FnOnce(&mut [T]) -> Result<R>,
) -> Result<R> {
    let (mut stack, mut heap) = ([const { MaybeUninit::uninit() }; ON_STACK], None);
    let places = match items.len() {
        ..=ON_STACK => &mut stack[..],
        count => heap.insert(Box::new_uninit_slice(count)),
    };
    let mut filled = 0;
    for (place, item) in places.iter_mut().zip(items) {
        place.write(item?);
        filled += 1;
    }
    // SAFETY: the loop above initialised the first `filled` places, and `MaybeUninit` and `ManuallyDrop` have the
    // layout of what they wrap.
    body(unsafe { slice::from_raw_parts_mut(places.as_mut_ptr().cast(), filled) })
}

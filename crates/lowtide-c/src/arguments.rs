//! Lays a call's handles out as the slices that a model takes, without allocating.

use std::mem::{ManuallyDrop, MaybeUninit, transmute};
use std::{ptr, slice};

use lowtide::{Argument, Tensor, Value};
use lowtide_error::Result;

use crate::handle::Handle;
use crate::model::lowtide_argument;
use crate::pointer::Items;
use crate::value::lowtide_value;

/// Longer lists go on the heap.
const ON_STACK: usize = 64;

/// # Safety
/// The view is not used once `tensor` has been dropped, and `tensor` itself is not used again.
pub(crate) unsafe fn view_of_tensor(tensor: &mut Tensor) -> Tensor<'static> {
    // SAFETY: only the lifetime changes.
    unsafe { transmute::<Tensor<'_>, Tensor<'static>>(tensor.view_mut()) }
}

/// # Safety
/// The view is not used once the owners of `value`'s tensors have been dropped.
pub(crate) unsafe fn view_of_value(value: &Value) -> Value<'static> {
    // SAFETY: only the lifetime changes.
    unsafe { transmute::<Value<'_>, Value<'static>>(value.map(Tensor::view)) }
}

pub(crate) fn with_arguments<R>(
    given: &Items<lowtide_argument>,
    count: usize,
    body: impl FnOnce(&[Argument]) -> Result<R>,
) -> Result<R> {
    let copies = given.get(count, "arguments")?.iter().map(|argument| {
        let (name, value) = (argument.name.optional("an argument's name")?, argument.value.get("an argument")?);
        // SAFETY: the copy is only read, while its original is borrowed, and is never dropped.
        Ok(ManuallyDrop::new(Argument { name, value: unsafe { ptr::read(&value.view) } }))
    });
    with_slice(copies, |arguments| body(arguments))
}

pub(crate) fn with_outputs<R>(
    given: &Items<Handle<lowtide_value>>,
    count: usize,
    body: impl FnOnce(&mut [Tensor]) -> Result<R>,
) -> Result<R> {
    let copies = given.get(count, "outputs")?.iter().map(|output| {
        let tensor = output.get("an output")?.tensor()?;
        // SAFETY: a view owns nothing. The header gives this call sole use of an output's elements, and the model
        // refuses an output that overlaps another tensor of the call.
        Ok(ManuallyDrop::new(unsafe { ptr::read(tensor) }))
    });
    with_slice(copies, body)
}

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
    // SAFETY: that many are initialised, and `MaybeUninit` and `ManuallyDrop` have the layout of what they wrap.
    body(unsafe { slice::from_raw_parts_mut(places.as_mut_ptr().cast(), filled) })
}

//! Values for an input of which only the type is given.

use lowtide::{Array, Result, Scalar, Tensor, TensorType};

/// Floats spread from 0 to 1, since a GPU runs faster on zeros. Integers are 1, which suits both token ids and masks.
pub fn make_up(ty: &TensorType) -> Result<Tensor<'static>> {
    const PERIOD: usize = 1021;
    let element =
        |at: usize| Scalar::Float(if ty.dtype.is_float() { (at * 631 % PERIOD) as f64 / PERIOD as f64 } else { 1.0 });
    let pattern = Array::from_fn(TensorType::new(ty.dtype, [PERIOD])?, element);
    let mut tensor = Tensor::zeros(ty.dtype, &ty.shape)?;
    for chunk in tensor.as_bytes_mut()?.chunks_mut(PERIOD * ty.dtype.size()) {
        chunk.copy_from_slice(&pattern.bytes()[..chunk.len()]);
    }
    Ok(tensor)
}

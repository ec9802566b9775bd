//! Makes synthetic values for an input of which only the type is given.

use lowtide::{Array, Result, Scalar, Tensor, TensorType};

/// Fills a tensor with a repeating pattern. Floats are spread from 0 to 1, since zeros would make a GPU look faster
/// than it is. Integers are 1, which is valid both as a token id and in a mask.
pub fn synthetic_tensor(ty: &TensorType) -> Result<Tensor<'static>> {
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

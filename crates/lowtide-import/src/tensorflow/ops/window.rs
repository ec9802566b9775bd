//! Reads the strides, dilations and padding that convolutions and pooling share.

use lowtide_error::{Result, bail, ensure};
use lowtide_ir::WindowAxis;

use super::call::{Call, to_size};

/// Takes a list with one entry for every axis, in the node's data format, and returns the entries of the spatial axes.
/// The entries for the batch and the channels must be `neutral`.
pub(super) fn spatial<'a, T: PartialEq>(
    c: &Call,
    what: &str,
    all: &'a [T],
    axes: usize,
    neutral: T,
) -> Result<&'a [T]> {
    ensure!(all.len() == axes + 2, Input, "it has {} {what} for an input with {} axes", all.len(), axes + 2);
    let (channels, spatial) = if c.is_channels_first()? { (1, &all[2..]) } else { (axes + 1, &all[1..=axes]) };
    ensure!(
        all[0] == neutral && all[channels] == neutral,
        Unsupported,
        "{what} across the batch or the channels are not supported"
    );
    Ok(spatial)
}

/// A sliding window of `taps` over spatial axes of `sizes`. `strides` and `dilations` have an entry for every axis, as
/// [`spatial`] expects. `dilations` may also be empty.
pub(super) fn window(
    c: &Call,
    sizes: &[usize],
    taps: &[usize],
    strides: &[i64],
    dilations: &[i64],
) -> Result<Vec<WindowAxis>> {
    let (axes, padding) = (sizes.len(), c.node.text("padding")?);
    ensure!(taps.len() == axes, Input, "it works on {} spatial axes, but was given {axes}", taps.len());
    let (strides, ones) = (spatial(c, "strides", strides, axes, 1)?, vec![1; axes]);
    let dilations = if dilations.is_empty() { &ones } else { spatial(c, "dilations", dilations, axes, 1)? };
    let axis = |axis: usize| {
        let (stride, dilation) = (to_size(strides[axis])?, to_size(dilations[axis])?);
        let bare = WindowAxis { size: taps[axis], stride, dilation, padding: [0, 0] };
        // This is computed for every kind of padding, because it also checks that the numbers are in range.
        let same = bare.with_same_padding(sizes[axis], true)?;
        match padding {
            "VALID" => Ok(bare),
            "SAME" => Ok(same),
            "EXPLICIT" => {
                let (amounts, _) = c.node.ints("explicit_paddings")?.as_chunks();
                let [before, after] = spatial(c, "paddings", amounts, axes, [0, 0])?[axis];
                Ok(WindowAxis { padding: [to_size(before)?, to_size(after)?], ..bare })
            }
            other => bail!(Unsupported, "padding {other} is not supported"),
        }
    };
    (0..axes).map(axis).collect()
}

//! Lowers convolutions, and the patch operators `im2col` and `col2im`.

use lowtide_error::{Result, bail, ensure};
use lowtide_ir::{Builder, DType, NodeId, PadMode, Scalar, ShapeText, Span, WindowAxis};

use crate::aten::call::Call;
use crate::aten::entry::{Entry, out_of_place};
use crate::aten::tensors::Value;

const PLAIN: &str = "input weight bias=None stride=1 padding=0 dilation=1 groups=1";
const TRANSPOSED: &str = "input weight bias=None stride=1 padding=0 output_padding=0 groups=1 dilation=1";

pub(super) const OPERATORS: &[Entry] = &[
    out_of_place("conv1d conv2d conv3d _convolution_mode", PLAIN, |c| convolution(c, false)),
    out_of_place("conv_transpose1d conv_transpose2d conv_transpose3d", TRANSPOSED, |c| convolution(c, true)),
    out_of_place(
        "convolution _convolution",
        "input weight bias stride padding dilation transposed output_padding groups benchmark=False \
         deterministic=False cudnn_enabled=True allow_tf32=True",
        |c| c.flag("transposed").and_then(|transposed| convolution(c, transposed)),
    ),
    out_of_place("im2col", "self kernel_size dilation padding stride", |c| {
        let (x, window) = (c.node("self")?, patch_window(c)?);
        with_batch(c.builder(), x, 4, |b, x| image_to_columns(b, x, &window))
    }),
    out_of_place("col2im", "self output_size kernel_size dilation padding stride", |c| {
        let (x, window, sizes) = (c.node("self")?, patch_window(c)?, c.sizes_for("output_size", 2)?);
        with_batch(c.builder(), x, 3, |b, x| columns_to_image(b, x, &window, &sizes))
    }),
];

/// Runs `build` on `x` with `rank` axes. PyTorch lets callers leave out the batch axis, so it is added and removed here
/// if it is missing.
pub(super) fn with_batch(
    b: &mut Builder,
    x: NodeId,
    rank: usize,
    build: impl FnOnce(&mut Builder, NodeId) -> Result<NodeId>,
) -> Result<NodeId> {
    if b.rank(x) + 1 != rank {
        return build(b, x);
    }
    let batch = b.unsqueeze(x, 0)?;
    let result = build(b, batch)?;
    b.squeeze(result, &[0])
}

/// A sliding window of `sizes`, placed by the `stride`, `padding` and `dilation` arguments. An empty stride means the
/// window's size, as in pooling.
pub(super) fn window(c: &mut Call, sizes: &[usize]) -> Result<Vec<WindowAxis>> {
    let count = sizes.len();
    let strides = if c.items("stride").is_empty() { sizes.to_vec() } else { c.sizes_for("stride", count)? };
    let dilations = if c.has("dilation") { c.sizes_for("dilation", count)? } else { vec![1; count] };
    let paddings =
        if matches!(c.value("padding"), Value::Str(_)) { vec![0; count] } else { c.sizes_for("padding", count)? };
    let axis =
        |i: usize| WindowAxis { size: sizes[i], stride: strides[i], dilation: dilations[i], padding: [paddings[i]; 2] };
    Ok((0..count).map(axis).collect())
}

fn convolution(c: &mut Call, transposed: bool) -> Result<NodeId> {
    let (x, weights, bias) = (c.node("input")?, c.node("weight")?, c.optional("bias", Call::node)?);
    let (filter, groups) = (c.shape(weights), c.size("groups")?);
    ensure!(
        filter.len() > 2 && groups > 0,
        Model,
        "weights of shape {} in {groups} groups are not a filter",
        ShapeText(&filter)
    );
    let mut window = window(c, &filter[2..])?;
    match c.value("padding") {
        // The stride is 1, so the padding does not depend on the input's size.
        Value::Str(mode) if mode == "same" => {
            window = window.iter().map(|axis| axis.with_same_padding(1, true)).collect::<Result<_>>()?;
        }
        Value::Str(mode) if mode != "valid" => bail!(Unsupported, "the padding `{mode}` is not known"),
        _ => {}
    }
    let extra = if transposed { c.sizes_for("output_padding", window.len())? } else { Vec::new() };
    // A batch axis is added only if the channels then match. Otherwise the error would show a shape that the user never
    // passed.
    let channels = if transposed { filter[0] } else { filter[1].saturating_mul(groups) };
    let rank = if c.shape(x).first() == Some(&channels) { filter.len() } else { 0 };
    with_batch(c.builder(), x, rank, |b, x| {
        let y = if transposed {
            b.conv_transpose(x, weights, &window, &extra, groups)
        } else {
            b.conv(x, weights, &window, groups)
        }?;
        bias.map_or(Ok(y), |bias| b.add_channel_bias(y, bias))
    })
}

fn patch_window(c: &mut Call) -> Result<Vec<WindowAxis>> {
    let sizes = c.sizes_for("kernel_size", 2)?;
    window(c, &sizes)
}

fn image_to_columns(b: &mut Builder, x: NodeId, window: &[WindowAxis]) -> Result<NodeId> {
    let &[batch, channels, height, width] = b.shape(x) else {
        bail!(Input, "expected images, but was given {}", b.ty(x))
    };
    let counts = [window[0].count(height, false)?, window[1].count(width, false)?];
    let [rows, columns] = [0, 1].map(|axis| window[axis].padding.map(|side| side as i64));
    let mut x = b.pad(x, &[[0, 0], [0, 0], rows, columns], PadMode::Constant(Scalar::Int(0)))?;
    for axis in [1, 0] {
        let (WindowAxis { size, stride, dilation, .. }, count) = (window[axis], counts[axis]);
        let sources = b.tabulate(DType::I32, &[size, count], |n| {
            Scalar::Int((n / count * dilation + n % count * stride) as i64)
        })?;
        x = b.gather(x, sources, axis + 2, false)?;
    }
    let x = b.permute(x, &[0, 1, 2, 4, 3, 5])?;
    b.reshape(x, &[batch, channels * window[0].size * window[1].size, counts[0] * counts[1]])
}

/// Sums overlapping patches into an image, with a transposed convolution whose one-hot filter puts each tap in its
/// place.
fn columns_to_image(b: &mut Builder, x: NodeId, window: &[WindowAxis], sizes: &[usize]) -> Result<NodeId> {
    let counts = [window[0].count(sizes[0], false)?, window[1].count(sizes[1], false)?];
    let taps = window[0].size * window[1].size;
    let &[batch, rows, patches] = b.shape(x) else { bail!(Input, "expected columns, but was given {}", b.ty(x)) };
    let fits = rows.is_multiple_of(taps) && Some(patches) == counts[0].checked_mul(counts[1]);
    ensure!(fits, Input, "{} is not {} patches of {taps} elements", b.ty(x), ShapeText(&counts));
    let planes = b.reshape(x, &[batch * (rows / taps), taps, counts[0], counts[1]])?;
    let filter =
        b.tabulate(b.dtype(x), &[taps, 1, window[0].size, window[1].size], |n| (n / taps == n % taps).into())?;
    let mut image = b.conv_transpose(planes, filter, window, &[window[0].stride - 1, window[1].stride - 1], 1)?;
    for axis in [0, 1] {
        image = b.slice(image, axis + 2, Span::new(0, sizes[axis]))?;
    }
    b.reshape(image, &[batch, rows / taps, sizes[0], sizes[1]])
}

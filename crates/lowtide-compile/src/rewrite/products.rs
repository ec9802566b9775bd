//! Rewrites matrix products and convolutions into the forms that the kernels take.

use lowtide_error::Result;
use lowtide_ir::{Builder, Constant, DType, NodeId, Op, PadMode, Scalar, Span, Summation, WindowAxis};

/// Rewrites `W · x` as `(xᵀ · Wᵀ)ᵀ`, because only a constant on the right can be packed ahead of time.
pub fn put_constant_on_the_right(builder: &mut Builder, id: NodeId) -> Result<Option<NodeId>> {
    let node = builder.node(id);
    let (&Op::MatMul(summation), &[left, right]) = (&node.op, &node.operands[..]) else { return Ok(None) };
    let is_weight =
        builder.rank(left) == 2 && builder.node(left).constant.as_ref().is_some_and(|left| left.reads_storage());
    if !is_weight || builder.node(right).constant.is_some() {
        return Ok(None);
    }
    let flip = |builder: &mut Builder, x| builder.transpose(x, builder.rank(x) - 2, builder.rank(x) - 1);
    let (rows, matrix) = (flip(builder, right)?, flip(builder, left)?);
    let product = builder.matmul_with(rows, matrix, summation)?;
    flip(builder, product).map(Some)
}

/// Splits a product with a huge matrix that is stored as `[K, N]` into a sum of products with blocks of its rows.
///
/// Such a matrix is packed by columns, so none of the file's copy can be freed until all of it has been packed. After
/// the split, only one block at a time is held twice.
pub fn split_huge_transposed_matrix(builder: &mut Builder, id: NodeId) -> Result<Option<NodeId>> {
    const BLOCK_BYTES: usize = 12 << 20;
    let node = builder.node(id);
    let (Op::MatMul(Summation::Rounded), &[x, matrix], None) = (&node.op, &node.operands[..], &node.constant) else {
        return Ok(None);
    };
    let (&[depth, _], Some(stored)) = (builder.shape(matrix), &builder.node(matrix).constant) else { return Ok(None) };
    let bytes = stored.ty().bytes();
    if !stored.is_row_major() || bytes <= 2 * BLOCK_BYTES {
        return Ok(None);
    }
    let (rows, mut sum) = (depth.div_ceil(bytes.div_ceil(BLOCK_BYTES)).next_multiple_of(16), None);
    for first in (0..depth).step_by(rows) {
        let span = Span::new(first, rows.min(depth - first));
        let (columns, block) = (builder.slice(x, builder.rank(x) - 1, span)?, builder.slice(matrix, 0, span)?);
        let term = builder.matmul(columns, block)?;
        sum = Some(sum.map_or(Ok(term), |sum| builder.add(term, sum))?);
    }
    Ok(sum)
}

/// Rewrites a convolution whose filter cannot be packed, usually because it depends on an input, as im2col followed by
/// a matrix product.
pub fn unfold_variable_filter(builder: &mut Builder, id: NodeId) -> Result<Option<NodeId>> {
    let node = builder.node(id);
    let (window, groups, summation) = match node.op {
        Op::Conv { window, groups, summation } => (window, groups, summation),
        Op::ConvTranspose { window, groups } => (window, groups, Summation::Rounded),
        _ => return Ok(None),
    };
    let (x, weights, transposed) = (node.operands[0], node.operands[1], matches!(node.op, Op::ConvTranspose { .. }));
    if builder.node(weights).constant.as_ref().is_some_and(Constant::is_packable) {
        return Ok(None);
    }
    let (input, shape) = (builder.shape(x).to_vec(), node.ty.shape.clone());
    // Taps that fall outside the input read one extra row or column of zeros.
    let mut windows = builder.pad(x, &[[0, 0], [0, 0], [0, 1], [0, 1]], PadMode::Constant(Scalar::Float(0.0)))?;
    for axis in [1, 0] {
        let (size, count) = (input[axis + 2], shape[axis + 2]);
        let indices = builder.tabulate(DType::I32, &[window[axis].size, count], |n| {
            let source = source(&window[axis], n % count, n / count, transposed);
            Scalar::Int(source.filter(|&source| source < size).unwrap_or(size) as i64)
        })?;
        windows = builder.gather(windows, indices, axis + 2, false)?;
    }
    let depth = input[1] / groups * window[0].size * window[1].size;
    let columns = builder.permute(windows, &[0, 1, 2, 4, 3, 5])?;
    let columns = builder.reshape(columns, &[shape[0], groups, depth, shape[2] * shape[3]])?;
    let rows = builder.reshape(weights, &[groups, shape[1] / groups, depth])?;
    let product = builder.matmul_with(rows, columns, summation)?;
    builder.reshape(product, &shape).map(Some)
}

/// Returns the input index that contributes to output `position` through `tap`, if there is one.
fn source(window: &WindowAxis, position: usize, tap: usize, transposed: bool) -> Option<usize> {
    if !transposed {
        return usize::try_from(window.source(position, tap)).ok();
    }
    let distance = usize::try_from(position as isize - window.source(0, tap)).ok()?;
    distance.is_multiple_of(window.stride).then_some(distance / window.stride)
}

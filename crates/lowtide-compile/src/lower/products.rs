//! Lowers convolutions, matrix products and attention.
//!
//! Everything with constant weights becomes a [`Conv`] kernel with channels last, so back ends need only one kernel for
//! packed filters.

use lowtide_error::{Result, bail};
use lowtide_ir::{Attention, Constant, DType, Layout, NodeId, Op, Span, Summation, Window, WindowAxis, coalesce};

use super::placement::LOOKAHEAD;
use super::{Lowering, is_innermost};
use crate::fuse::{CHANNELS_LAST, Chain, Nonlinearity, derive, pull_back, push_forward};
use crate::kernel::{Activation, AttentionKernel, Conv, Epilogue, FilterShape, Kernel, MatMul, Operand};
use crate::weight::{Scale, Weight};

/// A [`Conv`] whose filter has not been packed yet, and is still a constant of shape `[rows, inputs, height, width]`.
#[derive(Clone)]
struct UnpackedConv {
    input: Operand,
    weights: Constant,
    groups: usize,
    window: Window,
    epilogue: Epilogue,
    output: Operand,
}

impl Lowering<'_> {
    /// Lowers a chain that ends at `tail`, and whose head is a convolution or a product with a constant matrix.
    pub(super) fn filter(&mut self, tail: NodeId, chain: &Chain) -> Result<Operand> {
        let (graph, head) = (self.graph, &self.graph[chain.head]);
        let is_matrix = matches!(head.op, Op::MatMul(_));
        let storage = if head.op.has_exact_sums() { DType::F32 } else { self.product_storage() };
        // This views a tensor as `[N, H, W, C]`, if its layout allows that.
        let pixels = move |layout: &Layout| {
            let view = match layout.shape.last() {
                Some(&channels) if is_matrix => layout.reshaped(&[1, 1, layout.elements() / channels, channels])?,
                _ => layout.permuted(&CHANNELS_LAST),
            };
            is_innermost(&view, 3).then_some(view)
        };
        let order = if is_matrix { (0..graph[head.operands[0]].ty.rank()).collect() } else { CHANNELS_LAST.to_vec() };
        let input = self.factor(head.operands[0], &order, |layout| pixels(layout).is_some())?;
        // This does the same for a tensor further down the chain, by mapping it back through the chain's views.
        let fit = |operand: &Operand, views: &[NodeId]| {
            Some(operand.with(pixels(&pull_back(graph, views, operand.layout.clone())?)?))
        };
        let dense = |lowering: &mut Self, views: &[NodeId]| {
            let buffer = lowering.temporary(tail, storage, chain.dense_layout(graph));
            push_forward(graph, views, buffer.layout.clone()).map(|layout| buffer.with(layout))
        };

        let mut epilogue = self.epilogue(chain);
        if let Some((residual, view_count)) = chain.residual {
            let (value, views) = (self.value(residual)?, &chain.views[..view_count]);
            let shape = &graph[views.last().copied().unwrap_or(chain.head)].ty.shape;
            epilogue.residual = fit(&value.with(value.layout.broadcast(shape)), views);
            if epilogue.residual.is_none() {
                let copy = expected(dense(self, views))?;
                self.write(residual, &copy)?;
                epilogue.residual = Some(expected(fit(&copy, views))?);
            }
        }
        let natural = expected(push_forward(graph, &chain.views, chain.dense_layout(graph)))?.order();
        let home = self.home(tail, &natural, storage, LOOKAHEAD).filter(|home| fit(home, &chain.views).is_some());
        let result = expected(home.or_else(|| dense(self, &chain.views)))?;
        let (input, output) = (expected(fit(&input, &[]))?, expected(fit(&result, &chain.views))?);

        let weights = expected(graph[head.operands[1]].constant.clone())?;
        let mut job = UnpackedConv { input, weights, groups: 1, window: [WindowAxis::POINT; 2], epilogue, output };
        match head.op {
            Op::Conv { window, groups, .. } => self.push_conv(chain, UnpackedConv { window, groups, ..job })?,
            Op::ConvTranspose { window, groups } => self.push_phases(chain, &UnpackedConv { window, groups, ..job })?,
            _ => {
                let (depth, columns) = (job.input.layout.shape[3], job.output.layout.shape[3]);
                job.weights = expected(derive(&job.weights, |builder, matrix| {
                    let matrix = builder.reshape(matrix, &[depth, columns, 1, 1])?;
                    builder.transpose(matrix, 0, 1)
                })?)?;
                self.push_conv(chain, job)?;
            }
        }
        Ok(result)
    }

    fn epilogue(&mut self, chain: &Chain) -> Epilogue {
        let activation = chain.nonlinearity.as_ref().map(|nonlinearity| match nonlinearity {
            Nonlinearity::Fixed(activation) => *activation,
            Nonlinearity::Slopes(slopes) => Activation::PRelu(self.plain_weight(slopes)),
        });
        let bias = chain.bias.as_ref().map(|bias| self.plain_weight(bias));
        Epilogue { bias, residual: None, activation, activate_first: chain.activate_first }
    }

    fn push_conv(&mut self, chain: &Chain, job: UnpackedConv) -> Result<()> {
        let UnpackedConv { input, weights, groups, window, epilogue, output } = job;
        let &[rows, inputs, height, width] = &weights.ty().shape[..] else { bail!(Internal, "a filter is not 4-D") };
        let filter = FilterShape { groups, outputs: rows / groups, inputs, height, width };
        let scale = chain.scale.clone().map(|factors| Scale { factors, origin: self.graph[chain.head].origin.clone() });
        let packed = self.weight(Weight::filter(weights, filter, scale, self.target.packed_filter_bytes(&filter)));
        let summation = if self.graph[chain.head].op.has_exact_sums() { Summation::Exact } else { Summation::Rounded };
        let conv = Conv { input, filter, packed, window, summation, epilogue, output, expansion: None };
        self.push(chain.head, Kernel::Conv(conv))
    }

    /// Lowers a transposed convolution by polyphase decomposition.
    ///
    /// Outputs that are one stride apart use the same taps, and each such set of outputs (a *phase*) is an ordinary
    /// convolution of the input. Back ends therefore need no further kernel, and no work is spent multiplying inserted
    /// zeros.
    fn push_phases(&mut self, chain: &Chain, whole: &UnpackedConv) -> Result<()> {
        let phases = |axis: usize| {
            let (input, output) = (whole.input.layout.shape[axis + 1], whole.output.layout.shape[axis + 1]);
            let window = whole.window[axis];
            (0..window.stride.min(output)).map(move |first| Phase::new(&window, first, input, output))
        };
        for both in phases(0).flat_map(|row| phases(1).map(move |column| [row, column])) {
            let mut job = whole.clone();
            for (axis, phase) in both.iter().enumerate() {
                job.input.layout = job.input.layout.sliced(axis + 1, phase.input);
                for operand in [&mut job.output].into_iter().chain(&mut job.epilogue.residual) {
                    operand.layout = operand.layout.sliced(axis + 1, phase.output);
                }
            }
            let channels = &whole.weights.ty().shape[..2];
            job.window = both.map(|phase| phase.window);
            job.weights = expected(derive(&whole.weights, |builder, weights| match both.map(|phase| phase.taps) {
                [Some(rows), Some(columns)] => {
                    let weights = builder.slice(weights, 2, rows)?;
                    builder.slice(weights, 3, columns)
                }
                _ => builder.full(DType::F32, &[channels, &job.window.map(|axis| axis.size)].concat(), 0.0),
            })?)?;
            self.push_conv(chain, job)?;
        }
        Ok(())
    }

    pub(super) fn matmul(&mut self, id: NodeId) -> Result<Operand> {
        let (graph, shape) = (self.graph, &self.graph[id].ty.shape);
        let (batch, row_major) = (&shape[..shape.len() - 2], (0..shape.len()).collect::<Vec<_>>());
        let spread = |side: NodeId| [batch, &graph[side].ty.shape[graph[side].ty.rank() - 2..]].concat();
        let sides = [graph[id].operands[0], graph[id].operands[1]];
        let mut values = [self.value(sides[0])?, self.value(sides[1])?];
        let mut batches = [0, 1].map(|side| {
            values[side].layout = values[side].layout.broadcast(&spread(sides[side]));
            Layout { shape: batch.to_vec(), strides: values[side].layout.strides[..batch.len()].to_vec(), offset: 0 }
        });
        coalesce(&mut batches.each_mut());
        let merged = match batches[0].shape[..] {
            [outer, inner] => [outer, inner],
            _ => [1, batch.iter().product()],
        };
        for (value, side) in values.iter_mut().zip(sides) {
            let shape = [&merged, &value.layout.shape[batch.len()..]].concat();
            if value.layout.reshaped(&shape).is_none() {
                *value = self.temporary(id, value.dtype, Layout::contiguous(&spread(side)));
                self.write(side, value)?;
            }
            *value = value.reshaped(&shape)?;
        }
        let result = self.dense_result(id, &row_major, self.storage(id, &values.each_ref()));
        let ([left, right], output) = (values, result.reshaped(&[&merged, &shape[batch.len()..]].concat())?);
        self.push(id, Kernel::MatMul(MatMul { left, right, output }))?;
        Ok(result)
    }

    pub(super) fn attention(&mut self, id: NodeId, options: Attention) -> Result<Operand> {
        let (operands, row_major) = (&self.graph[id].operands, [0, 1, 2, 3]);
        let mut matrices = |index: usize| self.factor(operands[index], &row_major, |layout| is_innermost(layout, 3));
        let (query, key, value) = (matrices(0)?, matrices(1)?, matrices(2)?);
        let bias = operands.get(3).map(|&bias| self.value(bias)).transpose()?;
        let order = self.best_order(id, row_major.to_vec(), Some(3));
        let output = self.result(id, &order, self.product_storage(), |home| is_innermost(&home.layout, 3));
        self.push(id, Kernel::Attention(AttentionKernel { query, key, value, bias, options, output: output.clone() }))?;
        Ok(output)
    }
}

/// Unwraps a value that the earlier passes guarantee, returning an internal error instead of panicking.
fn expected<T>(value: Option<T>) -> Result<T> {
    value.ok_or_else(|| lowtide_error::error!(Internal, "a convolution or product cannot be laid out as it was fused"))
}

/// Along one axis, the ordinary convolution that computes every `stride`-th output of a transposed convolution.
#[derive(Clone, Copy)]
struct Phase {
    input: Span,
    output: Span,
    /// The filter's taps that this phase uses, or `None` if no input reaches its outputs.
    taps: Option<Span>,
    window: WindowAxis,
}

impl Phase {
    fn new(window: &WindowAxis, first: usize, input: usize, output: usize) -> Self {
        let stride = window.stride as isize;
        let output = Span { start: first, len: (output - first).div_ceil(window.stride), step: stride };
        // This lists the (tap, shift) pairs, by ascending shift, through which output `first + j * stride` reads input
        // `j + shift`.
        let distances = (0..window.size).rev().map(|tap| (tap, first as isize - window.source(0, tap)));
        let taps: Vec<_> = distances.filter(|(_, by)| by % stride == 0).map(|(tap, by)| (tap, by / stride)).collect();
        let Some(&(start, shift)) = taps.first().filter(|(_, shift)| *shift < input as isize) else {
            // No input reaches these outputs. The window is kept entirely in the padding, because multiplying an
            // infinite input by a filter of zeros would give NaN.
            let window = WindowAxis { padding: [output.len, 0], ..WindowAxis::POINT };
            return Self { input: Span::new(0, input), output, taps: None, window };
        };
        let (step, dilation) =
            taps.get(1).map_or((1, 1), |&(tap, next)| (tap as isize - taps[0].0 as isize, next - taps[0].1));
        let (skipped, before) = (shift.max(0) as usize, (-shift).max(0) as usize);
        let mut window = WindowAxis { size: taps.len(), stride: 1, dilation: dilation as usize, padding: [before, 0] };
        window.padding[1] = (output.len - 1 + window.reach()).saturating_sub(before + input - skipped);
        let taps = Some(Span { start, len: taps.len(), step });
        Self { input: Span::new(skipped, input - skipped), output, taps, window }
    }
}

//! The suite's cases, with one module for each family, and helpers that the families share.
//!
//! A case's name starts with its family, as in `conv/depthwise_3`.

mod attention;
mod checks;
mod convolution;
mod elementwise;
mod epilogue;
mod exact;
mod flat_rows;
mod locality;
mod matmul;
mod movement;
mod ports;
mod random_graphs;
mod reduce;
mod rewrites;
mod spatial;
mod tiles;

use std::sync::LazyLock;

use lowtide_error::Result;
use lowtide_ir::{Array, DType, NodeId, Scalar, TensorType, WindowAxis};

use crate::case::{Case, Net};

/// Returns every case of the suite.
pub fn cases() -> &'static [Case] {
    static CASES: LazyLock<Vec<Case>> = LazyLock::new(|| {
        let families = [
            elementwise::add,
            checks::add,
            movement::add,
            ports::add,
            reduce::add,
            flat_rows::add,
            convolution::add,
            locality::add,
            exact::add,
            epilogue::add,
            matmul::add,
            spatial::add,
            attention::add,
            tiles::add,
            rewrites::add,
            random_graphs::add,
        ];
        let mut cases = Cases(Vec::new());
        families.iter().for_each(|add| add(&mut cases));
        cases.0
    });
    &CASES
}

struct Cases(Vec<Case>);

impl Cases {
    /// Adds a case with one output.
    fn one(&mut self, name: impl Into<String>, build: impl Fn(&mut Net) -> Result<NodeId> + Send + Sync + 'static) {
        self.many(name, move |net| Ok(vec![build(net)?]));
    }

    /// Adds a case with any number of outputs.
    fn many(
        &mut self,
        name: impl Into<String>,
        build: impl Fn(&mut Net) -> Result<Vec<NodeId>> + Send + Sync + 'static,
    ) {
        self.0.push(Case::new(name, build));
    }
}

const fn window(size: usize, stride: usize, padding: usize) -> WindowAxis {
    WindowAxis { size, stride, dilation: 1, padding: [padding; 2] }
}

/// Creates an array by repeating `values` until the shape is full.
fn cycled<T: Copy + Into<Scalar>>(dtype: DType, shape: &[usize], values: &[T]) -> Array {
    Array::from_fn(TensorType { dtype, shape: shape.to_vec() }, |at| values[at % values.len()].into())
}

/// Layers with random weights, which several families use.
impl Net {
    /// Adds an input of random f32, in which `planted` replaces the values at some row-major positions.
    fn floats_with(&mut self, shape: &[usize], planted: impl IntoIterator<Item = (usize, f64)>) -> NodeId {
        let mut values = self.uniform(DType::F32, shape, -2.0, 2.0);
        planted.into_iter().for_each(|(at, value)| values.set(at, value.into()));
        self.given(values)
    }

    fn conv_layer(&mut self, x: NodeId, outputs: usize, axes: &[WindowAxis], groups: usize) -> Result<NodeId> {
        let mut shape = vec![outputs, self.shape(x)[1] / groups];
        shape.extend(axes.iter().map(|axis| axis.size));
        let weights = self.weights(&shape, shape[1..].iter().product())?;
        self.conv(x, weights, axes, groups)
    }

    /// Adds a convolution with a square window, padded so that an odd `size` preserves the size of the input.
    fn same_conv(&mut self, x: NodeId, outputs: usize, size: usize) -> Result<NodeId> {
        self.conv_layer(x, outputs, &[window(size, 1, size / 2); 2], 1)
    }

    /// Adds a product with weights that are stored as `[outputs, inputs]`, like those of PyTorch's linear layer.
    fn linear(&mut self, x: NodeId, outputs: usize) -> Result<NodeId> {
        let inputs = self.shape(x)[self.rank(x) - 1];
        let weights = self.weights(&[outputs, inputs], inputs)?;
        let weights = self.transpose(weights, 0, 1)?;
        self.matmul(x, weights)
    }

    /// Adds one random constant for each index of `axis`, shaped to broadcast against `x`.
    fn per_channel(&mut self, x: NodeId, axis: usize, low: f64, high: f64) -> Result<NodeId> {
        let vector = self.parameters(&[self.shape(x)[axis]], low, high)?;
        self.along_axis(vector, x, axis)
    }

    fn biased(&mut self, x: NodeId, axis: usize) -> Result<NodeId> {
        let bias = self.per_channel(x, axis, -1.0, 1.0)?;
        self.add(x, bias)
    }

    fn batch_normed(&mut self, x: NodeId, axis: usize) -> Result<NodeId> {
        let shape = [self.shape(x)[axis]];
        let statistics = [self.parameters(&shape, -0.5, 0.5)?, self.parameters(&shape, 0.5, 2.0)?];
        let affine = [self.parameters(&shape, -1.5, 1.5)?, self.parameters(&shape, -0.5, 0.5)?];
        self.batch_norm(x, axis, statistics, affine.map(Some), 1e-5)
    }
}

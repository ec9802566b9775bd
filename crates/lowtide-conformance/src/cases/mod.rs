//! The cases, a module for each family. A name starts with its family, as in `conv/depthwise`.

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

use crate::{Case, Net};

/// Every case of the suite.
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
    /// A case with one output.
    fn one(&mut self, name: impl Into<String>, build: impl Fn(&mut Net) -> Result<NodeId> + Send + Sync + 'static) {
        self.many(name, move |net| Ok(vec![build(net)?]));
    }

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

/// `values`, repeated as often as it takes to fill the shape.
fn cycled<T: Copy + Into<Scalar>>(dtype: DType, shape: &[usize], values: &[T]) -> Array {
    Array::from_fn(TensorType { dtype, shape: shape.to_vec() }, |at| values[at % values.len()].into())
}

/// The layers that several families build on.
impl Net {
    /// An input of random f32, with some row-major positions replaced.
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

    /// A square convolution that keeps the size of its input.
    fn same_conv(&mut self, x: NodeId, outputs: usize, size: usize) -> Result<NodeId> {
        self.conv_layer(x, outputs, &[window(size, 1, size / 2); 2], 1)
    }

    /// A product with weights stored `[outputs, inputs]`, as PyTorch's linear layer has them.
    fn linear(&mut self, x: NodeId, outputs: usize) -> Result<NodeId> {
        let inputs = self.shape(x)[self.rank(x) - 1];
        let weights = self.weights(&[outputs, inputs], inputs)?;
        let weights = self.transpose(weights, 0, 1)?;
        self.matmul(x, weights)
    }

    /// Random constants, one for each index of an axis, that broadcast against `x`.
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

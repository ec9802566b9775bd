//! Defines a test case, which is a named graph with seeded inputs and weights.
//!
//! The expected outputs are not stored. The reference evaluator computes them the first time that the case runs.

use std::ops::{Deref, DerefMut};
use std::sync::OnceLock;

use lowtide_error::{Result, ensure};
use lowtide_ir::evaluate;
use lowtide_ir::{Array, Builder, Constant, DType, Graph, Layout, NodeId, Scalar, TensorType};

use crate::compare::Bound;
use crate::random::Random;

type Build = dyn Fn(&mut Net) -> Result<Vec<NodeId>> + Send + Sync;

/// A named function that builds a graph together with its inputs.
pub struct Case {
    name: String,
    build: Box<Build>,
    /// The fixture is cached, because the reference evaluator is slow and one process may test several back ends.
    fixture: OnceLock<Result<Fixture>>,
}

/// A built case, with the outputs that the reference evaluator gives for it.
pub(crate) struct Fixture {
    pub graph: Graph,
    pub inputs: Vec<Input>,
    pub expected: Vec<Array>,
    pub bound: Bound,
}

/// One input of a case, as the caller holds it in memory.
pub(crate) struct Input {
    /// The contents of the caller's buffer, from its lowest address.
    pub stored: Array,
    pub layout: Layout,
    /// Alternative contents, on which the call must fail.
    pub faulty: Option<Array>,
}

impl Input {
    pub fn contents(&self, faulty: bool) -> &Array {
        self.faulty.as_ref().filter(|_| faulty).unwrap_or(&self.stored)
    }
}

impl Case {
    /// Creates a case. `build` returns the graph's outputs, and the name seeds the random numbers that it uses.
    pub fn new(
        name: impl Into<String>,
        build: impl Fn(&mut Net) -> Result<Vec<NodeId>> + Send + Sync + 'static,
    ) -> Self {
        Self { name: name.into(), build: Box::new(build), fixture: OnceLock::new() }
    }

    /// Returns the case's name, which starts with its family.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Builds only the graph, for tests that compile the suite's cases without running them.
    pub fn graph(&self) -> Result<Graph> {
        self.built().map(|(net, outputs)| net.builder.finish(outputs))
    }

    pub(crate) fn fixture(&self) -> Result<&Fixture> {
        self.fixture.get_or_init(|| self.evaluate()).as_ref().map_err(Clone::clone)
    }

    fn built(&self) -> Result<(Net, Vec<NodeId>)> {
        let random = Random::named(&self.name);
        let mut net = Net { builder: Builder::new(), random, inputs: Vec::new(), bound: Bound::Summed };
        let outputs = (self.build)(&mut net)?;
        Ok((net, outputs))
    }

    fn evaluate(&self) -> Result<Fixture> {
        let (Net { builder, inputs, bound, .. }, outputs) = self.built()?;
        let graph = builder.finish(outputs);
        let reference = |faulty: bool| {
            let values: Vec<Array> = inputs.iter().map(|input| input.contents(faulty).select(&input.layout)).collect();
            evaluate::run(&graph, &values)
        };
        if inputs.iter().any(|input| input.faulty.is_some()) {
            ensure!(reference(true).is_err(), Internal, "the reference accepts the faulty inputs");
        }
        Ok(Fixture { expected: reference(false)?, graph, inputs, bound })
    }
}

/// A [`Builder`] that also generates the values of inputs and weights. Generated floats have a magnitude of about 1.
pub struct Net {
    builder: Builder,
    inputs: Vec<Input>,
    pub(crate) random: Random,
    pub(crate) bound: Bound,
}

impl Net {
    /// Adds an input of random f32.
    pub fn floats(&mut self, shape: &[usize]) -> NodeId {
        self.typed(DType::F32, shape)
    }

    /// Adds an input of random elements of `dtype`.
    pub fn typed(&mut self, dtype: DType, shape: &[usize]) -> NodeId {
        self.laid_out(dtype, Layout::contiguous(shape))
    }

    /// Adds an input of random elements that the caller holds with the strides of `layout`.
    pub fn laid_out(&mut self, dtype: DType, mut layout: Layout) -> NodeId {
        let extent = layout.extent();
        layout.offset -= extent.start;
        let (low, high) = match dtype {
            DType::Bool => (0.0, 2.0),
            DType::U8 | DType::U16 | DType::U32 => (0.0, 256.0),
            _ if dtype.is_float() => (-2.0, 2.0),
            _ => (-100.0, 100.0),
        };
        let stored = self.uniform(dtype, &[extent.len()], low, high);
        self.add_input(Input { stored, layout, faulty: None })
    }

    /// Adds an input with these contents.
    pub fn given(&mut self, stored: Array) -> NodeId {
        self.add_input(Input { layout: Layout::contiguous(stored.shape()), stored, faulty: None })
    }

    /// Adds an input that is run twice. With `faulty` the call must fail, and with `sound` the next call must succeed.
    pub fn faulty(&mut self, faulty: Array, sound: Array) -> NodeId {
        self.add_input(Input { layout: Layout::contiguous(sound.shape()), stored: sound, faulty: Some(faulty) })
    }

    /// Generates an array of random elements from `low` up to `high`.
    pub fn uniform(&mut self, dtype: DType, shape: &[usize], low: f64, high: f64) -> Array {
        Array::from_fn(TensorType { dtype, shape: shape.to_vec() }, |_| {
            let value = self.random.uniform(low, high);
            Scalar::Float(if dtype.is_float() { value } else { value.floor() })
        })
    }

    /// Adds random f32 weights, scaled so that a sum of `terms` products has the same magnitude as its input.
    pub fn weights(&mut self, shape: &[usize], terms: usize) -> Result<NodeId> {
        let limit = (3.0 / terms as f64).sqrt();
        self.parameters(shape, -limit, limit)
    }

    /// Adds a constant of random f32 from `low` up to `high`.
    pub fn parameters(&mut self, shape: &[usize], low: f64, high: f64) -> Result<NodeId> {
        let values = self.uniform(DType::F32, shape, low, high);
        self.stored(&values)
    }

    /// Adds a constant that is read lazily from storage, as a model file's tensors are.
    pub fn stored(&mut self, values: &Array) -> Result<NodeId> {
        let layout = Layout::contiguous(values.shape());
        let constant = Constant::stored(values.bytes().to_vec().into(), values.dtype(), layout)?;
        Ok(self.constant(constant))
    }

    fn add_input(&mut self, input: Input) -> NodeId {
        let ty = TensorType { dtype: input.stored.dtype(), shape: input.layout.shape.clone() };
        self.inputs.push(input);
        self.builder.input(ty)
    }
}

impl Deref for Net {
    type Target = Builder;

    fn deref(&self) -> &Builder {
        &self.builder
    }
}

impl DerefMut for Net {
    fn deref_mut(&mut self) -> &mut Builder {
        &mut self.builder
    }
}

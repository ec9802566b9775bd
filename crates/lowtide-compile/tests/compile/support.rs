//! A target that needs no device, and the graphs that several tests compile for it.

use std::sync::Arc;

use lowtide_compile::{Conv, FilterShape, Kernel, Method, Options, Plan, Precision, ReadRows, Target, WriteBytes};
use lowtide_conformance::{Case, Net};
use lowtide_error::Result;
use lowtide_ir::{BinaryOp, Graph, NodeId, WindowAxis};

/// A target that stores filters unchanged, and needs scratch only for pooling.
#[derive(Clone, Copy)]
pub struct PlainTarget {
    pub precision: Precision,
    pub keeps_weights_on_host: bool,
    pub takes_expansions: bool,
}

pub const PLAIN: PlainTarget =
    PlainTarget { precision: Precision::F32, keeps_weights_on_host: true, takes_expansions: false };

/// A method that only asks for this much scratch.
struct PlainMethod(usize);

impl Method for PlainMethod {
    fn name(&self) -> String {
        "plain".to_owned()
    }

    fn scratch_bytes(&self) -> usize {
        self.0
    }
}

impl Target for PlainTarget {
    fn precision(&self) -> Precision {
        self.precision
    }

    fn keeps_weights_on_host(&self) -> bool {
        self.keeps_weights_on_host
    }

    fn takes_expansion(&self, _: &Conv) -> bool {
        self.takes_expansions
    }

    fn page_bytes(&self) -> usize {
        4096
    }

    fn packed_filter_bytes(&self, shape: &FilterShape) -> usize {
        shape.rows() * shape.row_len() * 4
    }

    fn pack_filter(&self, shape: &FilterShape, read: &mut ReadRows, write: &mut WriteBytes) -> Result<()> {
        (0..shape.rows()).try_for_each(|row| write(read(row..row + 1)?.bytes()))
    }

    fn choose(&self, kernel: &Kernel) -> Arc<dyn Method> {
        Arc::new(PlainMethod(if matches!(kernel, Kernel::Pool(_)) { 1000 } else { 0 }))
    }

    fn executable_bytes(&self, _: &Plan) -> usize {
        0
    }

    fn device_bytes(&self) -> usize {
        0
    }

    fn lane_bytes(&self) -> usize {
        0
    }
}

pub fn compile_for(graph: &Graph, target: PlainTarget) -> Plan {
    lowtide_compile::compile(graph, &target, &Options::default()).unwrap()
}

pub fn compile(graph: &Graph) -> Plan {
    compile_for(graph, PLAIN)
}

/// Returns the graph of one case of the operator suite.
pub fn graph_of(name: &str) -> Graph {
    lowtide_conformance::cases().iter().find(|case| case.name() == name).expect(name).graph().unwrap()
}

pub fn plan_of(name: &str) -> Plan {
    compile(&graph_of(name))
}

/// Builds a graph with one output and random weights.
pub fn build(output: fn(&mut Net) -> Result<NodeId>) -> Graph {
    Case::new("graph", move |net| Ok(vec![output(net)?])).graph().unwrap()
}

/// Prints each of the suite's cases under its name, so that related cases can share one snapshot.
pub fn print_cases<T: ToString>(names: &[&str], pass: impl Fn(&Graph) -> T) -> String {
    let sections = names.iter().map(|name| format!("# {name}\n{}", pass(&graph_of(name)).to_string()));
    sections.collect::<Vec<_>>().join("\n\n")
}

/// Builds a 1x1 convolution to 96 channels and a depthwise one, each with a bias and a PReLU.
pub fn inverted_bottleneck(net: &mut Net) -> Result<NodeId> {
    let x = net.floats(&[1, 6, 6, 8]);
    let mut x = net.permute(x, &[0, 3, 1, 2])?;
    for (name, inputs, size, groups) in [("expand", 8, 1, 1), ("depthwise", 1, 3, 96)] {
        net.set_origin(name);
        let filter = net.weights(&[96, inputs, size, size], 9)?;
        x = net.conv(x, filter, &[WindowAxis { size, ..WindowAxis::POINT }; 2], groups)?;
        for op in [BinaryOp::Add, BinaryOp::PRelu] {
            let vector = net.parameters(&[96, 1, 1], 0.0, 1.0)?;
            x = net.binary(op, x, vector)?;
        }
    }
    net.permute(x, &[0, 2, 3, 1])
}

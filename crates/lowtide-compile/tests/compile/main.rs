//! The shape of plans. What they compute is tested on each back end, by the operator suite.

mod arena;
mod checker;
mod fusion;
mod storage;

use std::sync::Arc;

use lowtide_compile::{FilterShape, Kernel, Method, Options, Plan, Precision, ReadRows, Target, WriteBytes};
use lowtide_error::Result;
use lowtide_ir::Graph;

/// Keeps filters as they are, and wants scratch for pooling.
struct PlainTarget(Precision);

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
        self.0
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

fn compile(graph: &Graph) -> Plan {
    lowtide_compile::compile(graph, &PlainTarget(Precision::F32), &Options::default()).unwrap()
}

/// The plan of one case of the operator suite.
fn plan_of(name: &str) -> Plan {
    compile(&lowtide_conformance::cases().iter().find(|case| case.name() == name).expect(name).graph().unwrap())
}

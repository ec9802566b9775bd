//! The shape of plans. What they compute is tested on each back end, by the operator suite.

mod arena;
mod checker;
mod fusion;
mod storage;

use lowtide_compile::{FilterShape, Kernel, Options, Plan, Precision, ReadRows, Target, WriteBytes};
use lowtide_error::Result;
use lowtide_ir::Graph;

/// Keeps filters as they are, and wants scratch for pooling.
struct PlainTarget(Precision);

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

    fn scratch_bytes(&self, kernel: &Kernel) -> usize {
        if matches!(kernel, Kernel::Pool(_)) { 1000 } else { 0 }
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

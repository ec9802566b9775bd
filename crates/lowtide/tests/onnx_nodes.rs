//! ONNX's own operator tests, run through the public API on the CPU.
//!
//! ```sh
//! python scripts/fixtures/onnx_nodes.py target/onnx-nodes
//! LOWTIDE_ONNX_NODES=$PWD/target/onnx-nodes cargo test -p lowtide --test onnx_nodes -- --ignored --nocapture
//! ```

#[path = "../../lowtide-import/tests/onnx/cases.rs"]
mod cases;

use std::collections::BTreeSet;
use std::path::Path;

use cases::Case;
use lowtide::{Argument, Array, ErrorKind, ModelOptions, Result, Runtime, RuntimeOptions, Tensor, Tree};

/// The cases that match, one a line. Names are added, and never removed.
const PASSING: &str = include_str!("onnx_nodes.txt");

/// Some cases ask for more than their element type can give where a sum cancels. Those get this many roundings of the
/// tensor's largest element beyond ONNX's own tolerance, and are counted apart.
const ROUNDINGS: f64 = 4.0;

fn run(runtime: &Runtime, case: &Case) -> Result<Tree<Array>> {
    let model = runtime.load(&case.model, &ModelOptions::default())?;
    let mut tensor = |array: &Array| Tensor::copy_from_bytes(array.bytes(), array.dtype(), array.shape());
    let inputs = case.inputs.clone()?;
    let arguments = inputs.iter().map(|input| input.try_map(&mut tensor).map(Argument::from));
    model.run(&arguments.collect::<Result<Vec<_>>>()?)?.try_map(&mut Tensor::to_array)
}

#[test]
#[ignore = "needs the ONNX node cases"]
fn every_case_matches_or_is_refused() {
    let folder = std::env::var_os("LOWTIDE_ONNX_NODES").expect("LOWTIDE_ONNX_NODES names the folder of cases");
    let (cases, runtime) = (cases::read(Path::new(&folder)), Runtime::new(&RuntimeOptions::default()).unwrap());
    let mut listed: BTreeSet<&str> = PASSING.lines().collect();
    let (mut matched, mut strictly, mut refused, mut faults) = (0, 0, 0, Vec::new());
    for case in &cases {
        let (name, is_listed) = (&case.name, listed.remove(case.name.as_str()));
        let result = run(&runtime, case);
        strictly += usize::from(result.as_ref().is_ok_and(|result| case.difference(result, 0.0).is_none()));
        match result.map(|result| case.difference(&result, ROUNDINGS)) {
            Ok(None) if is_listed => matched += 1,
            Ok(None) => faults.push(format!("{name} matches: add it to onnx_nodes.txt")),
            Ok(Some(difference)) => faults.push(format!("{name} is wrong: {difference}")),
            Err(error) if error.kind() == ErrorKind::Unsupported && !is_listed => refused += 1,
            Err(error) => faults.push(format!("{name} fails: {error}")),
        }
    }
    faults.extend(listed.iter().map(|name| format!("{name} is listed, but is not among the cases")));
    println!("of {} cases, {matched} match ({strictly} strictly) and {refused} are refused", cases.len());
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

//! Runs a model file on the reference evaluator.

use std::path::Path;

use lowtide_error::Result;
use lowtide_import::{DiskFiles, ImportOptions, Program};
use lowtide_ir::{Array, Builder, Graph, NodeId, Tree, evaluate};

pub fn open(path: &Path) -> Result<Box<dyn Program>> {
    lowtide_import::open(path, &DiskFiles, &ImportOptions::default())
}

/// Traces `program`. Returns the graph, the arrays that are its inputs, and the nested outputs.
pub fn trace(program: &dyn Program, arguments: &[Tree<Array>]) -> Result<(Graph, Vec<Array>, Tree<NodeId>)> {
    let (mut builder, mut inputs, mut traced) = (Builder::new(), Vec::new(), Vec::new());
    for (argument, parameter) in arguments.iter().zip(&program.description().inputs) {
        traced.push(Some(argument.map(|array| {
            if parameter.decides_shape {
                return builder.literal(array.clone());
            }
            inputs.push(array.clone());
            builder.input(array.ty().clone())
        })));
    }
    let result = program.trace(&mut builder, &traced)?;
    Ok((builder.finish(result.tensors().into_iter().copied().collect()), inputs, result))
}

pub fn run(program: &dyn Program, arguments: &[Tree<Array>]) -> Result<Tree<Array>> {
    let (graph, inputs, result) = trace(program, arguments)?;
    let mut outputs = evaluate::run(&graph, &inputs)?.into_iter();
    Ok(result.map(|_| outputs.next().unwrap()))
}

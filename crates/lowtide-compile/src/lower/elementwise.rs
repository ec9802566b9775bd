//! Lowers groups of elementwise nodes to [`Map`] kernels. Concatenation, padding and updates also become maps, which
//! copy or fill parts of the result.

use std::collections::HashMap;

use lowtide_error::Result;
use lowtide_ir::{DType, Layout, NodeId, Op, Scalar, Span, coalesce};

use super::Lowering;
use super::placement::LOOKAHEAD;
use crate::fuse::splat;
use crate::kernel::{Action, Instruction, Kernel, Map, Operand};

/// A [`Map`] under construction, whose output has not been chosen yet.
#[derive(Default)]
struct Code {
    inputs: Vec<Operand>,
    instructions: Vec<Instruction>,
    registers: HashMap<NodeId, usize>,
}

impl Lowering<'_> {
    pub(super) fn elementwise(&mut self, id: NodeId) -> Result<Operand> {
        let (mut code, shape) = (Code::default(), &self.graph[id].ty.shape);
        self.emit(id, true, &mut code)?;
        // The result follows the layout of its largest input, so that channels stay last from one convolution to the
        // next.
        let moved = |input: &&Operand| {
            let axes = input.layout.shape.iter().zip(&input.layout.strides);
            axes.filter(|(_, stride)| **stride != 0).map(|(size, _)| size).product::<usize>()
        };
        let largest = code.inputs.iter().rev().max_by_key(moved);
        let natural = largest.map_or_else(|| Layout::contiguous(shape), |input| input.layout.broadcast(shape)).order();
        let order = self.best_order(id, natural, None);
        let dtype = self.storage(id, &code.inputs.iter().collect::<Vec<_>>());
        let output = self.result(id, &order, dtype, |_| true);
        self.push_map(id, code, &output)?;
        Ok(output)
    }

    /// Appends the instructions for `id`, and returns the index of its value. With `compute` they apply the node's
    /// operator, and otherwise they load its result.
    fn emit(&mut self, id: NodeId, compute: bool, code: &mut Code) -> Result<usize> {
        if let Some(&register) = code.registers.get(&id) {
            return Ok(register);
        }
        let node = &self.graph[id];
        let action = if let Some(value) = splat(self.graph, id) {
            Action::Literal(value)
        } else if compute {
            let operands =
                node.operands.iter().map(|&operand| self.emit(operand, self.fusion.absorbed[operand.index()], code));
            let operands = operands.collect::<Result<Vec<_>>>()?;
            match node.op {
                Op::Unary(op) => Action::Unary(op, operands[0]),
                Op::Binary(op) => Action::Binary(op, operands[0], operands[1]),
                Op::Select => Action::Select(operands[0], operands[1], operands[2]),
                Op::Check { .. } => Action::Check(operands[0]),
                _ => Action::Cast(operands[0]),
            }
        } else {
            code.inputs.push(self.value(id)?);
            Action::Load(code.inputs.len() - 1)
        };
        code.instructions.push(Instruction { dtype: node.ty.dtype, action });
        code.registers.insert(id, code.instructions.len() - 1);
        Ok(code.instructions.len() - 1)
    }

    fn push_map(&mut self, id: NodeId, code: Code, output: &Operand) -> Result<()> {
        let (shape, order) = (&output.layout.shape, output.layout.order());
        let arrange = |operand: &Operand| operand.with(operand.layout.broadcast(shape).permuted(&order));
        let (mut inputs, mut output): (Vec<_>, _) = (code.inputs.iter().map(arrange).collect(), arrange(output));
        coalesce(&mut inputs.iter_mut().chain([&mut output]).map(|operand| &mut operand.layout).collect::<Vec<_>>());
        self.push(id, Kernel::Map(Map { inputs, code: code.instructions, output }))
    }

    /// Copies `id`'s value to `target`, broadcasting it if necessary. It adds no step if the value is already there.
    pub(super) fn write(&mut self, id: NodeId, target: &Operand) -> Result<()> {
        if target.layout.elements() == 0 {
            return Ok(());
        }
        let mut code = Code::default();
        self.emit(id, false, &mut code)?;
        let in_place = |source: &Operand| {
            let [source_view, target_view] =
                [source, target].map(|operand| operand.layout.broadcast(&target.layout.shape));
            source.buffer == target.buffer && source_view == target_view
        };
        if code.inputs.first().is_some_and(in_place) { Ok(()) } else { self.push_map(id, code, target) }
    }

    /// Chooses the order of axes and the storage type for a result that is mostly a copy of `source`.
    fn like(&mut self, id: NodeId, source: NodeId) -> Result<(Vec<usize>, DType)> {
        let source = splat(self.graph, source).is_none().then(|| self.value(source)).transpose()?;
        let natural =
            source.as_ref().map_or_else(|| (0..self.graph[id].ty.rank()).collect(), |source| source.layout.order());
        Ok((self.best_order(id, natural, None), self.storage(id, &Vec::from_iter(&source))))
    }

    pub(super) fn concat(&mut self, id: NodeId, axis: usize) -> Result<Operand> {
        let (graph, parts) = (self.graph, &self.graph[id].operands);
        let longest = parts.iter().copied().max_by_key(|&part| graph[part].ty.shape[axis]).unwrap_or(parts[0]);
        let (order, dtype) = self.like(id, longest)?;
        let whole = self.concat_home(id, &order, dtype, LOOKAHEAD);
        let mut start = 0;
        for &part in parts {
            let len = graph[part].ty.shape[axis];
            self.write(part, &whole.with(whole.layout.sliced(axis, Span::new(start, len))))?;
            start += len;
        }
        Ok(whole)
    }

    pub(super) fn pad(&mut self, id: NodeId, amounts: &[[usize; 2]], value: Scalar) -> Result<Operand> {
        let (node, source) = (&self.graph[id], self.graph[id].operands[0]);
        let (order, dtype) = self.like(id, source)?;
        let whole = self.result(id, &order, dtype, |_| true);
        let fill = vec![Instruction { dtype: node.ty.dtype, action: Action::Literal(value) }];
        self.push_map(id, Code { instructions: fill, ..Code::default() }, &whole)?;
        let inside =
            amounts.iter().zip(&self.graph[source].ty.shape).map(|([before, _], &size)| Span::new(*before, size));
        self.write(source, &whole.with(whole.layout.region(inside)))?;
        Ok(whole)
    }

    pub(super) fn update(&mut self, id: NodeId, spans: &[Span]) -> Result<Operand> {
        let (base, patch) = (self.graph[id].operands[0], self.graph[id].operands[1]);
        // Consecutive updates work in place in one buffer. Otherwise, filling a tensor row by row would take quadratic
        // time.
        let continues_run = matches!(self.graph[base].op, Op::Update { .. })
            && !self.usage.is_folded(base)
            && self.usage.only_user(base) == Some(id)
            && patch != base;
        let whole = if continues_run {
            self.value(base)?
        } else {
            let (order, dtype) = self.like(id, base)?;
            let whole = self.result(id, &order, dtype, |_| true);
            self.write(base, &whole)?;
            whole
        };
        self.write(patch, &whole.with(whole.layout.region(spans.iter().copied())))?;
        Ok(whole)
    }
}

//! Turns assertions on tensor values into run-time checks.
//!
//! `assert` and `torch._assert` compile to a branch whose one side only raises an error. Such a branch need not be
//! decided while tracing. Its condition becomes a check in the graph, and tracing continues on the side that does not
//! raise.

use lowtide_error::Result;
use lowtide_ir::{DType, UnaryOp};

use super::{Frame, Interpreter};
use crate::torchscript::builtins::text;
use crate::torchscript::heap::Value;
use crate::torchscript::syntax::{Callee, Expression, Statement};

/// The arguments of `expression`, if it calls the operator `name`.
fn call_of<'m>(expression: &'m Expression, name: &str) -> Option<&'m [Expression]> {
    let Expression::Call(Callee::Operator(operator), arguments) = expression else { return None };
    (operator.name == name).then_some(&arguments.positional)
}

/// Strips any number of `not` from `expression`, and returns whether that number was odd.
fn without_not(mut expression: &Expression) -> (&Expression, bool) {
    let mut is_negated = false;
    while let Some([inner]) = call_of(expression, "aten::__not__") {
        (expression, is_negated) = (inner, !is_negated);
    }
    (expression, is_negated)
}

/// If the first statement's expression decides a branch, returns the blocks that run when it is false and when it is
/// true. PyTorch prints a long condition as an assignment just before its `if`, so that form counts too.
fn sides(statements: &[Statement]) -> Option<[&[Statement]; 2]> {
    match statements {
        [Statement::If(_, then, otherwise), ..] => Some([otherwise, then]),
        [Statement::Assign(Expression::Local(slot), _), Statement::If(condition, then, otherwise), ..] => {
            let (Expression::Local(tested), is_negated) = without_not(condition) else { return None };
            (tested == slot).then_some(if is_negated { [then, otherwise] } else { [otherwise, then] })
        }
        _ => None,
    }
}

/// If `block` always raises an error, returns the error's message and the statements before the `raise`.
fn raised(block: &[Statement]) -> Option<(&Expression, &[Statement])> {
    let is_straight = |statement: &&Statement| matches!(statement, Statement::Assign(..) | Statement::Evaluate(_));
    block.iter().take_while(is_straight).enumerate().find_map(|(index, statement)| {
        let Statement::Evaluate(call) = statement else { return None };
        Some((call_of(call, "prim::RaiseException")?.first()?, &block[..index]))
    })
}

impl<'m> Interpreter<'m, '_> {
    /// Evaluates `expression`, which belongs to the first of `statements`. If it is the condition of an assertion on a
    /// tensor, this adds the check and returns the value that avoids the `raise`.
    pub fn evaluate_condition(
        &mut self,
        expression: &'m Expression,
        statements: &'m [Statement],
        frame: &mut Frame,
    ) -> Result<Value> {
        let (test, is_negated) = without_not(expression);
        let (Expression::Call(Callee::Operator(to_bool), _), Some([operand]), Some(sides)) =
            (test, call_of(test, "aten::Bool"), sides(statements))
        else {
            return self.evaluate(expression, frame);
        };
        self.heap.budget.spend(sides[0].len() + sides[1].len())?;
        let (passing, (message, before)) = match sides.map(raised) {
            [Some(raise), None] => (true, raise),
            [None, Some(raise)] => (false, raise),
            _ => return self.evaluate(expression, frame),
        };
        let operand = self.evaluate(operand, frame)?;
        let node = match operand {
            Value::Tensor(tensor) => Some(self.tensors.read(tensor)?),
            _ => None,
        };
        let builder = &*self.tensors.builder;
        let Some(node) = node.filter(|&node| builder.node(node).constant.is_none() && builder.ty(node).elements() == 1)
        else {
            let is_true = self.call_operator(to_bool, &[operand], &Vec::new())? == Value::Bool(true);
            return Ok(Value::Bool(is_true != is_negated));
        };
        let message = self.describe_message(message, before, frame)?;
        let builder = &mut *self.tensors.builder;
        let is_true = builder.cast(node, DType::Bool)?;
        let holds = if passing == is_negated { builder.unary(UnaryOp::Not, is_true)? } else { is_true };
        builder.check(holds, format!("the model raised an error: {message}").trim_end_matches([':', ' ']))?;
        Ok(Value::Bool(passing))
    }

    /// Builds an error's message without running the block that raises it. A part that only that block could compute is
    /// shown as `?`.
    fn describe_message(&mut self, message: &Expression, before: &[Statement], frame: &Frame) -> Result<String> {
        let text = self.nested(|this| match message {
            Expression::Str(text) => Ok(text.to_string()),
            Expression::Local(slot) => {
                let assignment = before.iter().enumerate().rev().find_map(|(index, statement)| match statement {
                    Statement::Assign(Expression::Local(target), source) if target == slot => Some((index, source)),
                    _ => None,
                });
                match (assignment, frame.get(*slot).and_then(Option::as_ref)) {
                    (Some((index, source)), _) => this.describe_message(source, &before[..index], frame),
                    (None, Some(value @ (Value::Str(_) | Value::Int(_) | Value::Float(_)))) => {
                        text::to_str(&mut this.heap, value)
                    }
                    _ => Ok("?".into()),
                }
            }
            _ => match (call_of(message, "aten::add"), call_of(message, "aten::format")) {
                (Some([left, right]), _) => {
                    Ok(this.describe_message(left, before, frame)? + &this.describe_message(right, before, frame)?)
                }
                (_, Some([template, values @ ..])) => {
                    let (template, mut values) = (this.describe_message(template, before, frame)?, values.iter());
                    let mut pieces = template.split("{}");
                    let start = pieces.next().unwrap_or_default().to_owned();
                    pieces.try_fold(start, |text, piece| {
                        let value = values.next().map(|value| this.describe_message(value, before, frame));
                        Ok(text + &value.transpose()?.unwrap_or_default() + piece)
                    })
                }
                _ => Ok("?".into()),
            },
        })?;
        self.heap.spend((before.len() + text.len()) / 16)?;
        Ok(text)
    }
}

//! Register allocation for an elementwise kernel.
//!
//! Each value needs a register, which is a block's worth of scratch. A register is reused once its value is dead, which
//! keeps the working set small.

use lowtide_compile::{Action, Map};
use lowtide_ir::{BinaryOp, DType, Scalar};

use crate::element::Class;

/// The instructions of a kernel, with their registers.
pub struct Program {
    pub steps: Box<[Step]>,
    /// The number of registers that the steps use.
    pub registers: usize,
    /// The size of the widest [`Class`] among the values.
    pub element_bytes: usize,
}

/// One instruction, and the register that receives its value.
#[derive(Clone, Copy)]
pub struct Step {
    pub action: Action,
    pub dtype: DType,
    pub register: usize,
    /// Set for literals and broadcast inputs, whose value is often the same as in the previous block. Such a value has
    /// a register to itself, so that it need not be loaded again.
    pub is_cached: bool,
}

impl Program {
    pub fn new(map: &Map) -> Self {
        let actions: Vec<Action> = map.code.iter().map(|instruction| simplify(instruction.action, map)).collect();
        let mut steps: Vec<Step> = Vec::with_capacity(actions.len());
        for (index, (&action, instruction)) in actions.iter().zip(&map.code).enumerate() {
            let is_cached = match action {
                Action::Literal(_) => true,
                Action::Load(input) => map.inputs[input].layout.strides.contains(&0),
                _ => false,
            };
            // A result never shares a register with its own operands, because a cast cannot widen in place.
            let is_live = |value: usize| actions[index..].iter().any(|&later| reads(later, value));
            let is_taken = |register: usize| {
                let holds = |(value, step): (usize, &Step)| {
                    step.register == register && (is_cached || step.is_cached || is_live(value))
                };
                steps.iter().enumerate().any(holds)
            };
            let register = (0..index).find(|&register| !is_taken(register)).unwrap_or(index);
            steps.push(Step { action, dtype: instruction.dtype, register, is_cached });
        }
        Self {
            registers: steps.iter().map(|step| step.register + 1).max().unwrap_or(1),
            element_bytes: steps.iter().map(|step| Class::of(step.dtype).dtype().size()).max().unwrap_or(4),
            steps: steps.into(),
        }
    }
}

/// Replaces `x²` by a multiplication, which is much faster than `pow`.
fn simplify(action: Action, map: &Map) -> Action {
    match action {
        Action::Binary(BinaryOp::Pow, base, power) if map.code[power].action == Action::Literal(Scalar::Float(2.0)) => {
            Action::Binary(BinaryOp::Mul, base, base)
        }
        _ => action,
    }
}

/// Whether `value` is an operand of the action.
fn reads(action: Action, value: usize) -> bool {
    match action {
        Action::Load(_) | Action::Literal(_) => false,
        Action::Unary(_, a) | Action::Cast(a) | Action::Check(a) => a == value,
        Action::Binary(_, a, b) => [a, b].contains(&value),
        Action::Select(a, b, c) => [a, b, c].contains(&value),
    }
}

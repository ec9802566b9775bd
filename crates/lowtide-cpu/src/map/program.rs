//! Gives each value of an elementwise kernel a register: a block's worth of scratch.

use lowtide_compile::{Action, Map};
use lowtide_ir::{BinaryOp, DType, Scalar};

use crate::element::Class;

pub struct Program {
    pub steps: Box<[Step]>,
    pub registers: usize,
    /// Of the widest class that it uses.
    pub element_bytes: usize,
}

#[derive(Clone, Copy)]
pub struct Step {
    pub action: Action,
    pub dtype: DType,
    pub register: usize,
    /// Its value is often that of the block before, so it has its register to itself.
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
            // Operands keep their registers through the step, because a cast cannot widen in place.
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

fn simplify(action: Action, map: &Map) -> Action {
    match action {
        Action::Binary(BinaryOp::Pow, base, power) if map.code[power].action == Action::Literal(Scalar::Float(2.0)) => {
            Action::Binary(BinaryOp::Mul, base, base)
        }
        _ => action,
    }
}

fn reads(action: Action, value: usize) -> bool {
    match action {
        Action::Load(_) | Action::Literal(_) => false,
        Action::Unary(_, a) | Action::Cast(a) | Action::Check(a) => a == value,
        Action::Binary(_, a, b) => [a, b].contains(&value),
        Action::Select(a, b, c) => [a, b, c].contains(&value),
    }
}

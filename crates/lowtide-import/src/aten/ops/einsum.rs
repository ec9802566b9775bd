//! Lowers `einsum`, and `tensordot` by writing it as an `einsum` equation.

use lowtide_error::{Result, ensure};
use lowtide_ir::MAX_RANK;

use crate::aten::call::Call;
use crate::aten::entry::{Entry, general};
use crate::aten::tensors::Value;

pub(super) const OPERATORS: &[Entry] = &[
    // `path` only suggests an order for the products, so it can be ignored.
    general("einsum", "equation tensors path=None", |c| {
        let (equation, operands) = (c.text("equation")?, c.nodes("tensors")?);
        let y = c.builder().einsum(&equation, &operands)?;
        Ok(match c.items("tensors")[..] {
            [Value::Tensor(only)] => Value::Tensor(c.tensors.possible_alias(only, y, None)),
            _ => c.opaque_result(y),
        })
    }),
    general("tensordot", "self other dims_self dims_other", tensordot),
];

fn tensordot(c: &mut Call) -> Result<Value> {
    let (left, right) = (c.node("self")?, c.node("other")?);
    let (left_axes, right_axes) = (c.axes("dims_self", c.rank(left))?, c.axes("dims_other", c.rank(right))?);
    ensure!(left_axes.len() == right_axes.len(), Model, "{left_axes:?} and {right_axes:?} are not pairs of axes");
    let paired = |axis| right_axes.iter().position(|&paired| paired == axis).map_or(MAX_RANK + axis, |n| left_axes[n]);
    let terms: [Vec<usize>; 2] = [(0..c.rank(left)).collect(), (0..c.rank(right)).map(paired).collect()];
    let kept: Vec<usize> = terms.concat().into_iter().filter(|label| !left_axes.contains(label)).collect();
    let spell = |labels: &[usize]| labels.iter().map(|&label| char::from(b'a' + label as u8)).collect::<String>();
    let y =
        c.builder().einsum(&format!("{},{}->{}", spell(&terms[0]), spell(&terms[1]), spell(&kept)), &[left, right])?;
    Ok(c.opaque_result(y))
}

//! Prints a plan as text, for debugging and for snapshot tests of the compiler.
//!
//! The buffers come first, each with its place and size. Then each line gives one step: its output, its kernel with the
//! inputs and attributes, the method that the target chose, and the layer of the source model that it came from.
//!
//! ```text
//! plan in f32, arena of 0 bytes
//! b0: input 0, 32 bytes
//! b1: output 0, 24 bytes
//! b2: weight 0, 256 bytes
//! 0: b1<f32 1x1x2x3> = conv(b0<f32 1x1x2x4>) window=1x1 filter=b2 method=[plain] from "head"
//! ```
//!
//! An operand shows its strides unless they are row-major, and its offset unless that is zero. Both are in elements.
//! Layer names and messages come from the model file, so they are quoted and escaped.

use std::fmt::{self, Display, Formatter};

use lowtide_ir::{Summation, WindowText};

use crate::buffer::{Buffer, BufferId, Place};
use crate::kernel::{Action, Activation, Conv, Expansion, Instruction, Kernel, Map, Operand, RowOp};
use crate::plan::{Plan, Step};

impl Display for Plan {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "plan in {}, arena of {} bytes", self.precision, self.arena_bytes)?;
        for (index, buffer) in self.buffers.iter().enumerate() {
            write!(f, "\n{}: {buffer}", BufferId(index))?;
        }
        for (role, ports) in [("input", &self.inputs), ("output", &self.outputs)] {
            for (index, port) in ports.iter().enumerate() {
                if matches!(self.buffer(port.buffer).place, Place::Arena { .. }) {
                    write!(f, "\n{role} {index} is staged in {}", port.buffer)?;
                }
            }
        }
        self.steps.iter().enumerate().try_for_each(|(index, step)| write!(f, "\n{index}: {step}"))
    }
}

impl Display for BufferId {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "b{}", self.0)
    }
}

impl Display for Buffer {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let bytes = self.bytes;
        match &self.place {
            // The tensor between an expansion and its convolution is never stored.
            Place::Arena { .. } if bytes == 0 => f.write_str("empty"),
            Place::Arena { offset, alive } => write!(f, "arena at {offset}, {bytes} bytes, live in steps {alive:?}"),
            Place::Weight(index) => write!(f, "weight {index}, {bytes} bytes"),
            Place::Input(index) => write!(f, "input {index}, {bytes} bytes"),
            Place::Output(index) => write!(f, "output {index}, {bytes} bytes"),
        }
    }
}

impl Display for Operand {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}<{} {}>", self.buffer, self.dtype, self.layout)
    }
}

impl Display for Step {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let inputs: Vec<String> = self.kernel.inputs().into_iter().map(Operand::to_string).collect();
        write!(f, "{} = {}({})", self.kernel.output(), self.kernel.name(), inputs.join(", "))?;
        write_attributes(f, &self.kernel)?;
        write_optional(f, "message", self.check_message.as_ref().map(|message| format!("{message:?}")))?;
        write!(f, " method=[{}]", self.method.name())?;
        write_optional(f, "scratch", self.scratch)?;
        if self.origin.is_empty() { Ok(()) } else { write!(f, " from {:?}", self.origin) }
    }
}

fn write_optional(f: &mut Formatter<'_>, name: &str, value: Option<impl Display>) -> fmt::Result {
    value.map_or(Ok(()), |value| write!(f, " {name}={value}"))
}

fn write_flag(f: &mut Formatter<'_>, name: &str, is_set: bool) -> fmt::Result {
    if is_set { write!(f, " {name}") } else { Ok(()) }
}

fn write_attributes(f: &mut Formatter<'_>, kernel: &Kernel) -> fmt::Result {
    match kernel {
        Kernel::Map(map) => write_code(f, map),
        Kernel::Conv(conv) => write_conv(f, conv),
        Kernel::MatMul(_) | Kernel::CumSum(_) | Kernel::Resample(_) => Ok(()),
        Kernel::Pool(pool) => write!(f, " {:?} {}", pool.kind, WindowText(&pool.window)),
        Kernel::Reduce(reduce) => write!(f, " {:?}", reduce.op),
        Kernel::Rows(rows) => match rows.op {
            RowOp::Softmax { log } => write_flag(f, "log", log),
            RowOp::Normalize { epsilon, centered, scale, bias } => {
                write!(f, " epsilon={epsilon:?}")?;
                write_flag(f, "centered", centered)?;
                write_optional(f, "scale", scale)?;
                write_optional(f, "bias", bias)
            }
        },
        Kernel::Gather(gather) => write_flag(f, "from_end", gather.from_end),
        Kernel::Attention(attention) => write!(f, " {}", attention.options),
    }
}

/// A convolution's second input, if it has one, is its residual.
fn write_conv(f: &mut Formatter<'_>, conv: &Conv) -> fmt::Result {
    if let Some(Expansion { filter, packed, bias, activation }) = conv.expansion {
        write!(f, " expansion=[channels={} filter={packed}", filter.outputs)?;
        write_optional(f, "bias", bias)?;
        write_optional(f, "activation", activation)?;
        f.write_str("]")?;
    }
    write!(f, " {}", WindowText(&conv.window))?;
    write_optional(f, "groups", Some(conv.filter.groups).filter(|&groups| groups > 1))?;
    write_flag(f, "exact", conv.summation == Summation::Exact)?;
    write!(f, " filter={}", conv.packed)?;
    write_optional(f, "bias", conv.epilogue.bias)?;
    write_optional(f, "activation", conv.epilogue.activation)?;
    write_flag(f, "activate_first", conv.epilogue.activate_first)
}

/// Writes fused code as assignments to the values `v0`, `v1` and so on. A plain copy has nothing to show.
fn write_code(f: &mut Formatter<'_>, map: &Map) -> fmt::Result {
    if matches!(map.code[..], [Instruction { action: Action::Load(_), .. }]) {
        return Ok(());
    }
    for (index, Instruction { dtype, action }) in map.code.iter().enumerate() {
        write!(f, "{}v{index} = ", if index == 0 { " {" } else { "; " })?;
        match action {
            Action::Load(input) => write!(f, "in{input}"),
            Action::Literal(value) => write!(f, "{value}"),
            Action::Unary(op, a) => write!(f, "{op:?}(v{a})"),
            Action::Binary(op, a, b) => write!(f, "{op:?}(v{a}, v{b})"),
            Action::Select(a, b, c) => write!(f, "Select(v{a}, v{b}, v{c})"),
            Action::Cast(a) => write!(f, "v{a} as {dtype}"),
            Action::Check(a) => write!(f, "Check(v{a})"),
        }?;
    }
    f.write_str("}")
}

impl Display for Activation {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::PRelu(slopes) => write!(f, "PRelu({slopes})"),
            other => write!(f, "{other:?}"),
        }
    }
}

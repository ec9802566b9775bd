//! Runs a [`Program`] on one block.
//!
//! Every value is a dense row-major array of its [`Class`]. A load widens its input into a register, unless the input
//! already has that form and can be read in place. Likewise the last instruction writes straight to the output when it
//! can.

use std::ptr::null_mut;

use lowtide_compile::{Action, Fault, Map};
use lowtide_ir::{BinaryOp, DType, Scalar, UnaryOp, evaluate};

use super::MapJob;
use super::program::{Program, Step};
use crate::copy::{convert, copy};
use crate::element::{Class, Elements, Stored, with_stored};
use crate::elementwise;
use crate::matrix::Matrix;

/// The state that one task keeps from block to block.
pub struct Interpreter<'a> {
    job: &'a MapJob,
    registers: *mut u8,
    /// The address of each value. It is in the value's register, or in an input or output that already has the right
    /// form.
    values: [*mut u8; Map::MAX_INSTRUCTIONS],
    /// For each cached load, the address that it read in the previous block.
    cached_from: [*mut u8; Map::MAX_INSTRUCTIONS],
    last_extent: [usize; 2],
}

impl<'a> Interpreter<'a> {
    #[inline(always)]
    pub fn new(job: &'a MapJob, registers: *mut u8) -> Self {
        Self { job, registers, values: [null_mut(); _], cached_from: [null_mut(); _], last_extent: [0; 2] }
    }

    /// Computes one block. `block` returns the block of the operand with a given index.
    ///
    /// # Safety
    /// `program` must be the job's. Every operand's block must be accessible over `extent`, and no other thread may use
    /// the output's. The registers given to [`Interpreter::new`] must be private to this task, and each must hold
    /// `extent`.
    pub unsafe fn run(
        &mut self,
        program: &Program,
        extent: [usize; 2],
        block: &impl Fn(usize) -> Matrix<u8>,
    ) -> Result<(), Fault> {
        let MapJob { simd, ref operands, register_bytes, .. } = *self.job;
        let (len, last) = (extent[0] * extent[1], program.steps.len() - 1);
        let (output, output_type) = (block(operands.len() - 1), operands[operands.len() - 1].dtype);
        let is_in_form = |block: Matrix<u8>, dtype: DType| Class::of(dtype).dtype() == dtype && block.is_dense(extent);
        let is_same_extent = std::mem::replace(&mut self.last_extent, extent) == extent;
        for (index, step) in program.steps.iter().enumerate() {
            let target = if index == last && !step.is_cached && is_in_form(output, output_type) {
                output.start
            } else {
                self.registers.wrapping_add(step.register * register_bytes)
            };
            self.values[index] = target;
            // SAFETY: the caller guarantees the blocks over `extent`, and `target` is a register or the dense output
            // block, so it holds `len` values. `Program::new` keeps each operand's register apart from the result's
            // until its last use.
            unsafe {
                match step.action {
                    Action::Load(input) => {
                        let (source, dtype) = (block(input), operands[input].dtype);
                        let is_same_source =
                            std::mem::replace(&mut self.cached_from[index], source.start) == source.start;
                        let target = Matrix::row_major(target, extent[1]);
                        if is_in_form(source, dtype) {
                            self.values[index] = source.start;
                        } else if step.is_cached && is_same_extent && is_same_source {
                        } else if dtype == DType::F32 {
                            copy(simd, source.cast(), target.cast(), extent);
                        } else {
                            with_stored!(dtype, T => convert(source.cast(), target.cast(), extent, T::widen));
                        }
                    }
                    Action::Literal(_) if is_same_extent => {}
                    Action::Literal(value) => with_stored!(Class::of(step.dtype).dtype(), T => {
                        std::slice::from_raw_parts_mut(target.cast(), len).fill(T::from_scalar(value.cast(step.dtype)));
                    }),
                    _ => self.compute(&program.steps, step, target, len)?,
                }
            }
        }
        let result = Matrix::row_major(self.values[last], extent[1]);
        // SAFETY: the last value is dense and has the output's class. The caller guarantees the output's block, and the
        // first arm skips the copy where the two are the same.
        unsafe {
            match output_type {
                _ if result.start == output.start => {}
                DType::F32 => copy(simd, result.cast(), output.cast(), extent),
                _ => with_stored!(output_type, T => convert(result.cast(), output.cast(), extent, T::narrow)),
            }
        }
        Ok(())
    }

    /// Runs one instruction that is not a load or a literal, and rounds or wraps its result to the instruction's type.
    ///
    /// # Safety
    /// The instruction's operands in `self.values` must each hold `len` elements of their class. `target` must be
    /// writable for `len` elements of the result's class, and must not overlap an operand.
    unsafe fn compute(&self, steps: &[Step], step: &Step, target: *mut u8, len: usize) -> Result<(), Fault> {
        let (simd, class) = (self.job.simd, Class::of(step.dtype));
        let class_of = |value: usize| Class::of(steps[value].dtype);
        let floats = |value: usize| self.values[value].cast::<f32>().cast_const();
        let elements = |value: usize| Elements { dtype: class_of(value).dtype(), start: self.values[value] };
        let result = Elements { dtype: class.dtype(), start: target };
        // SAFETY: the caller guarantees `len` elements in each operand and in `target`, and each arm accesses them as
        // the class that the program gives them.
        unsafe {
            match step.action {
                Action::Load(_) | Action::Literal(_) => unreachable!("`run` makes these"),
                Action::Unary(op, a) if class == Class::F32 => {
                    let [source, target] = [self.values[a], target].map(|start| Matrix::row_major(start.cast(), 0));
                    elementwise::unary(simd, op, source, target, [1, len]);
                }
                Action::Unary(op, a) => unary(op, elements(a), result, len),
                Action::Binary(op, a, b) if class_of(a) == Class::F32 => {
                    if op == BinaryOp::Pow && steps[b].action == Action::Literal(Scalar::Float(3.0)) {
                        elementwise::binary(simd, BinaryOp::Mul, [floats(a); 2], target.cast(), len);
                        elementwise::binary(simd, BinaryOp::Mul, [target.cast(), floats(a)], target.cast(), len);
                    } else {
                        elementwise::binary(simd, op, [floats(a), floats(b)], target.cast(), len);
                    }
                }
                Action::Binary(op, a, b) => binary(op, [elements(a), elements(b)], result, len)?,
                Action::Select(condition, a, b) if class == Class::F32 => {
                    elementwise::select(simd, [condition, a, b].map(floats), target.cast(), len);
                }
                Action::Select(condition, a, b) => {
                    for index in 0..len {
                        let chosen = self.values[if *floats(condition).add(index) != 0.0 { a } else { b }];
                        *target.cast::<u64>().add(index) = *chosen.cast::<u64>().add(index);
                    }
                }
                Action::Cast(a) => match class_of(a) {
                    Class::F32 => cast::<f32>(self.values[a], step.dtype, target, len),
                    Class::F64 => cast::<f64>(self.values[a], step.dtype, target, len),
                    Class::I64 => cast::<i64>(self.values[a], step.dtype, target, len),
                },
                Action::Check(a) => {
                    // The loop has no early exit, so that the compiler can vectorise it.
                    if (0..len).fold(false, |failed, index| failed | (*floats(a).add(index) == 0.0)) {
                        return Err(Fault::FailedCheck);
                    }
                    floats(a).copy_to(target.cast(), len);
                }
            }
            if matches!(step.action, Action::Unary(..) | Action::Binary(..))
                && ![class.dtype(), DType::Bool].contains(&step.dtype)
            {
                with_stored!(step.dtype, T => {
                    let values = std::slice::from_raw_parts_mut(target.cast(), len);
                    values.iter_mut().for_each(|value| *value = T::narrow(*value).widen());
                });
            }
        }
        Ok(())
    }
}

/// Converts values to `dtype`, and stores them widened to the class of that type.
///
/// # Safety
/// `source` must hold `len` values of `S`. `target` must be writable for `len` values of the class of `dtype`, and must
/// not overlap the source.
unsafe fn cast<S: Stored>(source: *const u8, dtype: DType, target: *mut u8, len: usize) {
    // SAFETY: the caller guarantees `len` values of `S`, which the target does not overlap.
    let source = unsafe { std::slice::from_raw_parts(source.cast::<S>(), len) };
    with_stored!(dtype, T => {
        // SAFETY: the caller guarantees room for `len` values of `T::Wide`, apart from the source.
        let target = unsafe { std::slice::from_raw_parts_mut(target.cast(), len) };
        target.iter_mut().zip(source).for_each(|(target, value)| *target = T::from_scalar(value.to_scalar()).widen());
    })
}

/// Applies an operator to integers or f64. These are rare enough to leave to the reference evaluator.
///
/// # Safety
/// `source` must be readable, and `target` writable by this thread alone, for `len` elements.
unsafe fn unary(op: UnaryOp, source: Elements, target: Elements, len: usize) {
    // SAFETY: `index < len`, and the caller guarantees `len` elements in both arrays.
    (0..len).for_each(|index| unsafe { target.set(index, evaluate::unary(op, source.get(index))) });
}

/// Applies an operator to integers or f64. The operators that are common on indices and masks have their own loops, and
/// the rest use the reference evaluator.
///
/// # Safety
/// `a` and `b` must be readable for `len` elements of the same type. `target` must be writable, by this thread alone,
/// for `len` elements of the result's class.
unsafe fn binary(op: BinaryOp, [a, b]: [Elements; 2], target: Elements, len: usize) -> Result<(), Fault> {
    macro_rules! each {
        ($ty:ty, $function:expr) => {
            for index in 0..len {
                *target.start.cast::<$ty>().add(index) =
                    $function(*a.start.cast::<i64>().add(index), *b.start.cast::<i64>().add(index));
            }
        };
    }
    // SAFETY: `index < len`, and the caller guarantees `len` elements in all three arrays. The typed arms apply only to
    // i64 operands, whose results are i64 for arithmetic and f32 for comparisons.
    unsafe {
        match (a.dtype, op) {
            (DType::I64, BinaryOp::Add) => each!(i64, i64::wrapping_add),
            (DType::I64, BinaryOp::Sub) => each!(i64, i64::wrapping_sub),
            (DType::I64, BinaryOp::Mul) => each!(i64, i64::wrapping_mul),
            (DType::I64, BinaryOp::Equal) => each!(f32, |a, b| f32::from(a == b)),
            (DType::I64, BinaryOp::Less) => each!(f32, |a, b| f32::from(a < b)),
            (DType::I64, BinaryOp::LessEqual) => each!(f32, |a, b| f32::from(a <= b)),
            _ => {
                for index in 0..len {
                    let value = evaluate::binary(op, a.get(index), b.get(index));
                    target.set(index, value.map_err(|_| Fault::DivisionByZero)?);
                }
            }
        }
    }
    Ok(())
}

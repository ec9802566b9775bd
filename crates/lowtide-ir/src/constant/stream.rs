//! Reads a constant of any size from start to end, holding only about a megabyte of it at a time.
//!
//! The result is cut into *slabs*, which follow each other in row-major order. If computing a slab would take too much
//! memory, it is halved repeatedly into *pieces*. A value that every slab needs in full, such as the norm in
//! `g * v / norm(v)`, is *hoisted*: it is computed once beforehand, also in pieces. All of this memory is reserved in a
//! workspace before it is allocated.

use std::collections::HashMap;

use lowtide_error::{Result, ensure};
use lowtide_memory::{Reservation, Workspace};
use lowtide_os::interrupt;

use super::region::{Region, can_cut, replaced, spans, whole};
use super::{Constant, Recipe};
use crate::array::Array;
use crate::layout::Layout;
use crate::op::{BinaryOp, Op, ReduceOp};
use crate::types::TensorType;

/// The usual size of a slab. Each slab of a transposed tensor reads from every row in the file, so small slabs would be
/// slow.
const SLAB_BYTES: usize = 1 << 20;

/// The size of a slab for a tensor that the file stores in row-major order. It is small enough to stay in the cache.
const ROW_MAJOR_SLAB_BYTES: usize = 256 << 10;

/// The memory that computing one piece may take, unless its recipe cannot be divided further.
const PIECE_BYTES: usize = 1 << 20;

/// The size of the buffers through which a strided view of a file is read.
const READING_BYTES: usize = 256 << 10;

/// A reduction or matrix product is hoisted if its result is no larger than this.
const HOISTED_BYTES: usize = 256 << 10;

/// A hoisted reduction with more than this many terms for each result is computed in halves, which are then combined.
const MAX_REDUCED: usize = 32 << 10;

/// Slabs may repeat each other's work. They are enlarged until computing all of them takes at most this many times the
/// work of computing the constant whole.
const MAX_REPEATED_WORK: usize = 4;

/// A reader of a constant's bytes in row-major order. As it advances, it lets the file free the parts that will not be
/// read again.
pub struct Stream {
    /// The constant's recipe, with the hoisted values substituted.
    recipe: Constant,
    grid: Grid,
    next_slab: usize,
    /// The current slab, and the number of its bytes that have been read.
    slab: Option<(Array, usize)>,
    evaluator: Evaluator,
}

/// The division of a tensor into slabs. A slab covers one index on each axis before `axis`, `step` indices on `axis`,
/// and all indices on the axes after it.
struct Grid {
    shape: Vec<usize>,
    axis: usize,
    step: usize,
}

struct Evaluator {
    /// The memory of the hoisted values and of one slab.
    reservation: Reservation,
    hoisted: HashMap<u128, Constant>,
    /// In a dry run, every reservation is made, but nothing is read or computed.
    is_dry_run: bool,
}

impl Stream {
    /// Opens a stream, and computes the hoisted values. Its memory is reserved in `workspace`.
    pub fn new(constant: &Constant, workspace: &Workspace) -> Result<Self> {
        Self::open(constant, workspace, false)
    }

    /// Makes every reservation in `workspace` that streaming `constant` would make, without reading anything. It
    /// returns the reservation that an open stream would hold.
    pub fn dry_run(constant: &Constant, workspace: &Workspace) -> Result<Reservation> {
        let Self { recipe, grid, evaluator, .. } = Self::open(constant, workspace, true)?;
        // All slabs of a plain view cost the same, so the first is enough.
        let slabs = if recipe.is_streamed() { 1 } else { grid.count() };
        (0..slabs).try_for_each(|index| evaluator.compute(&recipe.region(grid.slab(index))).map(drop))?;
        Ok(evaluator.reservation)
    }

    fn open(constant: &Constant, workspace: &Workspace, is_dry_run: bool) -> Result<Self> {
        let mut evaluator = Evaluator { reservation: workspace.reserve_nothing(), hoisted: HashMap::new(), is_dry_run };
        let is_small = constant.cost().bytes <= PIECE_BYTES;
        let recipe = if is_small { constant.clone() } else { evaluator.hoist(constant)? };
        let grid = Grid::for_recipe(&recipe);
        evaluator.reservation.grow(recipe.region(grid.slab(0)).ty().bytes())?;
        Ok(Self { recipe, grid, next_slab: 0, slab: None, evaluator })
    }

    /// Fills `bytes` with the next bytes of the constant.
    pub fn read(&mut self, mut bytes: &mut [u8]) -> Result<()> {
        while !bytes.is_empty() {
            let (slab, read) = match self.slab.take().filter(|(slab, read)| *read < slab.bytes().len()) {
                Some(unfinished) => unfinished,
                None => (self.compute_next()?, 0),
            };
            let len = bytes.len().min(slab.bytes().len() - read);
            let (filled, rest) = bytes.split_at_mut(len);
            filled.copy_from_slice(&slab.bytes()[read..][..len]);
            (bytes, self.slab) = (rest, Some((slab, read + len)));
        }
        Ok(())
    }

    /// Passes all the bytes to `write`, one slab at a time. Bytes that need no conversion come straight from the file's
    /// memory.
    pub fn write_all(mut self, write: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        while self.next_slab < self.grid.count() {
            let slab = self.next_recipe()?;
            let is_as_stored =
                slab.is_row_major() && slab.stored_as().is_some_and(|(dtype, _)| dtype == slab.ty().dtype);
            let lent = is_as_stored.then(|| slab.lend_rows(0..slab.ty().shape[0], &mut *write)).flatten();
            lent.unwrap_or_else(|| write(self.evaluator.compute(&slab)?.bytes()))?;
            self.advance();
        }
        Ok(())
    }

    fn compute_next(&mut self) -> Result<Array> {
        self.evaluator.compute(&self.next_recipe()?).inspect(|_| self.advance())
    }

    fn next_recipe(&self) -> Result<Constant> {
        interrupt::check()?;
        ensure!(self.next_slab < self.grid.count(), Internal, "a constant was read past its end");
        Ok(self.recipe.region(self.grid.slab(self.next_slab)))
    }

    fn advance(&mut self) {
        let index = self.next_slab;
        self.next_slab += 1;
        if self.next_slab < self.grid.count() {
            // The stored tensors that have been read are released, except those that the next slab reads again, such as
            // a broadcast operand.
            let (done, next) =
                (self.recipe.region(self.grid.so_far(index)), self.recipe.region(self.grid.slab(index + 1)));
            let needed: Vec<_> = next.parts().filter(|part| part.is_streamed()).collect();
            done.parts().filter(|part| part.is_streamed() && !needed.contains(part)).for_each(Constant::release);
        }
    }
}

impl Grid {
    fn for_recipe(recipe: &Constant) -> Self {
        let mut bytes = if recipe.is_row_major() { ROW_MAJOR_SLAB_BYTES } else { SLAB_BYTES };
        loop {
            let grid = Self::new(recipe.ty(), bytes);
            let count = grid.count();
            let repeats_little = || {
                let each = recipe.region(grid.slab(count / 2)).cost().work;
                each.saturating_mul(count) <= recipe.cost().work.saturating_mul(MAX_REPEATED_WORK)
            };
            if count == 1 || recipe.is_streamed() || repeats_little() {
                return grid;
            }
            bytes *= 2;
        }
    }

    fn new(ty: &TensorType, slab_bytes: usize) -> Self {
        let bytes_after = |axis: usize| ty.shape.iter().skip(axis + 1).product::<usize>() * ty.dtype.size();
        let axis = (0..ty.rank()).find(|&axis| bytes_after(axis) <= slab_bytes).unwrap_or(0);
        Self { shape: ty.shape.clone(), axis, step: slab_bytes / bytes_after(axis).max(1) }
    }

    fn slabs_along_axis(&self) -> usize {
        self.shape.get(self.axis).map_or(1, |size| size.div_ceil(self.step).max(1))
    }

    fn count(&self) -> usize {
        self.shape[..self.axis].iter().product::<usize>() * self.slabs_along_axis()
    }

    fn slab(&self, index: usize) -> Region {
        let mut region = whole(&self.shape);
        let (mut outer, start) = (index / self.slabs_along_axis(), index % self.slabs_along_axis() * self.step);
        if let Some(range) = region.get_mut(self.axis) {
            *range = start..range.end.min(start + self.step);
        }
        for (range, size) in region[..self.axis].iter_mut().zip(&self.shape).rev() {
            (*range, outer) = (outer % size..outer % size + 1, outer / size);
        }
        region
    }

    /// Returns the region of a slab together with the slabs before it along the axis.
    fn so_far(&self, index: usize) -> Region {
        let mut region = self.slab(index);
        region[self.axis].start = 0;
        region
    }
}

impl Evaluator {
    /// Returns an equivalent recipe in which the hoisted values have been computed.
    fn hoist(&mut self, constant: &Constant) -> Result<Constant> {
        let (Recipe::Computed(op, operands), ty) = (&constant.0.recipe, constant.ty()) else {
            return Ok(constant.clone());
        };
        if let Some(known) = self.hoisted.get(&constant.fingerprint()) {
            return Ok(known.clone());
        }
        let operands = operands.iter().map(|operand| self.hoist(operand)).collect::<Result<Vec<_>>>()?;
        let is_summary = matches!(op, Op::Reduce { .. } | Op::MatMul(_)) && ty.bytes() <= HOISTED_BYTES;
        let is_hoisted = is_summary || !can_cut(op, &operands, &ty.shape);
        let mut result =
            Constant::new(ty.clone(), constant.fingerprint(), constant.depth(), Recipe::Computed(op.clone(), operands));
        if is_hoisted {
            self.reservation.grow(ty.bytes())?;
            result = self.evaluate(&result)?;
        }
        self.hoisted.insert(constant.fingerprint(), result.clone());
        Ok(result)
    }

    /// Computes `constant`, and returns it as a literal with the same fingerprint.
    fn evaluate(&self, constant: &Constant) -> Result<Constant> {
        let (ty, mut halves) = (constant.ty(), self.reservation.workspace().reserve_nothing());
        let array = match split_reduction(constant) {
            Some((combine, parts, divisor)) => {
                halves.grow(2 * ty.bytes())?;
                let parts = parts.iter().map(|part| self.evaluate(part)).collect::<Result<_>>()?;
                let total = Constant::computed(Op::Binary(combine), parts, ty.clone());
                self.compute(&match divisor {
                    Some(divisor) => Constant::computed(Op::Binary(BinaryOp::Div), vec![total, divisor], ty.clone()),
                    None => total,
                })?
            }
            None => self.compute(constant)?,
        };
        let layout = Layout::contiguous(array.shape()).broadcast(&ty.shape);
        Ok(Constant::new(ty.clone(), constant.fingerprint(), 0, Recipe::Literal(array.into(), layout)))
    }

    /// Computes `constant`, in pieces if necessary. The caller has reserved the result's memory. A dry run returns a
    /// scalar as a placeholder.
    fn compute(&self, constant: &Constant) -> Result<Array> {
        let (ty, workspace) = (constant.ty(), self.reservation.workspace());
        let placeholder = || Array::scalar(ty.dtype, 0);
        if constant.is_streamed() || constant.cost().bytes <= PIECE_BYTES {
            let _piece = workspace.reserve(constant.cost().bytes - ty.bytes() + reading_bytes(constant))?;
            return if self.is_dry_run { Ok(placeholder()) } else { constant.read() };
        }
        let mut result = if self.is_dry_run { placeholder() } else { Array::zeros(ty.clone()) };
        let mut pending = vec![whole(&ty.shape)];
        while let Some(region) = pending.pop() {
            interrupt::check()?;
            let piece = constant.region(region.clone());
            let bytes = piece.cost().bytes;
            if let Some([first, second]) = (bytes > PIECE_BYTES).then(|| halve(constant, &region, bytes)).flatten() {
                pending.extend([second, first]);
                continue;
            }
            let _piece = workspace.reserve(bytes + reading_bytes(constant))?;
            if !self.is_dry_run {
                let place = Layout::contiguous(&ty.shape).region(spans(&region));
                result.copy_from(&place, &piece.read()?, &Layout::contiguous(&place.shape));
            }
        }
        Ok(result)
    }
}

fn reading_bytes(constant: &Constant) -> usize {
    if constant.reads_storage() && !constant.is_row_major() { READING_BYTES } else { 0 }
}

/// Halves a region whose computation takes `bytes`, along the outermost axis on which that saves at least a fifth of
/// the memory.
fn halve(constant: &Constant, region: &Region, bytes: usize) -> Option<[Region; 2]> {
    let halves = (0..region.len()).filter(|&axis| region[axis].len() > 1).map(|axis| {
        let (range, middle) = (&region[axis], region[axis].start.midpoint(region[axis].end));
        [range.start..middle, middle..range.end].map(|half| replaced(region.clone(), axis, half))
    });
    halves.into_iter().find(|[first, _]| constant.region(first.clone()).cost().bytes <= bytes / 5 * 4)
}

/// Splits a long reduction in two. It returns the operator that combines the halves, the two partial reductions, and
/// the divisor if the reduction is a mean.
fn split_reduction(constant: &Constant) -> Option<(BinaryOp, [Constant; 2], Option<Constant>)> {
    let Recipe::Computed(Op::Reduce { op, axes }, operands) = &constant.0.recipe else { return None };
    let (source, ty) = (&operands[0], constant.ty());
    let count = Some(source.ty().elements() / ty.elements()).filter(|&count| count > MAX_REDUCED)?;
    let (combine, partial) = match op {
        // Partial results in a 16-bit float would be rounded, and could overflow.
        ReduceOp::Sum | ReduceOp::Mean | ReduceOp::Product if ty.dtype.is_float() && ty.dtype.size() < 4 => {
            return None;
        }
        ReduceOp::Sum | ReduceOp::Mean => (BinaryOp::Add, ReduceOp::Sum),
        ReduceOp::Product => (BinaryOp::Mul, *op),
        ReduceOp::Max => (BinaryOp::Max, *op),
        ReduceOp::Min => (BinaryOp::Min, *op),
        ReduceOp::ArgMax | ReduceOp::ArgMin => return None,
    };
    let (shape, axis) = (&source.ty().shape, *axes.iter().find(|&&axis| source.ty().shape[axis] > 1)?);
    let halves = [0..shape[axis] / 2, shape[axis] / 2..shape[axis]].map(|half| {
        let half = source.region(replaced(whole(shape), axis, half));
        Constant::computed(Op::Reduce { op: partial, axes: axes.clone() }, vec![half], ty.clone())
    });
    let divisor = (*op == ReduceOp::Mean).then(|| Constant::literal(Array::scalar(ty.dtype, count as f64)));
    Some((combine, halves, divisor))
}

//! Tensors that are known before any call.
//!
//! A constant is a recipe, not data: tracing a model reads no weights, and a recipe's fingerprint lets every plan of a
//! model find the one copy that was already made from it.

mod region;
mod stream;

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::hash::Hash;
use std::sync::Arc;

use lowtide_error::{Result, ensure};
use lowtide_os::interrupt;
use xxhash_rust::xxh3::Xxh3Default;

pub use self::stream::Stream;
use crate::stored::{MIN_RUN, read_stored};
use crate::{Array, BinaryOp, Budget, DType, Layout, Op, Scalar, Span, Spent, Storage, TensorType, evaluate};

/// Results up to this many elements are computed at once when their operands are at hand: shape arithmetic, mostly.
const EAGER_ELEMENTS: usize = 64;

/// Stored tensors up to this size are read at once: they are shapes, axes and factors that passes want to see.
const AT_HAND_ELEMENTS: usize = 16;

/// The largest tensor that is computed when a model loads. A larger one is computed in each call.
pub(crate) const MAX_FOLDED_BYTES: usize = 1 << 30;

/// What any model may fold, however little it stores.
pub(crate) const FREELY_FOLDED_BYTES: usize = 64 << 20;

/// What a constant takes beside its elements and its shape.
pub(crate) const CONSTANT_BYTES: usize = size_of::<Inner>() + size_of::<Array>() + 96;

/// The most multiply-adds in one folded operator. A larger one runs in the plan, on the back end's kernels.
const MAX_FOLDED_TERMS: usize = 1 << 30;

/// Recipes are evaluated, lowered and dropped recursively, so longer chains are left to run in the plan.
const MAX_DEPTH: u32 = 200;

#[derive(Clone)]
pub struct Constant(Arc<Inner>);

struct Inner {
    ty: TensorType,
    fingerprint: u128,
    depth: u32,
    reads_storage: bool,
    recipe: Recipe,
}

enum Recipe {
    /// A view of an array in memory.
    Literal(Arc<Array>, Layout),
    /// A view of a file's elements, cast to the constant's element type.
    Stored(Storage, DType, Layout),
    Computed(Op, Vec<Constant>),
}

/// A 128-bit hash, wide enough to stand for the value.
pub fn fingerprint(value: &impl Hash) -> u128 {
    let mut hasher = Xxh3Default::new();
    value.hash(&mut hasher);
    hasher.digest128()
}

impl Constant {
    pub fn literal(array: Array) -> Self {
        let (ty, id) = (array.ty().clone(), fingerprint(&array));
        let layout = Layout::contiguous(&ty.shape);
        Self::new(ty, id, 0, Recipe::Literal(Arc::new(array), layout))
    }

    /// A view of little-endian elements in `storage`, at any alignment. Refuses one that reaches outside it.
    pub fn stored(storage: Storage, dtype: DType, layout: Layout) -> Result<Self> {
        let ty = TensorType::new(dtype, layout.shape.clone())?;
        let available = i128::from(storage.size() / dtype.size() as u64);
        let (mut low, mut high) = (layout.offset as i128, layout.offset as i128);
        for (&size, &stride) in layout.shape.iter().zip(&layout.strides) {
            let reach = (size as i128 - 1) * stride as i128;
            (low, high) = (low + reach.min(0), high + reach.max(0));
        }
        ensure!(
            layout.strides.len() == ty.rank() && (ty.elements() == 0 || (low >= 0 && high < available)),
            Model,
            "a stored tensor of type {ty} reaches outside its {} bytes of data. The file is damaged: export it again",
            storage.size()
        );
        if ty.elements() == 0 {
            return Ok(Self::literal(Array::zeros(ty)));
        }
        // Also clears the strides of axes of size 1, which the check above does not bound.
        let layout = layout.broadcast(&ty.shape);
        if ty.elements() <= AT_HAND_ELEMENTS {
            return Ok(Self::literal(read_stored(&storage, dtype, &layout)?));
        }
        let id = fingerprint(&(storage.identity(), dtype, &layout));
        Ok(Self::new(ty, id, 0, Recipe::Stored(storage, dtype, layout)))
    }

    /// The result of `op`, of type `ty`, on constant operands, unless it is better computed in the plan.
    /// `max_bytes` bounds a result that has to be computed whole.
    pub(crate) fn apply(
        op: &Op,
        operands: Vec<Self>,
        ty: &TensorType,
        max_bytes: usize,
        budget: &Budget,
    ) -> Result<Option<Self>> {
        budget.charge(48 + 4 * operands.len(), CONSTANT_BYTES + 24 * ty.rank() + 8 * operands.len())?;
        let direct = match (&operands[0].0.recipe, op) {
            (Recipe::Stored(storage, dtype, layout), Op::Cast) if *dtype == operands[0].ty().dtype => {
                Some(Recipe::Stored(storage.clone(), *dtype, layout.clone()))
            }
            (Recipe::Stored(storage, dtype, layout), _) => {
                layout.view(op, &ty.shape).map(|view| Recipe::Stored(storage.clone(), *dtype, view))
            }
            (Recipe::Literal(array, layout), _) => {
                layout.view(op, &ty.shape).map(|view| Recipe::Literal(array.clone(), view))
            }
            (Recipe::Computed(..), _) => None,
        };
        if let Some(recipe) = direct {
            let (id, depth) = (fingerprint(&(op, ty, &operands)), operands[0].0.depth + 1);
            return Ok((depth <= MAX_DEPTH).then(|| Self::new(ty.clone(), id, depth, recipe)));
        }
        let at_hand = |operand: &Self| {
            matches!(operand.0.recipe, Recipe::Literal(..)) && operand.ty().elements() <= 64 * EAGER_ELEMENTS
        };
        let terms = terms_per_element(op, &operands);
        let eager = ty.elements() <= EAGER_ELEMENTS && terms <= 64 * EAGER_ELEMENTS && operands.iter().all(at_hand);
        let constant = Self::computed(op.clone(), operands, ty.clone());
        if eager {
            budget.charge(constant.cost().work, ty.bytes())?;
            return Ok(Some(Self::literal(constant.read()?)));
        }
        let is_quick = ty.elements().saturating_mul(terms) <= MAX_FOLDED_TERMS;
        Ok((is_quick && constant.depth() <= MAX_DEPTH && ty.bytes() <= max_bytes).then_some(constant))
    }

    fn computed(op: Op, operands: Vec<Self>, ty: TensorType) -> Self {
        let id = fingerprint(&(&op, &ty, &operands));
        let depth = 1 + operands.iter().map(Self::depth).max().unwrap_or(0);
        Self::new(ty, id, depth, Recipe::Computed(op, operands))
    }

    fn new(ty: TensorType, fingerprint: u128, depth: u32, recipe: Recipe) -> Self {
        let reads_storage = match &recipe {
            Recipe::Literal(..) => false,
            Recipe::Stored(..) => true,
            Recipe::Computed(_, operands) => operands.iter().any(Self::reads_storage),
        };
        Self(Arc::new(Inner { ty, fingerprint, depth, reads_storage, recipe }))
    }

    pub fn ty(&self) -> &TensorType {
        &self.0.ty
    }

    /// Equal fingerprints mean equal values.
    pub fn fingerprint(&self) -> u128 {
        self.0.fingerprint
    }

    /// Whether any of it comes from a model file's tensors.
    pub fn reads_storage(&self) -> bool {
        self.0.reads_storage
    }

    /// Whether reading part of it costs only that part.
    pub fn is_streamed(&self) -> bool {
        !matches!(self.0.recipe, Recipe::Computed(..))
    }

    /// Whether it stays a constant through the few views that packing it as a filter takes.
    pub fn is_packable(&self) -> bool {
        self.0.depth + 2 <= MAX_DEPTH
    }

    /// The longest chain of operators that leads to it.
    pub fn depth(&self) -> u32 {
        self.0.depth
    }

    /// Whether it lies in a file row after row.
    pub fn is_row_major(&self) -> bool {
        matches!(&self.0.recipe, Recipe::Stored(_, _, layout) if layout.is_contiguous())
    }

    /// The value of every element, if that is one value and is known without reading a file.
    pub fn splat(&self) -> Option<Scalar> {
        let Recipe::Literal(array, layout) = &self.0.recipe else { return None };
        (layout.extent().len() == 1).then(|| array.get(layout.offset as usize))
    }

    /// Computes the whole tensor at once, with no count of the memory. A [`Stream`] is the way for a large one.
    pub fn read(&self) -> Result<Array> {
        let mut uses = HashMap::new();
        self.count_uses(&mut uses);
        self.compute(&mut uses).map(Arc::unwrap_or_clone)
    }

    /// Its element type and strides in a file.
    pub fn stored_as(&self) -> Option<(DType, &[isize])> {
        let Recipe::Stored(_, dtype, layout) = &self.0.recipe else { return None };
        Some((*dtype, &layout.strides))
    }

    /// Shows `borrower` the bytes that these rows span in their file, if those are in memory.
    pub fn lend_rows<R>(&self, rows: std::ops::Range<usize>, borrower: impl FnOnce(&[u8]) -> R) -> Option<R> {
        let Recipe::Stored(storage, dtype, layout) = &self.0.recipe else { return None };
        let (extent, size) = (layout.sliced(0, Span::new(rows.start, rows.len())).extent(), dtype.size() as u64);
        storage.lend(extent.start as u64 * size..extent.end as u64 * size, borrower)
    }

    /// Tells the file that the bytes behind these rows have been copied, where no other element lies among them.
    pub fn release_rows(&self, rows: std::ops::Range<usize>) {
        let Recipe::Stored(storage, dtype, layout) = &self.0.recipe else { return };
        let part = layout.sliced(0, Span::new(rows.start, rows.len()));
        let (extent, size) = (part.extent(), dtype.size() as u64);
        if extent.len() == part.elements() {
            storage.release(extent.start as u64 * size..extent.end as u64 * size);
        }
    }

    /// The same for all that it is computed from.
    pub fn release(&self) {
        let stored = self.parts().filter(|part| part.is_streamed() && part.ty().rank() > 0);
        stored.for_each(|part| part.release_rows(0..part.ty().shape[0]));
    }

    /// Itself and all that it is computed from, once each.
    fn parts(&self) -> impl Iterator<Item = &Self> {
        let (mut seen, mut pending) = (HashSet::new(), vec![self]);
        std::iter::from_fn(move || {
            let part = std::iter::from_fn(|| pending.pop()).find(|part| seen.insert(part.fingerprint()))?;
            if let Recipe::Computed(_, operands) = &part.0.recipe {
                pending.extend(operands);
            }
            Some(part)
        })
    }

    /// The most that [`Constant::read`] takes.
    pub(crate) fn cost(&self) -> Spent {
        let mut cost = Spent::default();
        for constant in self.parts() {
            let (elements, mut bytes) = (constant.ty().elements(), constant.ty().bytes());
            let work = match &constant.0.recipe {
                Recipe::Literal(..) => elements,
                // The gaps between the elements are read too, unless the elements lie in long runs.
                Recipe::Stored(_, stored, layout) => {
                    bytes += if *stored == constant.ty().dtype { 0 } else { elements * stored.size() };
                    let has_runs = layout
                        .shape
                        .iter()
                        .zip(&layout.strides)
                        .next_back()
                        .is_some_and(|(&run, &stride)| run >= MIN_RUN && stride == 1);
                    elements + if has_runs { elements } else { layout.extent().len() / 4 }
                }
                Recipe::Computed(op, operands) => {
                    bytes = bytes.saturating_add(scratch_bytes(op, operands, constant.ty()));
                    let each = if let Op::Binary(BinaryOp::Pow | BinaryOp::Rem) = op { 32 } else { 4 };
                    let terms = terms_per_element(op, operands).saturating_add(each);
                    let read: usize = operands.iter().map(|operand| 16 + operand.ty().elements()).sum();
                    elements.saturating_mul(terms).saturating_add(read)
                }
            };
            cost = Spent {
                work: cost.work.saturating_add(work).saturating_add(48),
                bytes: cost.bytes.saturating_add(bytes),
            };
        }
        cost
    }

    fn count_uses(&self, uses: &mut Uses) {
        let (count, _) = uses.entry(self.fingerprint()).or_default();
        *count += 1;
        if let (1, Recipe::Computed(_, operands)) = (*count, &self.0.recipe) {
            operands.iter().for_each(|operand| operand.count_uses(uses));
        }
    }

    /// Computes shared operands once, and holds them only until their last use.
    fn compute(&self, uses: &mut Uses) -> Result<Arc<Array>> {
        let (count, held) = uses.remove(&self.fingerprint()).unwrap_or((1, None));
        let ty = self.ty();
        let array = match (held, &self.0.recipe) {
            (Some(array), _) => array,
            (None, Recipe::Literal(array, layout)) => Arc::new(array.select(layout)),
            (None, Recipe::Stored(storage, dtype, layout)) => {
                Arc::new(read_stored(storage, *dtype, layout)?.cast(ty.dtype))
            }
            (None, Recipe::Computed(op, operands)) => {
                interrupt::check()?;
                let arrays = operands.iter().map(|operand| operand.compute(uses)).collect::<Result<Vec<_>>>()?;
                Arc::new(evaluate::apply(op, &arrays.iter().map(Arc::as_ref).collect::<Vec<_>>(), ty)?)
            }
        };
        if count > 1 {
            uses.insert(self.fingerprint(), (count - 1, Some(array.clone())));
        }
        Ok(array)
    }
}

fn terms_per_element(op: &Op, operands: &[Constant]) -> usize {
    let shape = |index: usize| &operands[index].ty().shape;
    match op {
        Op::Conv { .. } | Op::ConvTranspose { .. } | Op::Resample { .. } => shape(1)[1..].iter().product(),
        Op::MatMul(_) => shape(0)[shape(0).len() - 1],
        Op::Attention(_) => shape(1)[2] * shape(1)[3],
        Op::Pool { window, .. } => window[0].size * window[1].size,
        Op::Softmax { .. } | Op::Normalize { .. } => 4,
        _ => 1,
    }
}

/// What the reference evaluator holds beside the operands and the result.
fn scratch_bytes(op: &Op, operands: &[Constant], ty: &TensorType) -> usize {
    let input = &operands[0].ty().shape;
    match op {
        Op::Conv { window, .. } | Op::ConvTranspose { window, .. } | Op::Pool { window, .. } => {
            let taps = |axis: usize| input[axis + 2].max(ty.shape[axis + 2]).saturating_mul(4 + window[axis].size);
            taps(0).saturating_add(taps(1)).saturating_mul(32)
        }
        Op::Softmax { axis, .. } | Op::Normalize { axis, .. } | Op::Resample { axis } => 8 * input[*axis],
        Op::Reduce { .. } => ty.elements().saturating_mul(8),
        Op::Gather { .. } => 8 * operands[1].ty().elements(),
        _ => 0,
    }
}

/// For each fingerprint, the uses to come and the value if it has been computed.
type Uses = HashMap<u128, (usize, Option<Arc<Array>>)>;

impl PartialEq for Constant {
    fn eq(&self, other: &Self) -> bool {
        self.fingerprint() == other.fingerprint()
    }
}

impl Eq for Constant {}

impl Hash for Constant {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.fingerprint().hash(state);
    }
}

impl fmt::Debug for Constant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Constant({}, {:08x})", self.ty(), self.fingerprint() as u32)
    }
}

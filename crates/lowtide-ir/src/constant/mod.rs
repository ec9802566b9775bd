//! Tensors whose values are known before any call, such as weights.
//!
//! A constant holds a *recipe* rather than data: a view of a model file, a small array, or an operator applied to other
//! constants. Tracing a model therefore reads no weights. Each recipe has a fingerprint, by which all plans of a model
//! find the one copy that has already been made from it.
//!
//! [`Constant::read`] computes a small constant at once. `stream` reads a large one piece by piece, using the recipes
//! that `region` derives for the pieces.

mod region;
mod stream;

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::hash::Hash;
use std::sync::Arc;

use lowtide_error::{Result, ensure};
use lowtide_os::interrupt;

pub use self::stream::Stream;
use crate::array::Array;
use crate::budget::{Budget, Spent};
use crate::fingerprint::fingerprint;
use crate::layout::Layout;
use crate::op::{BinaryOp, Op, Span};
use crate::reference;
use crate::storage::Storage;
use crate::stored::{MIN_RUN, read_stored};
use crate::types::{DType, Scalar, TensorType};

/// A result with at most this many elements is computed immediately if its operands are small literals. This mostly
/// serves shape arithmetic.
const EAGER_ELEMENTS: usize = 64;

/// A stored tensor with at most this many elements is read immediately. Such tensors are shapes, axes and factors,
/// whose values the passes need to see.
const EAGERLY_READ_ELEMENTS: usize = 16;

/// The size of the largest tensor that is computed once, when a model loads. A larger one is computed in each call.
pub(crate) const MAX_FOLDED_BYTES: usize = 1 << 30;

/// Any model may fold tensors up to this size, however small its stored weights are.
pub(crate) const FREELY_FOLDED_BYTES: usize = 64 << 20;

/// An estimate of a constant's memory, not counting its elements and its shape.
pub(crate) const CONSTANT_BYTES: usize = size_of::<Inner>() + size_of::<Array>() + 96;

/// The largest number of multiply-adds in one folded operator. A larger operator runs in the plan, where the back end's
/// kernels are much faster.
const MAX_FOLDED_TERMS: usize = 1 << 30;

/// The longest chain of operators in a recipe. Recipes are evaluated, lowered and dropped recursively, so a longer
/// chain could overflow the stack, and runs in the plan instead.
const MAX_DEPTH: u32 = 200;

/// A tensor that depends on no input, held as a recipe for its elements. Cloning is cheap.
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
    /// A view of a table that is never stored, because a function gives the element at each position.
    Formula(Arc<dyn Fn(usize) -> Scalar + Send + Sync>, Layout),
    /// A view of elements of the given type in a file. They are cast to the constant's own element type when read.
    Stored(Storage, DType, Layout),
    /// An operator applied to other constants.
    Computed(Op, Vec<Constant>),
}

impl Constant {
    /// Creates a constant from elements that are already in memory.
    pub fn literal(array: Array) -> Self {
        let (ty, id) = (array.ty().clone(), fingerprint(&array));
        let layout = Layout::contiguous(&ty.shape);
        Self::new(ty, id, 0, Recipe::Literal(Arc::new(array), layout))
    }

    /// Creates a constant whose row-major element `i` is `element(i)`. Equal `id`s must stand for equal elements.
    pub(crate) fn formula(ty: TensorType, id: u128, element: Arc<dyn Fn(usize) -> Scalar + Send + Sync>) -> Self {
        let layout = Layout::contiguous(&ty.shape);
        Self::new(ty, id, 0, Recipe::Formula(element, layout))
    }

    /// Creates a constant that is a view of little-endian elements in `storage`, at any alignment. It fails if the view
    /// reaches outside the storage.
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
        // Broadcasting to the same shape zeroes the strides of axes of size 1, which the check above does not limit.
        let layout = layout.broadcast(&ty.shape);
        if ty.elements() <= EAGERLY_READ_ELEMENTS {
            return Ok(Self::literal(read_stored(&storage, dtype, &layout)?));
        }
        let id = fingerprint(&(storage.identity(), dtype, &layout));
        Ok(Self::new(ty, id, 0, Recipe::Stored(storage, dtype, layout)))
    }

    /// Folds `op` over constant operands into a constant of type `ty`. It returns `None` if the result is better
    /// computed in the plan, for instance because it is not a view and is larger than `max_bytes`.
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
            (Recipe::Formula(element, layout), _) => {
                layout.view(op, &ty.shape).map(|view| Recipe::Formula(element.clone(), view))
            }
            (Recipe::Computed(..), _) => None,
        };
        if let Some(recipe) = direct {
            let (id, depth) = (fingerprint(&(op, ty, &operands)), operands[0].0.depth + 1);
            return Ok((depth <= MAX_DEPTH).then(|| Self::new(ty.clone(), id, depth, recipe)));
        }
        let is_small_literal = |operand: &Self| {
            matches!(operand.0.recipe, Recipe::Literal(..)) && operand.ty().elements() <= 64 * EAGER_ELEMENTS
        };
        let terms = terms_per_element(op, &operands);
        let eager =
            ty.elements() <= EAGER_ELEMENTS && terms <= 64 * EAGER_ELEMENTS && operands.iter().all(is_small_literal);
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
            Recipe::Literal(..) | Recipe::Formula(..) => false,
            Recipe::Stored(..) => true,
            Recipe::Computed(_, operands) => operands.iter().any(Self::reads_storage),
        };
        Self(Arc::new(Inner { ty, fingerprint, depth, reads_storage, recipe }))
    }

    /// Returns the shape and the element type.
    pub fn ty(&self) -> &TensorType {
        &self.0.ty
    }

    /// Returns a hash of the recipe. Constants with equal fingerprints have equal values.
    pub fn fingerprint(&self) -> u128 {
        self.0.fingerprint
    }

    /// Returns whether computing this constant reads any of a model file's tensors.
    pub fn reads_storage(&self) -> bool {
        self.0.reads_storage
    }

    /// Returns whether this is a plain view of a file, an array or a formula, so that reading a part costs only that part.
    pub fn is_streamed(&self) -> bool {
        !matches!(self.0.recipe, Recipe::Computed(..))
    }

    /// Returns whether the recipe can grow by the two views that packing it as a filter adds, and still be a constant.
    pub fn is_packable(&self) -> bool {
        self.0.depth + 2 <= MAX_DEPTH
    }

    /// Returns the length of the longest chain of operators in the recipe.
    pub fn depth(&self) -> u32 {
        self.0.depth
    }

    /// Returns whether this is a view of a file that stores its elements contiguously in row-major order.
    pub fn is_row_major(&self) -> bool {
        matches!(&self.0.recipe, Recipe::Stored(_, _, layout) if layout.is_contiguous())
    }

    /// Returns the value of the elements if they are all one broadcast value, and that is known without reading a file.
    pub fn splat(&self) -> Option<Scalar> {
        let Recipe::Literal(array, layout) = &self.0.recipe else { return None };
        (layout.extent().len() == 1).then(|| array.get(layout.offset as usize))
    }

    /// Computes the whole tensor at once, without charging its memory to anything. Use a [`Stream`] for a large tensor.
    pub fn read(&self) -> Result<Array> {
        let mut uses = HashMap::new();
        self.count_uses(&mut uses);
        self.compute(&mut uses).map(Arc::unwrap_or_clone)
    }

    /// Returns the element type and the strides in the file, if this is a view of one.
    pub fn stored_as(&self) -> Option<(DType, &[isize])> {
        let Recipe::Stored(_, dtype, layout) = &self.0.recipe else { return None };
        Some((*dtype, &layout.strides))
    }

    /// Calls `borrower` with the file's bytes that these rows span, without copying them. It returns `None` unless this
    /// is a view of a file and those bytes are in memory.
    pub fn lend_rows<R>(&self, rows: std::ops::Range<usize>, borrower: impl FnOnce(&[u8]) -> R) -> Option<R> {
        let Recipe::Stored(storage, dtype, layout) = &self.0.recipe else { return None };
        let (extent, size) = (layout.sliced(0, Span::new(rows.start, rows.len())).extent(), dtype.size() as u64);
        storage.lend(extent.start as u64 * size..extent.end as u64 * size, borrower)
    }

    /// Tells the file that these rows have been copied, so that it can free their memory. It does nothing if other
    /// elements are interleaved with them.
    pub fn release_rows(&self, rows: std::ops::Range<usize>) {
        let Recipe::Stored(storage, dtype, layout) = &self.0.recipe else { return };
        let part = layout.sliced(0, Span::new(rows.start, rows.len()));
        let (extent, size) = (part.extent(), dtype.size() as u64);
        if extent.len() == part.elements() {
            storage.release(extent.start as u64 * size..extent.end as u64 * size);
        }
    }

    /// Tells the file that it can free every stored tensor in this recipe, as [`Constant::release_rows`] does.
    pub fn release(&self) {
        let stored = self.parts().filter(|part| part.is_streamed() && part.ty().rank() > 0);
        stored.for_each(|part| part.release_rows(0..part.ty().shape[0]));
    }

    /// Iterates over this constant and every constant in its recipe, visiting each once.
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

    /// Returns an upper bound on the work and the memory of [`Constant::read`].
    pub(crate) fn cost(&self) -> Spent {
        let mut cost = Spent::default();
        for constant in self.parts() {
            let (elements, mut bytes) = (constant.ty().elements(), constant.ty().bytes());
            let work = match &constant.0.recipe {
                Recipe::Literal(..) => elements,
                Recipe::Formula(..) => 2 * elements,
                // Unless the elements lie in long runs, the gaps between them are read too.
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

    /// Evaluates the recipe. An operand that is used several times is computed once, and cached only until its last
    /// use.
    fn compute(&self, uses: &mut Uses) -> Result<Arc<Array>> {
        let (count, cached) = uses.remove(&self.fingerprint()).unwrap_or((1, None));
        let ty = self.ty();
        let array = match (cached, &self.0.recipe) {
            (Some(array), _) => array,
            (None, Recipe::Literal(array, layout)) => Arc::new(array.select(layout)),
            (None, Recipe::Formula(element, layout)) => {
                let mut positions = layout.positions();
                Arc::new(Array::from_fn(ty.clone(), |_| element(positions.next().unwrap_or(0))))
            }
            (None, Recipe::Stored(storage, dtype, layout)) => {
                Arc::new(read_stored(storage, *dtype, layout)?.cast(ty.dtype))
            }
            (None, Recipe::Computed(op, operands)) => {
                interrupt::check()?;
                let arrays = operands.iter().map(|operand| operand.compute(uses)).collect::<Result<Vec<_>>>()?;
                Arc::new(reference::apply(op, &arrays.iter().map(Arc::as_ref).collect::<Vec<_>>(), ty)?)
            }
        };
        if count > 1 {
            uses.insert(self.fingerprint(), (count - 1, Some(array.clone())));
        }
        Ok(array)
    }
}

/// Estimates the number of multiply-adds for each element of an operator's result.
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

/// Returns the temporary memory that the reference implementation of `op` needs beside its operands and its result.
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

/// Maps each fingerprint to the number of its remaining uses, and to its value once that has been computed.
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

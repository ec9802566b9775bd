//! Models PyTorch's mutable, aliasing tensors on top of the immutable graph.
//!
//! A tensor is a chain of views that ends at a base, which owns the memory. An in-place write is carried up the chain,
//! and gives the base a new node. Other views of that base are recomputed when they are next read.
//!
//! PyTorch's strides are tracked too, because they decide whether `reshape` and `contiguous` return a view or a copy.
//! Where the strides are unknown, the result is treated as a copy in the same *alias set* as its source. After a write
//! to one of the two, reading the other is refused, because its value would be a guess.

use lowtide_error::{Result, bail, ensure};
use lowtide_ir::inverse_permutation;
use lowtide_ir::{Budget, Builder, Constant, DType, Layout, NodeId, Op, ShapeText, Span, Storage, Tree};

use super::dtype::category;
use super::refusal::keeps_state;
use crate::heap_size::heap_size;

/// How many more elements a stored view may have than its storage, by repeating some.
const MAX_REPEATED_ELEMENTS: u64 = 1 << 24;

/// A handle to a tensor. Two handles are equal when Python's `is` would be true.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Tensor(usize);

/// An argument or result of an operator. Devices are strings, and element types are TorchScript's integer codes.
pub(crate) type Value = Tree<Tensor>;

/// A parameter, buffer or constant of a model file.
#[derive(Clone, Debug)]
pub(crate) struct StoredTensor {
    constant: Constant,
    layout: Layout,
}

impl StoredTensor {
    /// `offset`, `sizes` and `strides` count elements, and come unchecked from the file.
    pub fn new(
        storage: Storage,
        dtype: DType,
        offset: i64,
        sizes: &[i64],
        strides: &[i64],
        budget: &Budget,
    ) -> Result<Self> {
        ensure!(sizes.len().max(strides.len()) <= 64, Model, "a stored tensor has {} axes", sizes.len());
        budget.charge(256, 640 + 48 * sizes.len())?;
        let sound = sizes.iter().chain(strides).chain([&offset]).all(|n| (0..1 << 44).contains(n));
        ensure!(
            sound && sizes.len() == strides.len(),
            Model,
            "a stored tensor has sizes {sizes:?} and strides {strides:?}"
        );
        let layout = Layout {
            shape: sizes.iter().map(|&size| size as usize).collect(),
            strides: strides.iter().map(|&stride| stride as isize).collect(),
            offset: offset as isize,
        };
        let available = storage.size() / dtype.size() as u64;
        let constant = Constant::stored(storage, dtype, layout.clone())?;
        ensure!(
            layout.elements() as u64 <= available + MAX_REPEATED_ELEMENTS,
            Unsupported,
            "a stored tensor of type {} repeats its {available} elements, past the limit of {MAX_REPEATED_ELEMENTS} \
             more. Expand it in `forward` instead",
            constant.ty()
        );
        if !constant.reads_storage() {
            // The constant was small enough to be read at once, so pay for that read, which includes any gaps.
            budget.spend(layout.extent().len().min(1 << 20) / 4)?;
        }
        let layout = if layout.elements() == 0 { Layout::contiguous(&layout.shape) } else { layout };
        Ok(Self { constant, layout })
    }
}

/// One way of looking at a base's memory. A base is a view without a parent.
struct View {
    /// The index of the view that this one was taken from, and the operation that took it.
    parent: Option<Box<(usize, Op)>>,
    base: usize,
    alias_set: usize,
    /// The view's value when its alias set was at `version`. It is stale if the set has been written to since.
    node: NodeId,
    version: u32,
    layout: Option<Layout>,
}

/// The views that may share memory with one another.
struct AliasSet {
    /// The number of writes so far.
    version: u32,
    /// Whether the memory belongs to the model. A write to it would outlast the call, and is refused.
    stored: bool,
}

/// All PyTorch tensors of one trace, and the builder that holds their values.
pub(crate) struct Tensors<'a> {
    pub builder: &'a mut Builder,
    /// For each [`Tensor`], the index of its view. In-place view operators such as `unsqueeze_` change it.
    identities: Vec<usize>,
    views: Vec<View>,
    alias_sets: Vec<AliasSet>,
}

impl<'a> Tensors<'a> {
    pub fn new(builder: &'a mut Builder) -> Self {
        Self { builder, identities: Vec::new(), views: Vec::new(), alias_sets: Vec::new() }
    }

    /// Creates a tensor that has memory of its own.
    pub fn create(&mut self, node: NodeId, layout: Option<Layout>) -> Tensor {
        self.alias_sets.push(AliasSet { version: 0, stored: false });
        self.add_base(node, layout, self.alias_sets.len() - 1)
    }

    pub fn contiguous(&mut self, node: NodeId) -> Tensor {
        self.create(node, Some(Layout::contiguous(self.builder.shape(node))))
    }

    pub fn stored(&mut self, stored: &StoredTensor) -> Tensor {
        let node = self.builder.constant(stored.constant.clone());
        self.alias_sets.push(AliasSet { version: 0, stored: true });
        self.add_base(node, Some(stored.layout.clone()), self.alias_sets.len() - 1)
    }

    /// Marks the tensor as part of the model, so that later writes to it are refused.
    pub fn make_stored(&mut self, tensor: Tensor) {
        let alias_set = self.view_of(tensor).alias_set;
        self.alias_sets[alias_set].stored = true;
    }

    /// Creates a tensor that may share memory with `source` in a way that is not tracked.
    pub fn possible_alias(&mut self, source: Tensor, node: NodeId, layout: Option<Layout>) -> Tensor {
        self.add_base(node, layout, self.view_of(source).alias_set)
    }

    /// Creates the view `op` of `source`. Only `Reshape` and `Broadcast` use `shape`, which is the result's shape.
    pub fn view(&mut self, source: Tensor, op: Op, shape: &[usize]) -> Result<Tensor> {
        let operand = self.read(source)?;
        let node = apply_view(self.builder, operand, &op, shape)?;
        let View { base, alias_set, version, ref layout, .. } = *self.view_of(source);
        let layout = layout.as_ref().and_then(|layout| layout.view(&op, self.builder.shape(node)));
        Ok(self.add(View {
            parent: Some(Box::new((self.identities[source.0], op))),
            base,
            alias_set,
            node,
            version,
            layout,
        }))
    }

    pub fn shape(&self, tensor: Tensor) -> &[usize] {
        self.builder.shape(self.view_of(tensor).node)
    }

    pub fn dtype(&self, tensor: Tensor) -> DType {
        self.builder.dtype(self.view_of(tensor).node)
    }

    /// PyTorch's strides, where they are known.
    pub fn layout(&self, tensor: Tensor) -> Option<&Layout> {
        self.view_of(tensor).layout.as_ref()
    }

    /// The tensor that owns the memory of `tensor`.
    pub fn base(&mut self, tensor: Tensor) -> Tensor {
        self.identities.push(self.view_of(tensor).base);
        Tensor(self.identities.len() - 1)
    }

    pub fn share_memory(&self, a: Tensor, b: Tensor) -> bool {
        self.view_of(a).alias_set == self.view_of(b).alias_set
    }

    /// Makes `tensor` refer to the same view as `other`.
    pub fn rebind(&mut self, tensor: Tensor, other: Tensor) {
        self.identities[tensor.0] = self.identities[other.0];
    }

    /// The tensor's current value. Stale views on the way from its base are recomputed first.
    pub fn read(&mut self, tensor: Tensor) -> Result<NodeId> {
        self.builder.budget().spend(2)?;
        let mut at = self.identities[tensor.0];
        let version = self.alias_sets[self.views[at].alias_set].version;
        let mut stale = Vec::new();
        while self.views[at].version != version {
            let Some((parent, op)) = self.views[at].parent.as_deref() else {
                bail!(
                    Unsupported,
                    "a tensor is read after an in-place write to another that may share its memory. Add `.clone()` \
                     before the write, and export the model again"
                );
            };
            self.builder.budget().spend(32)?;
            stale.push((at, op.clone()));
            at = *parent;
        }
        let mut node = self.views[at].node;
        for (at, op) in stale.into_iter().rev() {
            let shape = self.builder.shape(self.views[at].node).to_vec();
            node = apply_view(self.builder, node, &op, &shape)?;
            (self.views[at].node, self.views[at].version) = (node, version);
        }
        Ok(node)
    }

    /// Writes `source` into `target`, as an in-place operator does. With `resize`, the target may change its shape, as
    /// an `out=` argument may.
    pub fn store(&mut self, target: Tensor, source: Tensor, resize: bool) -> Result<()> {
        let (from, to) = (self.dtype(source), self.dtype(target));
        ensure!(category(from) <= category(to), Input, "a result of type {from} cannot be stored in a tensor of {to}");
        self.require_writable(target)?;
        let node = self.read(source)?;
        let node = self.builder.cast(node, to)?;
        let (given, existing) = (self.shape(source), self.shape(target));
        if given == existing {
            return self.write(target, node);
        }
        ensure!(
            resize,
            Input,
            "a result of shape {} does not fit in place in {}",
            ShapeText(given),
            ShapeText(existing)
        );
        let alias_set = self.view_of(target).alias_set;
        self.alias_sets[alias_set].version += 1;
        let resized = self.add_base(node, None, alias_set);
        self.rebind(target, resized);
        Ok(())
    }

    fn require_writable(&self, tensor: Tensor) -> Result<()> {
        let is_stored = self.alias_sets[self.view_of(tensor).alias_set].stored;
        if is_stored {
            Err(keeps_state(format_args!("writes to one of its own parameters or buffers")))
        } else {
            Ok(())
        }
    }

    fn write(&mut self, target: Tensor, mut node: NodeId) -> Result<()> {
        // Reading brings every view in the chain up to date, which the loop below relies on.
        self.read(target)?;
        let mut at = self.identities[target.0];
        let alias_set = &mut self.alias_sets[self.views[at].alias_set];
        alias_set.version += 1;
        loop {
            (self.views[at].node, self.views[at].version) = (node, alias_set.version);
            let Some((parent, op)) = self.views[at].parent.as_deref() else { return Ok(()) };
            self.builder.budget().spend(32)?;
            node = undo_view(self.builder, self.views[*parent].node, op, node)?;
            at = *parent;
        }
    }

    fn view_of(&self, tensor: Tensor) -> &View {
        &self.views[self.identities[tensor.0]]
    }

    fn add_base(&mut self, node: NodeId, layout: Option<Layout>, alias_set: usize) -> Tensor {
        let version = self.alias_sets[alias_set].version;
        self.add(View { parent: None, base: self.views.len(), alias_set, node, version, layout })
    }

    fn add(&mut self, view: View) -> Tensor {
        let strides = view.layout.as_ref().map_or(0, |layout| 48 + 16 * layout.rank());
        let parent = if view.parent.is_some() { size_of::<Op>() + 32 } else { 0 };
        self.builder.budget().record(24, size_of::<View>() + 16 + strides + parent);
        self.identities.push(self.views.len());
        self.views.push(view);
        Tensor(self.identities.len() - 1)
    }
}

fn apply_view(builder: &mut Builder, x: NodeId, op: &Op, shape: &[usize]) -> Result<NodeId> {
    match op {
        Op::Reshape => builder.reshape(x, shape),
        Op::Broadcast => builder.broadcast(x, shape),
        Op::Permute(axes) => builder.permute(x, axes),
        Op::Slice { axis, span } => builder.slice(x, *axis, *span),
        _ => bail!(Internal, "{op:?} is not a view"),
    }
}

/// The value of `parent` once its view `op` has been overwritten with `written`.
fn undo_view(builder: &mut Builder, parent: NodeId, op: &Op, written: NodeId) -> Result<NodeId> {
    let shape = builder.shape(parent).to_vec();
    match op {
        Op::Permute(axes) => builder.permute(written, &inverse_permutation(axes)),
        Op::Slice { axis, span } => replace_slice(builder, parent, *axis, *span, written),
        _ if builder.ty(written).elements() == builder.ty(parent).elements() => builder.reshape(written, &shape),
        _ => bail!(Unsupported, "the model writes in place to an expanded tensor. Add `.clone()` after `expand`"),
    }
}

pub(super) fn replace_slice(
    builder: &mut Builder,
    x: NodeId,
    axis: usize,
    span: Span,
    patch: NodeId,
) -> Result<NodeId> {
    let mut spans: Vec<Span> = builder.shape(x).iter().map(|&size| Span::new(0, size)).collect();
    spans[axis] = span;
    builder.update(x, &spans, patch)
}

heap_size! {
    StoredTensor { constant, layout }
}

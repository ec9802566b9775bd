//! Runs a pickle, which is a program for a small stack machine.
//!
//! Only the opcodes that PyTorch writes are implemented. Where Python would call a function, this builds an [`Item`]
//! for the few functions that it knows, and refuses all others. Python's `pickletools` module documents the opcodes.

use std::collections::HashMap;
use std::sync::Arc;

use lowtide_error::{Result, bail, ensure};
use lowtide_ir::{Budget, DType, Lease};

use super::{Item, ItemId, damaged};
use crate::aten::EXPORT_UNQUANTISED;
use crate::torchscript::lexer::MAX_NAME_BYTES;

const MAX_OPCODES: usize = 1 << 22;

/// Runs `pickle`, and returns every item that it builds and the index of its result. `lease` grows by their memory.
pub(super) fn run(pickle: &[u8], budget: &Budget, lease: &mut Lease) -> Result<(Vec<Item>, ItemId)> {
    let (items, stack, marks, memo) = Default::default();
    let mut machine = Machine { items, budget, lease, bytes: pickle, stack, marks, memo };
    for _ in 0..MAX_OPCODES {
        budget.spend(8)?;
        // This covers the item's slot on the stack, and later in a container.
        machine.lease.grow(16)?;
        match machine.take(1)?[0] {
            b'.' => return machine.pop().map(|top| (machine.items, top)),
            opcode => machine.step(opcode)?,
        }
    }
    bail!(Unsupported, "the pickle has more than the limit of {MAX_OPCODES} parts. Store long lists as tensors")
}

struct Machine<'a> {
    items: Vec<Item>,
    budget: &'a Budget,
    lease: &'a mut Lease,
    /// What is still to be read.
    bytes: &'a [u8],
    stack: Vec<ItemId>,
    marks: Vec<usize>,
    memo: HashMap<usize, ItemId>,
}

impl<'a> Machine<'a> {
    fn step(&mut self, opcode: u8) -> Result<()> {
        match opcode {
            0x80 => _ = self.take(1)?,
            b'(' => self.marks.push(self.stack.len()),
            b'q' | b'r' => {
                let (key, top) = (self.unsigned(if opcode == b'q' { 1 } else { 4 })?, self.pop()?);
                self.lease.grow(48)?;
                self.memo.insert(key, top);
                self.stack.push(top);
            }
            b'h' | b'j' => {
                let key = self.unsigned(if opcode == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&key).ok_or_else(|| damaged("a reference leads nowhere"))?);
            }
            b'a' | b'e' | b's' | b'u' | b'b' => self.extend(opcode)?,
            b'R' => {
                let (argument, function) = (self.pop()?, self.pop()?);
                let result = self.reduce(function, argument)?;
                self.stack.push(result);
            }
            _ => {
                let item = self.create(opcode)?;
                let id = self.add(item)?;
                self.stack.push(id);
            }
        }
        Ok(())
    }

    fn create(&mut self, opcode: u8) -> Result<Item> {
        Ok(match opcode {
            b'N' => Item::None,
            0x88 | 0x89 => Item::Bool(opcode == 0x88),
            b'K' => Item::Int(self.unsigned(1)? as i64),
            b'M' => Item::Int(self.unsigned(2)? as i64),
            b'J' => Item::Int(self.signed(4)?),
            0x8a => Item::Int(self.unsigned(1).and_then(|size| self.signed(size))?),
            b'G' => Item::Float(f64::from_bits((self.signed(8)? as u64).swap_bytes())),
            b'X' => Item::Str(self.unsigned(4).and_then(|size| self.text(size))?),
            b')' => Item::Tuple(Vec::new()),
            0x85..=0x87 => Item::Tuple(self.pop_last(usize::from(opcode - 0x84))?),
            b't' => Item::Tuple(self.pop_marked()?),
            b']' => Item::List(Vec::new()),
            b'}' => Item::Dict(Vec::new()),
            b'c' => global(format!("{}.{}", self.line()?, self.line()?))?,
            0x81 => match self.pop().and_then(|_| self.pop()).map(|class| &self.items[class])? {
                Item::Global(class) => Item::Object { class: class.clone(), state: None },
                _ => return Err(damaged("an object has no class")),
            },
            b'Q' => self.pop().and_then(|id| self.storage(id))?,
            _ => return Err(damaged(format_args!("opcode {opcode:#04x} is not one that PyTorch writes"))),
        })
    }

    /// Runs `APPEND`, `APPENDS`, `SETITEM`, `SETITEMS` or `BUILD`, which add to the container below their operands.
    fn extend(&mut self, opcode: u8) -> Result<()> {
        let added = match opcode {
            b'a' | b'b' => self.pop_last(1)?,
            b's' => self.pop_last(2)?,
            _ => self.pop_marked()?,
        };
        match (opcode, self.stack.last().map(|&target| &mut self.items[target])) {
            (b'a' | b'e', Some(Item::List(items))) => items.extend(added),
            (b's' | b'u', Some(Item::Dict(entries))) if added.len().is_multiple_of(2) => entries.extend(added),
            (b'b', Some(Item::Object { state, .. })) => *state = Some(added[0]),
            _ => return Err(damaged("items are added to something that cannot hold them")),
        }
        Ok(())
    }

    /// Runs `REDUCE`, which in Python would call `function`.
    fn reduce(&mut self, function: ItemId, argument: ItemId) -> Result<ItemId> {
        let Item::Global(name) = &self.items[function] else { return Err(damaged("a call has no function")) };
        let arguments = if let Item::Tuple(items) = &self.items[argument] { &items[..] } else { &[] };
        let item = match (&**name, arguments) {
            (class, _) if class.starts_with("__torch__.") => Item::Enum { class: name.clone(), value: argument },
            (wrapper, [inner, ..]) if wrapper.starts_with("torch.jit._pickle.") => return Ok(*inner),
            ("collections.OrderedDict", []) => Item::Dict(Vec::new()),
            ("torch.device", _) => Item::Str("cpu".into()),
            ("torch._utils._rebuild_tensor_v2", &[storage, offset, sizes, strides, ..]) => {
                Item::View(Box::new([storage, offset, sizes, strides]))
            }
            _ => bail!(
                Unsupported,
                "the model holds a value made by `{name}`. Only dense, real tensors and plain data can be read"
            ),
        };
        self.add(item)
    }

    /// Reads a persistent id, which PyTorch writes as `("storage", class, key, device, elements)`.
    fn storage(&mut self, id: ItemId) -> Result<Item> {
        let items = &self.items;
        let parts = if let Item::Tuple(parts) = &items[id] { parts.get(1..3) } else { None };
        let Some((Item::Global(class), Item::Str(key))) = parts.map(|parts| (&items[parts[0]], &items[parts[1]]))
        else {
            return Err(damaged("a tensor's data has no name"));
        };
        let dtype = match class.strip_prefix("torch.").and_then(|class| class.strip_suffix("Storage")) {
            Some("Bool") => DType::Bool,
            Some("Byte") => DType::U8,
            Some("Char") => DType::I8,
            Some("Short") => DType::I16,
            Some("Int") => DType::I32,
            Some("Long") => DType::I64,
            Some("Half") => DType::F16,
            Some("BFloat16") => DType::BF16,
            Some("Float") => DType::F32,
            Some("Double") => DType::F64,
            _ => bail!(Unsupported, "the model holds a `{class}`. Convert its tensors to float32 before export"),
        };
        Ok(Item::Storage(key.clone(), dtype))
    }

    fn add(&mut self, item: Item) -> Result<ItemId> {
        self.lease.grow(size_of::<Item>() + 16)?;
        self.items.push(item);
        Ok(self.items.len() - 1)
    }

    fn pop(&mut self) -> Result<ItemId> {
        self.stack.pop().ok_or_else(|| damaged("an operand is missing"))
    }

    fn pop_last(&mut self, count: usize) -> Result<Vec<ItemId>> {
        let start = self.stack.len().checked_sub(count).ok_or_else(|| damaged("an operand is missing"))?;
        Ok(self.stack.split_off(start))
    }

    fn pop_marked(&mut self) -> Result<Vec<ItemId>> {
        let start = self.marks.pop().filter(|&start| start <= self.stack.len());
        Ok(self.stack.split_off(start.ok_or_else(|| damaged("a mark is missing"))?))
    }

    fn take(&mut self, count: usize) -> Result<&'a [u8]> {
        self.bytes.split_off(..count).ok_or_else(|| damaged("it ends early"))
    }

    fn text(&mut self, size: usize) -> Result<Arc<str>> {
        let bytes = self.take(size)?;
        // An invalid byte becomes a replacement character of three bytes, and the result is then copied.
        self.budget.spend(size / 4)?;
        self.lease.grow(if str::from_utf8(bytes).is_ok() { size } else { 9 * size })?;
        Ok(String::from_utf8_lossy(bytes).into())
    }

    fn line(&mut self) -> Result<Arc<str>> {
        let length = self.bytes.iter().take(MAX_NAME_BYTES).position(|&byte| byte == b'\n');
        let line = self.text(length.ok_or_else(|| damaged("a name does not end"))?)?;
        self.take(1).map(|_| line)
    }

    fn unsigned(&mut self, size: usize) -> Result<usize> {
        Ok(self.take(size)?.iter().rev().fold(0, |value, &byte| value << 8 | usize::from(byte)))
    }

    fn signed(&mut self, size: usize) -> Result<i64> {
        ensure!(size <= 8, Unsupported, "the model holds an integer of more than 64 bits");
        let bytes = self.take(size)?;
        let sign = if bytes.last().is_some_and(|&byte| byte >= 0x80) { -1 } else { 0 };
        Ok(bytes.iter().rev().fold(sign, |value, &byte| value << 8 | i64::from(byte)))
    }
}

fn global(name: String) -> Result<Item> {
    let native = name.strip_prefix("__torch__.torch.classes.");
    let is_packed = native.is_some_and(|class| {
        ["quantized.", "rnn.", "xnnpack.", "sparse."].iter().any(|family| class.starts_with(family))
    });
    if is_packed
        || name == "torch._utils._rebuild_qtensor"
        || name.starts_with("torch.QInt")
        || name.starts_with("torch.QUInt")
    {
        bail!(
            Unsupported,
            "the model is quantised or prepacked (`{name}`), which lowtide cannot run. {EXPORT_UNQUANTISED}"
        );
    }
    ensure!(native.is_none(), Unsupported, "the model holds the C++ class `{name}`, which only PyTorch can run");
    Ok(Item::Global(name.into()))
}

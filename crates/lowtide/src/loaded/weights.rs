//! A model's weights on its device: one copy of each, shared by all of its plans.
//!
//! Weights are allocated in blocks. The first plan's block stays for as long as the model is awake. A later plan finds
//! most of its weights there by their keys, and gets a block of its own only for the rest.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use lowtide_compile::{Memory, Weight};
use lowtide_memory::Charge;

/// One allocation, holding the weights that one plan was the first to need.
pub(crate) struct Block {
    memory: Box<dyn Memory>,
    charge: Charge,
}

#[derive(Default)]
pub(crate) struct Weights {
    /// The block and the offset of each weight, by [`Weight::key`].
    places: HashMap<u128, (Weak<Block>, usize)>,
    /// The first plan's block, which outlives that plan. Later blocks mostly hold by-products of an input shape, and go
    /// with the plans that use them.
    lasting: Option<Arc<Block>>,
}

/// The addresses of one plan's weights, which stay allocated while this lives.
#[derive(Default)]
pub(crate) struct BoundWeights {
    pub addresses: Vec<usize>,
    /// The bytes of the blocks beyond the lasting one, which go when their plans do.
    pub own_bytes: usize,
    blocks: Vec<Arc<Block>>,
}

impl Weights {
    /// Those of `wanted` that no living block holds.
    pub fn missing<'a>(&self, wanted: &'a [Weight]) -> Vec<&'a Weight> {
        let is_present =
            |weight: &Weight| self.places.get(&weight.key).is_some_and(|(block, _)| block.strong_count() > 0);
        wanted.iter().filter(|weight| !is_present(weight)).collect()
    }

    /// Records that `memory`, which `charge` pays for, holds the `made` weights one after another.
    pub fn add(&mut self, made: &[&Weight], memory: Box<dyn Memory>, charge: Charge) -> Arc<Block> {
        let block = Arc::new(Block { memory, charge });
        self.places.retain(|_, (block, _)| block.strong_count() > 0);
        let mut offset = 0;
        for weight in made {
            self.places.insert(weight.key, (Arc::downgrade(&block), offset));
            offset += weight.bytes;
        }
        block
    }

    /// Makes `block` the one that outlives its plan.
    pub fn keep(&mut self, block: Option<Arc<Block>>) {
        self.lasting = block;
    }

    /// Finds the address of each of `wanted`. It gives `None` if one is missing.
    pub fn bind(&self, wanted: &[Weight]) -> Option<BoundWeights> {
        let mut bound = BoundWeights::default();
        for weight in wanted {
            let (block, offset) = self.places.get(&weight.key)?;
            let block = block.upgrade()?;
            bound.addresses.push(block.memory.address() + offset);
            if !bound.blocks.iter().any(|known| Arc::ptr_eq(known, &block)) {
                let is_lasting = self.lasting.as_ref().is_some_and(|lasting| Arc::ptr_eq(lasting, &block));
                bound.own_bytes += if is_lasting { 0 } else { block.charge.bytes() };
                bound.blocks.push(block);
            }
        }
        Some(bound)
    }

    /// Frees the lasting weights, which no plan may still hold, and keeps their place under the limit in `room`.
    pub fn leave_room(self, room: &mut Charge) {
        if let Some(Block { memory, mut charge }) = self.lasting.and_then(Arc::into_inner) {
            drop(memory);
            room.inherit_room(&mut charge);
        }
    }
}

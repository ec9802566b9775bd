//! A model's plans, of which the least recently used go when there are too many.

use std::sync::{Arc, Mutex};

use lowtide_compile::{Executable, Plan};
use lowtide_ir::{TensorType, Tree};
use lowtide_memory::Charge;

use super::weights::BoundWeights;

/// The cache evicts plans when it holds more than this, though the latest two always stay.
const CAPACITY_BYTES: usize = 4 << 20;

/// A plan with its weights in place. Its memory goes back when the cache and the calls that run it have all let go.
pub(crate) struct Prepared {
    /// The plan as each lane runs it. An entry is made when that lane first runs the plan.
    pub executables: Vec<Mutex<Option<Box<dyn Executable>>>>,
    pub weights: BoundWeights,
    pub plan: Arc<Plan>,
    pub outputs: Arc<Tree<TensorType>>,
    pub arena_bytes: usize,
    /// The hash of the arguments' types, strides and plain values.
    pub signature: u128,
    pub on_device: Charge,
    /// It is empty on the CPU, where `on_device` covers the steps too.
    pub on_host: Charge,
}

impl Prepared {
    /// The room under the limit that dropping it would make.
    fn device_bytes(&self) -> usize {
        self.on_device.bytes() + self.weights.own_bytes
    }
}

/// Methods that evict plans return them, so that the caller can drop them after it has unlocked the cache.
#[derive(Default)]
pub(crate) struct PlanCache {
    /// The plans in order of use, with the least recently used first.
    plans: Vec<Arc<Prepared>>,
    /// The largest arena that a plan has needed since the last trim.
    pub largest_arena: usize,
}

impl PlanCache {
    /// Finds a plan, and makes it the most recently used.
    pub fn get(&mut self, signature: u128) -> Option<Arc<Prepared>> {
        let position = self.plans.iter().rposition(|prepared| prepared.signature == signature)?;
        self.plans[position..].rotate_left(1);
        self.plans.last().cloned()
    }

    /// The types of a cached plan's results. Asking does not count as a use.
    pub fn outputs(&self, signature: u128) -> Option<Arc<Tree<TensorType>>> {
        self.plans.iter().rfind(|prepared| prepared.signature == signature).map(|prepared| prepared.outputs.clone())
    }

    /// Adds a plan as the most recently used, and evicts the oldest ones if the cache is then too large.
    pub fn insert(&mut self, prepared: Arc<Prepared>) -> Vec<Arc<Prepared>> {
        self.largest_arena = self.largest_arena.max(prepared.arena_bytes);
        self.plans.push(prepared);
        let bytes = |prepared: &Arc<Prepared>| prepared.device_bytes() + prepared.on_host.bytes();
        let (mut cached, mut evicted) = (self.plans.iter().map(bytes).sum::<usize>(), 0);
        while cached > CAPACITY_BYTES && self.plans.len() - evicted > 2 {
            cached -= bytes(&self.plans[evicted]);
            evicted += 1;
        }
        self.plans.drain(..evicted).collect()
    }

    pub fn device_bytes(&self) -> usize {
        self.plans.iter().map(|prepared| prepared.device_bytes()).sum()
    }

    /// Evicts the oldest plan that no call is using, or else the oldest of all.
    pub fn evict_one(&mut self) -> Option<Arc<Prepared>> {
        let unused = self.plans.iter().position(|prepared| Arc::strong_count(prepared) == 1);
        (!self.plans.is_empty()).then(|| self.plans.remove(unused.unwrap_or(0)))
    }

    /// Evicts every plan but the latest and those that calls are using.
    pub fn evict_older(&mut self) -> Vec<Arc<Prepared>> {
        let older = ..self.plans.len().saturating_sub(1);
        self.plans.extract_if(older, |prepared| Arc::strong_count(prepared) == 1).collect()
    }

    pub fn evict_all(&mut self) -> Vec<Arc<Prepared>> {
        std::mem::take(&mut self.plans)
    }
}

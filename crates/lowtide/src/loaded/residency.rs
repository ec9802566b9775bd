//! Where a model's weights are: still in its file, in a copy of that file, or packed on the device.

use std::sync::Arc;

use lowtide_compile::{Backend, Plan, Target, Weight};
use lowtide_error::{Result, error};
use lowtide_memory::{Charge, Ledger, Purpose, Workspace};
use lowtide_os::trim_heap;

use super::weights::{BoundWeights, Weights};
use crate::device::Device;
use crate::files::ModelFiles;
use crate::resources::lanes::LaneGuard;
use crate::resources::ledgers::{Ledgers, over_limit};
use crate::resources::sizes::block_bytes;

/// By how much the file's copy and the weights together may pass their charge, as part of the fixed 16 MiB.
const FREE_OVERLAP_BYTES: usize = 1 << 20;

pub(crate) struct Residency {
    name: Arc<str>,
    device: Device,
    stage: Stage,
    weights: Weights,
    pub replanning: Replanning,
}

/// A model that wakes from the idle timeout has to be parsed and planned again. For a very large graph that takes more
/// than the free allowance, so room for it is kept under the limit, where other models cannot take it.
pub(crate) struct Replanning {
    pub room: Charge,
    pub bytes: usize,
}

enum Stage {
    /// No memory is held. The charge only reserves room under the limit, so that the model can wake.
    Asleep(Charge),
    /// The file's copy is held, until the first plan turns it into weights.
    Loading {
        /// On the CPU this charge covers the copy. On a GPU it covers the weights that will be made from it.
        claim: Charge,
        /// A GPU runtime charges the copy to the host's ledger.
        _on_host: Charge,
    },
    Running,
}

impl Replanning {
    pub fn reserve(&mut self) {
        self.room.reserve_room(self.bytes);
    }
}

impl Residency {
    pub fn new(name: &Arc<str>, device: Device, ledgers: &Ledgers) -> Self {
        let stage = Stage::Asleep(ledgers.device.open(name, Purpose::Weights));
        let replanning = Replanning { room: ledgers.host.open(name, Purpose::Workspace), bytes: 0 };
        Self { name: name.clone(), device, stage, weights: Weights::default(), replanning }
    }

    pub fn is_asleep(&self) -> bool {
        matches!(self.stage, Stage::Asleep(_))
    }

    /// Whether the next plan's weights are packed straight from the file's copy, which a lane's threads do.
    pub fn packs_from_copy(&self) -> bool {
        self.device == Device::Cpu && matches!(self.stage, Stage::Loading { .. })
    }

    /// The room that the model has already claimed under the limit, which waking or making its weights can use.
    pub fn claimed(&self) -> usize {
        match &self.stage {
            Stage::Asleep(claim) | Stage::Loading { claim, .. } => claim.claimed(),
            Stage::Running => 0,
        }
    }

    /// Claims `bytes` on the device and copies the files, if the model is asleep.
    pub fn wake(&mut self, bytes: usize, files: &ModelFiles, ledgers: &Ledgers, threads: usize) -> Result<()> {
        let Self { name, stage: Stage::Asleep(claim), .. } = self else { return Ok(()) };
        let copy_bytes = if self.device == Device::Cpu { 0 } else { files.bytes() };
        let on_host = ledgers.host.charge(name, Purpose::Weights, copy_bytes);
        let _on_host = on_host.map_err(|over| over_limit(format_args!("the copy of {name} on the host"), &over))?;
        // Room that was kept under the limit may since have gone to other code in the same cgroup.
        let claimed = claim.resize(bytes).and_then(|()| ledgers.device.check_cgroup(bytes));
        let claimed = claimed.map_err(|over| over_limit(format_args!("the weights of {name}"), &over));
        claimed.and_then(|()| files.take_copy(threads)).inspect_err(|_| {
            files.drop_copy();
            claim.shrink(0);
        })?;
        claim.keep_room(0);
        self.stage = Stage::Loading { claim: claim.take(), _on_host };
        Ok(())
    }

    /// Frees the weights, which no plan may still hold. Their room under the limit stays reserved, and so does the room
    /// of the `others` charges.
    pub fn sleep(&mut self, files: &ModelFiles, ledger: &Ledger, others: impl Iterator<Item = Charge>) {
        let mut room = ledger.open(&self.name, Purpose::Weights);
        others.for_each(|mut other| room.inherit_room(&mut other));
        files.drop_copy();
        match &mut self.stage {
            Stage::Asleep(claim) | Stage::Loading { claim, .. } => room.inherit_room(claim),
            Stage::Running => std::mem::take(&mut self.weights).leave_room(&mut room),
        }
        self.stage = Stage::Asleep(room);
    }

    /// What the weights that `plan` needs, and no earlier plan has made, would take.
    pub fn missing_bytes(&self, plan: &Plan, target: &dyn Target) -> usize {
        block_bytes(self.weights.missing(&plan.weights), target)
    }

    /// Makes those weights, and gives the addresses of all of the plan's.
    pub fn provide(&mut self, plan: &Plan, packer: &mut Packer) -> Result<BoundWeights> {
        let Packer { target, files, ledgers, .. } = *packer;
        let (name, is_first) = (self.name.clone(), matches!(self.stage, Stage::Loading { .. }));
        let (missing, shares_with_copy) = (self.weights.missing(&plan.weights), self.packs_from_copy());
        let mut unclaimed = ledgers.device.open(&name, Purpose::Weights);
        let charge = if let Stage::Loading { claim, .. } = &mut self.stage { claim } else { &mut unclaimed };
        let bytes = block_bytes(missing.iter().copied(), target);
        charge
            .resize(bytes.max(charge.bytes()))
            .map_err(|over| over_limit(format_args!("the weights of {name}"), &over))?;

        // On the CPU the copy and the weights share one charge, since the one shrinks as the other grows.
        let charged = charge.bytes();
        let (mut overlap, mut looked_at) = (ledgers.device.open(&name, Purpose::Weights), 0);
        let mut unrehearsed = &missing[..];
        let memory = (!missing.is_empty()).then(|| {
            let mut memory = packer.backend.allocate(bytes)?;
            missing.iter().try_fold(0, |offset, weight| {
                let growth = weight.growth_beside_copy();
                // Summing a copy of many files takes time, so a run of small weights is looked at only now and then.
                if shares_with_copy && offset + growth > looked_at + FREE_OVERLAP_BYTES / 4 {
                    looked_at = offset;
                    let excess = (files.held_bytes() + offset + growth).saturating_sub(charged + FREE_OVERLAP_BYTES);
                    if excess > 0 {
                        // The overlap takes all the room that it can, so the workspace must have its share first.
                        let mut weights = std::mem::take(&mut unrehearsed).iter();
                        weights.try_for_each(|weight| weight.rehearse(target, packer.workspace))?;
                    }
                    charge_overlap(excess, growth, &mut overlap, files, &ledgers.device);
                }
                packer.pack(weight, &mut *memory, offset).map(|()| offset + weight.bytes)
            })?;
            Ok(memory)
        });
        let memory = memory.transpose().inspect_err(|_: &lowtide_error::Error| files.drop_buffers())?;
        files.drop_copy();
        charge.shrink(bytes);
        let block = memory.map(|memory| self.weights.add(&missing, memory, charge.take()));
        if is_first {
            self.weights.keep(block.clone());
            self.stage = Stage::Running;
            trim_heap();
        }
        self.weights.bind(&plan.weights).ok_or_else(|| error!(Internal, "a weight of {name} is missing"))
    }
}

/// Some weights, such as those that are stored transposed, are held twice until they are packed. This charges the
/// `excess` that causes. Where there is no room for it, part of the copy goes, and is read from the file when needed.
fn charge_overlap(excess: usize, growth: usize, overlap: &mut Charge, files: &ModelFiles, ledger: &Ledger) {
    overlap.grow_towards(excess);
    // The kernel has not yet counted the charged pages that the weight will touch.
    let short_in_cgroup = ledger.check_cgroup(growth).map_or_else(|over| over.needed - over.available, |()| 0);
    files.shed(excess.saturating_sub(overlap.bytes()).max(short_in_cgroup));
}

/// What making weights needs.
pub(crate) struct Packer<'a, 'lanes> {
    pub target: &'a dyn Target,
    pub backend: &'a dyn Backend,
    pub files: &'a ModelFiles,
    pub ledgers: &'a Ledgers,
    pub workspace: &'a Workspace,
    /// It is held only for packing from the copy, so that making a later shape's weights holds up no call.
    pub lane: Option<LaneGuard<'lanes>>,
}

impl Packer<'_, '_> {
    fn pack(&mut self, weight: &Weight, memory: &mut dyn lowtide_compile::Memory, mut offset: usize) -> Result<()> {
        if let (Some(bytes), Some(lane)) = (memory.on_host(), &mut self.lane)
            && weight.pack_in_place(lane.open_lane()?, self.workspace, &mut bytes[offset..][..weight.bytes])?
        {
            return Ok(());
        }
        weight.write(self.target, self.workspace, &mut |bytes| {
            offset += bytes.len();
            memory.write(offset - bytes.len(), bytes)
        })
    }
}

//! Finds the cards that a plan is made for when no GPU is open.
//!
//! Planning must not create a context, which takes memory, nor initialise the driver, after which the process could not
//! fork workers that use a GPU. So the driver is asked only if it is already running, and otherwise NVML is.

use std::sync::Arc;

use lowtide_compile::{Precision, Target};
use lowtide_error::Result;
use lowtide_nvidia::driver::{Driver, Handle};
use lowtide_nvidia::{Context, Device, Nvml};

use crate::backend::CudaOptions;
use crate::card::Card;
use crate::target::{ContextCost, CudaTarget};

/// The targets that a plan must be enough for.
pub struct PlanningTargets {
    /// The card's name, or a phrase such as `any known card` if there are several.
    pub card: String,
    /// One target for each kind of card, and never none. The one with the largest context comes first.
    pub targets: Vec<Arc<dyn Target>>,
}

impl CudaOptions {
    /// Gives the targets for the card that is named, or else for the one that is present, or else for all known cards.
    pub fn planning_targets(&self, named: Option<&str>, precision: Option<Precision>) -> Result<PlanningTargets> {
        let named = named.map(Card::named).transpose()?.map(|(name, card)| (name.to_owned(), vec![card]));
        let (card, mut cards) = (named.or_else(|| self.card_by_driver()).or_else(cards_by_nvml))
            .unwrap_or_else(|| ("any known card".to_owned(), Card::known().map(|(_, card)| card).collect()));
        cards.sort_by_key(|card| std::cmp::Reverse((card.resident_threads(), card.architecture)));
        cards.dedup();
        // Cards that lack the precision are left out. If all of them lack it they stay, and give the error below.
        if cards.iter().any(|card| card.precision(precision).is_ok()) {
            cards.retain(|card| card.precision(precision).is_ok());
        }
        let context = self.context.map_or(ContextCost::of(self.lowers_stack_limit), |_| ContextCost::Shared);
        let target = |card: Card| -> Result<Arc<dyn Target>> {
            Ok(Arc::new(CudaTarget { card, precision: card.precision(precision)?, context }))
        };
        Ok(PlanningTargets { card, targets: cards.into_iter().map(target).collect::<Result<_>>()? })
    }

    fn card_by_driver(&self) -> Option<(String, Vec<Card>)> {
        let driver = Driver::if_started()?;
        let device = match self.context {
            Some(handle) => Context::borrowed(driver, Handle(handle)).ok()?.device,
            None => Device::new(driver, self.ordinal).ok()?,
        };
        Some((device.name().ok()?, vec![device.properties().ok()?.into()]))
    }
}

/// Gives all of the machine's cards, because NVML does not number them as CUDA will.
fn cards_by_nvml() -> Option<(String, Vec<Card>)> {
    let nvml = Nvml::start()?;
    let gpus = nvml.gpus()?;
    let sizes = gpus.iter().map(|gpu| gpu.architecture_and_multiprocessors());
    let cards = sizes.map(|size| size.and_then(|(architecture, count)| Card::of(architecture, count)));
    let cards = cards.collect::<Option<Vec<_>>>()?;
    let are_alike = cards.iter().all(|card| *card == cards[0]);
    Some((if are_alike { gpus.first()?.name()? } else { "any of this machine's cards".to_owned() }, cards))
}

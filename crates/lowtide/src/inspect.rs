//! Describes a model file without loading it.

use std::path::Path;

use lowtide_error::Result;
use lowtide_import::{Description, OperatorUse};

use crate::device::Device;
use crate::guard::guarded;
use crate::options::ModelOptions;
use crate::resources::ledgers::Ledgers;
use crate::source::Source;

/// What a model file holds.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Inspection {
    /// Its format, inputs and outputs.
    pub description: Description,
    /// Every operator that the model may reach. One that is not supported matters only if a call does reach it.
    pub operators: Vec<OperatorUse>,
}

/// Reads a model file's description, without its weights.
pub fn inspect(path: impl AsRef<Path>, options: &ModelOptions) -> Result<Inspection> {
    guarded(|| {
        let source = Source::open(path.as_ref(), options, &Ledgers::new(Device::Cpu, None), || false)?;
        Ok(Inspection { description: Description::clone(&source.description), operators: source.operators()? })
    })
}

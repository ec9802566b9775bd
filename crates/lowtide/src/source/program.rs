//! A model's parsed program, which is kept only while there is room for it.
//!
//! Only planning needs the program, and a small model's may take more than its weights. So it is a cache, as plans are.
//! It goes at the idle timeout or when another model needs its room, and is then parsed again from the files, which stay open.

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use lowtide_error::{Error, Result};
use lowtide_import::{Description, ImportOptions, Program};
use lowtide_ir::Budget;
use lowtide_memory::{Charge, Ledger, OverLimit, Purpose, Workspace};
use lowtide_os::lock;

use crate::files::ModelFiles;

pub(crate) struct CachedProgram {
    /// What the program takes while it is parsed.
    pub parsed_bytes: usize,
    cached: Mutex<Option<Arc<Charged>>>,
    name: Arc<str>,
    path: PathBuf,
    options: ImportOptions,
    ledger: Ledger,
}

struct Charged {
    program: Box<dyn Program>,
    charge: Charge,
}

/// A program that is in use. It cannot be evicted meanwhile.
pub(crate) struct Parsed {
    charged: Arc<Charged>,
    /// If others have taken an evicted program's room, it stays in the workspace that it was parsed in. So a model that
    /// has run can still be planned again.
    _in_workspace: Option<Budget>,
}

impl Deref for Parsed {
    type Target = dyn Program;

    fn deref(&self) -> &Self::Target {
        &*self.charged.program
    }
}

impl CachedProgram {
    /// Parses the model at `path` for the first time, which opens its `files`.
    pub fn open(
        name: &Arc<str>,
        path: &Path,
        options: ImportOptions,
        files: &ModelFiles,
        ledger: &Ledger,
        workspace: &Workspace,
    ) -> Result<(Self, Description)> {
        let (name, ledger) = (name.clone(), ledger.clone());
        let mut this = Self { parsed_bytes: 0, cached: Mutex::default(), name, path: path.to_owned(), options, ledger };
        let (parsed, bytes, kept) = this.parse(files, workspace)?;
        kept.map_err(|over| workspace.refuse(&over))?;
        // The path may be a folder, which could be gone by the time that the program is parsed again.
        (this.parsed_bytes, this.path) = (bytes, files.seal());
        Ok((this, parsed.description().clone()))
    }

    pub fn get(&self, files: &ModelFiles, workspace: &Workspace) -> Result<Parsed> {
        let cached = lock(&self.cached).clone();
        match cached {
            Some(charged) => Ok(Parsed { charged, _in_workspace: None }),
            None => self.parse(files, workspace).map(|(parsed, ..)| parsed),
        }
    }

    pub fn evictable_bytes(&self) -> usize {
        lock(&self.cached).as_ref().filter(|charged| Arc::strong_count(charged) == 1).map_or(0, |it| it.charge.bytes())
    }

    /// Gives the bytes that were freed.
    pub fn evict(&self) -> usize {
        let evicted = lock(&self.cached).take_if(|charged| Arc::strong_count(charged) == 1);
        evicted.map_or(0, |charged| charged.charge.bytes())
    }

    /// Also gives the program's bytes, and whether the ledger had room to keep it.
    fn parse(&self, files: &ModelFiles, workspace: &Workspace) -> Result<(Parsed, usize, Result<(), OverLimit>)> {
        let (budget, shown) = (Budget::within(workspace), self.path.display().to_string());
        let named = |error: Error| if error.message().contains(&shown) { error } else { error.at(&shown) };
        let program = lowtide_import::open_within(&self.path, files, &self.options, &budget).map_err(named);
        // What was recorded after the parser's last request has not been reserved yet.
        let program = workspace.check().and(program).and_then(|program| budget.hold(0).map(|()| program))?;
        let (bytes, mut charge) = (budget.spent().bytes, self.ledger.open(&self.name, Purpose::Program));
        let kept = charge.resize(bytes);
        let charged = Arc::new(Charged { program, charge });
        *lock(&self.cached) = kept.is_ok().then(|| charged.clone());
        Ok((Parsed { charged, _in_workspace: kept.is_err().then_some(budget) }, bytes, kept))
    }
}

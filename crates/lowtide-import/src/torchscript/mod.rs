//! The importer of TorchScript archives: traced, scripted or frozen.
//!
//! An archive holds source code in a subset of Python, and pickles with the modules' attributes. Opening parses both
//! once. Each trace then interprets the entry point on concrete shapes. Read the files in this order:
//!
//! 1. [`lexer`] splits the code into tokens, and [`pickle`] reads the stored values.
//! 2. [`heap`] holds the interpreter's values, and [`builtins`] has the operators on those that are not tensors.
//! 3. [`syntax`] is the syntax tree, and [`parser`] builds it.
//! 4. [`module`] is the parsed model. [`signature`] describes its inputs and outputs, and [`reachable`] its operators.
//! 5. [`upgrade`] adapts operators from old files, and [`interpreter`] runs the code.

mod builtins;
mod heap;
mod interpreter;
mod lexer;
mod module;
mod parser;
mod pickle;
mod reachable;
mod signature;
mod syntax;
mod upgrade;

use std::collections::BTreeMap;

use interpreter::Interpreter;
use lowtide_error::{Result, bail, ensure, error};
use lowtide_ir::{Builder, NodeId, Tree};
use module::Module;
use pickle::{Item, Pickles};
use reachable::Reachable;
use syntax::Definition;

use crate::aten;
use crate::program::{Description, ImportOptions, MeasuredProgram, OperatorUse, Program};
use crate::zip::Archive;

/// Limits the total size of the source files. The largest real models have a few megabytes.
const MAX_CODE_BYTES: usize = 32 << 20;

pub(crate) fn open(archive: &Archive, options: &ImportOptions) -> Result<Box<dyn MeasuredProgram>> {
    aten::reject_renaming(options)?;
    archive.require_little_endian()?;
    let version = read_version(archive)?;
    let mut pickles = Pickles::default();
    let (constants, root) = (pickles.load(archive, "constants")?, pickles.load(archive, "data")?);
    let Item::Tuple(constants) = &pickles.items[constants] else {
        bail!(Model, "constants.pkl is damaged. Export the file again")
    };
    let mut module = Module {
        definitions: read_code(archive)?,
        constants: constants.clone(),
        pickles,
        root,
        version,
        entry: options.entry.as_deref().unwrap_or("forward").into(),
        description: Description::default(),
        operators: Vec::new(),
    };
    archive.verify_unused_entries()?;
    let function = module.entry_function()?;
    let Reachable { operators, reads_training, .. } = Reachable::from_entry(&module, &archive.budget)?;
    let note =
        reads_training.then(|| "The model was saved in training mode. It runs as after `model.eval()`.".to_owned());
    let description = Description {
        format: format!("TorchScript (version {version})"),
        inputs: signature::inputs(function),
        outputs: signature::outputs(&module, function),
        stored_bytes: module.pickles.stored_bytes(),
        notes: note.into_iter().collect(),
    };
    (module.operators, module.description) = (operators.into_values().collect(), description);
    Ok(Box::new(module))
}

fn read_version(archive: &Archive) -> Result<u32> {
    let content = archive.read(if archive.contains(".data/version") { ".data/version" } else { "version" })?;
    let version = content
        .text()?
        .trim()
        .parse()
        .map_err(|_| error!(Model, "the file's version is not a number. Export it again"))?;
    ensure!(
        version <= upgrade::NEWEST_VERSION,
        Unsupported,
        "the file has TorchScript version {version}, and lowtide knows those up to {}. Update lowtide",
        upgrade::NEWEST_VERSION
    );
    Ok(version)
}

/// Parses all source files. The class `__torch__.a.b.C` is in `code/__torch__/a/b.py`.
fn read_code(archive: &Archive) -> Result<BTreeMap<String, Definition>> {
    let _catalogue = archive.budget.lease(aten::CATALOGUE_BYTES)?;
    let (mut shared, mut definitions, mut total) = (parser::Shared::new(), BTreeMap::new(), 0);
    let mut names: Vec<&str> = archive.names().collect();
    names.sort_unstable();
    for name in names {
        let Some(package) = name.strip_prefix("code/").and_then(|name| name.strip_suffix(".py")) else { continue };
        let (source, package) = (archive.read(name)?, package.replace('/', "."));
        total += source.bytes.len();
        ensure!(
            total <= MAX_CODE_BYTES && package.len() < 4096,
            Unsupported,
            "the model has more than the limit of {MAX_CODE_BYTES} bytes of code"
        );
        let parsed = parser::parse(source.text()?, &mut shared, &archive.budget).map_err(|error| error.at(name))?;
        archive.budget.hold(parsed.len() * package.len())?;
        definitions.extend(parsed.into_iter().map(|(name, definition)| (format!("{package}.{name}"), definition)));
    }
    Ok(definitions)
}

impl Program for Module {
    fn description(&self) -> &Description {
        &self.description
    }

    fn operators(&self) -> Vec<OperatorUse> {
        self.operators.clone()
    }

    fn trace(&self, builder: &mut Builder, arguments: &[Option<Tree<NodeId>>]) -> Result<Tree<NodeId>> {
        Interpreter::new(self, builder).run_entry(arguments)
    }
}

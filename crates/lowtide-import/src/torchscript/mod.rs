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

mod assertions;
mod attributes;
mod builtins;
mod dispatch;
mod entry;
mod heap;
mod interpreter;
mod lexer;
mod parse_expression;
mod parser;
mod pickle;
mod reachable;
mod syntax;
mod text;
mod upgrade;

use std::collections::BTreeMap;
use std::sync::Arc;

use interpreter::Interpreter;
use lowtide_error::{Result, bail, ensure, error};
use lowtide_ir::{Builder, NodeId, Tree};
use pickle::{Item, ItemId, Pickles};
use reachable::Reachable;
use syntax::{Class, Definition, Expression, Function};

use crate::aten;
use crate::heap_size::heap_size;
use crate::program::{Counted, Description, ImportOptions, OperatorUse, Program};
use crate::zip::Archive;

/// Limits the total size of the source files. The largest real models have a few megabytes.
const MAX_CODE_BYTES: usize = 32 << 20;

/// The code and the stored values of one model, and the method to run.
struct Module {
    /// Classes and functions by qualified name.
    definitions: BTreeMap<String, Definition>,
    pickles: Pickles,
    root: ItemId,
    constants: Vec<ItemId>,
    version: u32,
    entry: Arc<str>,
    description: Description,
    operators: Vec<OperatorUse>,
}

pub(crate) fn open(archive: &Archive, options: &ImportOptions) -> Result<Box<dyn Counted>> {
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
    archive.expect_the_rest()?;
    let function = module.entry_function()?;
    let Reachable { operators, reads_training, .. } = Reachable::from_entry(&module, &archive.budget)?;
    let note =
        reads_training.then(|| "The model was saved in training mode. It runs as after `model.eval()`.".to_owned());
    let description = Description {
        format: format!("TorchScript (version {version})"),
        inputs: entry::inputs(function),
        outputs: entry::outputs(&module, function),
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

impl Module {
    fn class(&self, name: &str) -> Result<&Class> {
        match self.definitions.get(name) {
            Some(Definition::Class(class)) => Ok(class),
            _ => bail!(Model, "the file lacks the code of class `{name}`. It is damaged: export it again"),
        }
    }

    fn class_of(&self, object: ItemId) -> Result<&Class> {
        match &self.pickles.items[object] {
            Item::Object { class, .. } => self.class(class),
            _ => bail!(Model, "the file holds no module. Save one with `torch.jit.save`"),
        }
    }

    fn entry_function(&self) -> Result<&Function> {
        let methods = &self.class_of(self.root)?.methods;
        methods.get(&*self.entry).map(|method| &**method).ok_or_else(|| {
            let mut names: Vec<&str> =
                methods.keys().map(String::as_str).filter(|name| !name.starts_with("__")).collect();
            names.sort_unstable();
            let missing = error!(Model, "the model has no method `{}`", self.entry);
            match names[..] {
                [] => missing.with_remedy("It has no others either: script or trace a module that has a `forward`"),
                _ => missing.with_remedy(format_args!("Choose one of these as the entry: {}", names.join(", "))),
            }
        })
    }

    /// The methods to call before and after the entry point.
    fn hooks(&self) -> [Vec<Arc<str>>; 2] {
        let class = self.class_of(self.root).ok().filter(|_| &*self.entry == "forward");
        ["__forward_pre_hooks__", "__forward_hooks__"].map(|kind| {
            match class.and_then(|class| class.constants.get(kind)) {
                Some(Expression::List(names)) => names
                    .iter()
                    .filter_map(|name| if let Expression::Str(name) = name { Some(name.clone()) } else { None })
                    .collect(),
                _ => Vec::new(),
            }
        })
    }

    /// How errors name the layer at `path`. The root module has an empty path, and is named by the entry point.
    fn location<'a>(&'a self, path: &'a Arc<str>) -> &'a Arc<str> {
        if path.is_empty() { &self.entry } else { path }
    }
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

heap_size! {
    Module { definitions, pickles, constants, entry, description, operators }
}

//! An opened model file, and the way from a call's arguments to its plan.
//!
//! None of this needs a device or reads a weight, so a runtime, [`plan`](crate::plan()) and [`inspect`](crate::inspect())
//! all share it.

mod program;
mod trace;

use std::path::Path;
use std::sync::{Arc, Mutex};

use lowtide_compile::{InputLayout, Options, Plan, Precision, Target};
use lowtide_error::{Error, Result, ensure, redact};
use lowtide_import::{Description, Dimension, OperatorUse, Parameter};
use lowtide_ir::{Graph, Image, TensorType, Tree};
use lowtide_memory::{Charge, Ledger, Purpose, Workspace};
use lowtide_os::lock;

use self::program::{CachedProgram, Parsed};
use crate::argument::{Argument, find_parameter, for_each_tensor};
use crate::device::Device;
use crate::files::ModelFiles;
use crate::options::ModelOptions;
use crate::resources::ledgers::Ledgers;
use crate::tensor::Tensor;

/// What an open model takes on the heap in structures of a fixed size.
const MODEL_BYTES: usize = 2 << 10;

pub(crate) struct Source {
    /// The file's name, which stands for the model in reports and errors.
    pub name: Arc<str>,
    pub description: Arc<Description>,
    pub files: ModelFiles,
    /// The most heap that parsing the file took.
    pub parsing_bytes: usize,
    /// For each parameter, how pictures become its value.
    images: Vec<Option<Image>>,
    program: CachedProgram,
    /// The charge for what stays when the program is evicted: the description, and the files' hashes.
    residue: Mutex<Charge>,
}

/// A plan that has not been given any memory yet.
pub(crate) struct Compiled {
    pub plan: Plan,
    pub outputs: Tree<TensorType>,
    /// A plan never makes room by evicting its own program, or each new shape would parse the file again.
    _program: Parsed,
}

/// Hides passwords in an error. A user may have given a camera's address in place of the path or of a name, and the
/// message may quote or escape it.
fn without_passwords(error: Error, path: &Path, options: &ModelOptions) -> Error {
    let path = (!path.exists()).then(|| path.display().to_string());
    let names = options.inputs.iter().chain(&options.outputs).flatten().chain(&options.image_inputs);
    let message = names.chain(&options.entry).chain(&path).fold(error.message().to_owned(), |message, text| {
        let shown = redact(text);
        if shown == *text {
            message
        } else {
            message.replace(text, &shown).replace(&text.escape_debug().to_string(), &shown)
        }
    });
    error.reworded(message)
}

impl Source {
    /// Opens and parses the model at `path`. If parsing is refused, `empty_caches` is asked to make room, and tells
    /// whether it could.
    pub fn open(
        path: &Path,
        options: &ModelOptions,
        ledgers: &Ledgers,
        empty_caches: impl FnOnce() -> bool,
    ) -> Result<Self> {
        let name: Arc<str> = path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into();
        let read = |workspace: &Workspace| Self::read(&name, path, options, &ledgers.host, workspace);
        let source = ledgers.with_workspace("reading", &name, empty_caches, read);
        source.map_err(|error| without_passwords(error, path, options))
    }

    fn read(
        name: &Arc<str>,
        path: &Path,
        options: &ModelOptions,
        ledger: &Ledger,
        workspace: &Workspace,
    ) -> Result<Self> {
        options.image.as_ref().map(Image::check).transpose()?;
        let files = ModelFiles::default();
        let (program, description) = CachedProgram::open(name, path, options.for_import(), &files, ledger, workspace)?;
        let parameters = &description.inputs;
        let mut images = vec![None; parameters.len()];
        for name in &options.image_inputs {
            images[find_parameter(parameters, name)?].clone_from(&options.image);
        }
        if let (Some(first), []) = (images.first_mut(), &options.image_inputs[..]) {
            first.clone_from(&options.image);
        }
        let (description, residue) = (Arc::new(description), Mutex::new(ledger.open(name, Purpose::Program)));
        let source =
            Self { name: name.clone(), description, files, parsing_bytes: workspace.peak(), images, program, residue };
        lock(&source.residue).resize(source.residue_bytes()).map_err(|over| workspace.refuse(&over))?;
        Ok(source)
    }

    pub fn parameters(&self) -> &[Parameter] {
        &self.description.inputs
    }

    pub fn operators(&self) -> Result<Vec<OperatorUse>> {
        Ok(self.program.get(&self.files, &Workspace::default())?.operators())
    }

    /// All that the source holds on the heap while its program is parsed.
    pub fn heap_bytes(&self) -> usize {
        self.program.parsed_bytes + self.residue_bytes()
    }

    /// The bytes that [`Source::evict_program`] would free now.
    pub fn program_bytes(&self) -> usize {
        self.program.evictable_bytes()
    }

    /// Drops the parsed program unless it is in use, and gives the bytes that this freed.
    pub fn evict_program(&self) -> usize {
        self.program.evict()
    }

    /// Evicts the program. The few KiB that stay keep their room under the limit.
    pub fn sleep(&self) {
        self.evict_program();
        let mut residue = lock(&self.residue);
        residue.keep_room(usize::MAX);
        residue.shrink(0);
    }

    fn residue_bytes(&self) -> usize {
        let Description { format, inputs, outputs, notes, .. } = &*self.description;
        let parameter_bytes = |parameter: &Parameter| {
            let axes = parameter.shape.iter().flatten().map(|axis| match axis {
                Dimension::Free(name) => 64 + name.len(),
                Dimension::Fixed(_) => size_of::<Dimension>(),
            });
            let text = parameter.name.len() + parameter.annotation.as_ref().map_or(0, String::len);
            size_of::<(Parameter, Option<Image>)>() + 96 + text + axes.sum::<usize>()
        };
        let text: usize = notes.iter().chain([format]).map(|text| 64 + text.len()).sum();
        MODEL_BYTES + text + inputs.iter().chain(outputs).map(parameter_bytes).sum::<usize>() + self.files.heap_bytes()
    }

    /// Whether `tensor`, given for this parameter, is a picture with no axis for the batch.
    pub fn is_one_picture(&self, parameter: usize, tensor: &Tensor) -> bool {
        self.images[parameter].is_some() && tensor.shape().len() == 3
    }

    /// What the weights hold on `device` between the load and the first plan, which settles their form.
    ///
    /// On the CPU that is the copy of the file. A GPU holds nothing yet, but the room is claimed, so that a model that
    /// cannot fit is refused when it is loaded.
    pub fn loading_bytes(&self, device: Device, precision: Precision) -> usize {
        let stored = self.description.stored_bytes as usize;
        match device {
            Device::Cpu => self.files.bytes(),
            _ if precision == Precision::F16 => stored / 2,
            _ => stored,
        }
    }

    /// Traces the program on `arguments`, without compiling the graph.
    pub fn graph(&self, arguments: &[Argument], workspace: &Workspace) -> Result<Graph> {
        let program = self.program.get(&self.files, workspace)?;
        self.trace_converting(arguments, &program, workspace).map(|(graph, _)| graph)
    }

    /// Traces the program on `arguments` and compiles the graph for `target`. The model runs on `device`, and its
    /// results go to `results`. A tensor that is on the host while the model is on a GPU is staged through the arena.
    pub fn compile(
        &self,
        arguments: &[Argument],
        device: Device,
        results: Device,
        target: &dyn Target,
        workspace: &Workspace,
    ) -> Result<Compiled> {
        let (mut inputs, mut stray) = (Vec::new(), None);
        for_each_tensor(arguments, |tensor| {
            inputs.push(InputLayout { strides: Some(tensor.strides().to_vec()), staged: tensor.device() != device });
            stray = stray.or(Some(tensor.device()).filter(|&other| other != device && other != Device::Cpu));
        });
        let stray = stray.unwrap_or(results);
        ensure!(
            stray == device || stray == Device::Cpu,
            Input,
            "a tensor is on {stray}, but the model is on {device}. Move the tensor, or load the model on {stray}"
        );
        let program = self.program.get(&self.files, workspace)?;
        let compiled = self.trace_converting(arguments, &program, workspace).and_then(|(graph, outputs)| {
            let staged_outputs = vec![results != device; graph.outputs().len()];
            let plan = lowtide_compile::compile(&graph, target, &Options { inputs, staged_outputs, guard_bytes: 0 })?;
            Ok((plan, outputs))
        });
        // The files remember what the trace read. If that does not fit, neither will the plan.
        lock(&self.residue).grow_towards(self.residue_bytes());
        workspace.check().and(compiled).map(|(plan, outputs)| Compiled { plan, outputs, _program: program })
    }
}

//! The kernels that are loaded on a GPU.
//!
//! Each kernel is a CUDA module of its own, which all its users share and which is unloaded when the last of them is
//! dropped. A kernel that is not loaded comes from the cache on disk, or else from NVRTC.

use std::collections::{HashMap, HashSet};
use std::ffi::c_int;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use lowtide_error::{ErrorKind, Result};
use lowtide_os::lock;

use crate::compiler::{Background, Compiler, Source};
use crate::context::Context;
use crate::device::Properties;
use crate::driver::{self, Driver, Handle};
use crate::owned::Owned;

/// One loaded kernel.
pub struct Module {
    /// The `CUfunction` to launch, which is valid for as long as the module lives.
    pub function: Handle,
    _module: Owned,
}

/// Loads kernels into one context, and remembers which are still in use.
pub struct Modules {
    context: Arc<Context>,
    properties: Properties,
    compiler: Arc<Compiler>,
    background: Background,
    loaded: Mutex<HashMap<Source, Weak<Module>>>,
}

impl Modules {
    /// `compiler` must compile for the architecture in `properties`.
    pub fn new(context: &Arc<Context>, properties: Properties, compiler: Compiler) -> Self {
        Self {
            context: Arc::clone(context),
            properties,
            compiler: Arc::new(compiler),
            background: Background::default(),
            loaded: Mutex::default(),
        }
    }

    /// Gives a loaded module for each source, compiling those that are neither loaded nor cached.
    pub fn get<'a>(&self, sources: HashSet<&'a Source>) -> Result<HashMap<&'a Source, Arc<Module>>> {
        // This comes before the lock because it fails in a forked child, where another thread may have left the lock
        // taken.
        let _current = self.context.enter()?;
        let (mut modules, mut missing) = (HashMap::new(), Vec::new());
        for source in sources {
            let in_use = self.loaded().get(source).and_then(Weak::upgrade);
            // Cached code that the driver rejects is compiled again.
            match in_use.map(Ok).or_else(|| Some(self.load(&self.compiler.cached(source)?))) {
                Some(Ok(module)) => drop(modules.insert(source, module)),
                Some(Err(error)) if error.kind() == ErrorKind::MemoryLimit => return Err(error),
                _ => missing.push(source),
            }
        }
        if !missing.is_empty() {
            let (compiler, sources) =
                (Arc::clone(&self.compiler), missing.iter().copied().cloned().collect::<Vec<_>>());
            let codes = self.background.run(move |is_abandoned| compiler.compile(&sources, is_abandoned))?;
            for (source, code) in missing.iter().zip(codes) {
                modules.insert(source, self.load(&code)?);
            }
        }
        let mut loaded = self.loaded();
        loaded.retain(|_, module| module.strong_count() > 0);
        loaded.extend(modules.iter().map(|(&source, module)| (source.clone(), Arc::downgrade(module))));
        Ok(modules)
    }

    /// Locks the table. Callers never compile under the lock, so that one lane's new model does not delay the others.
    fn loaded(&self) -> MutexGuard<'_, HashMap<Source, Weak<Module>>> {
        lock(&self.loaded)
    }

    fn load(&self, code: &[u8]) -> Result<Arc<Module>> {
        let (current, mut function) = (self.context.enter()?, Handle::NULL);
        // SAFETY: `code` is a whole cubin, from NVRTC or checked against its checksum. `cuModuleUnload` is the module's
        // destructor, and `Module` keeps the module alive with its function.
        unsafe {
            let module =
                Owned::new(&self.context, |d, module| d.load_module(module, code.as_ptr()), Driver::unload_module)?;
            current.module_function(&mut function, module.raw(), c"run".as_ptr())?;
            let shared_bytes = self.properties.shared_bytes as c_int;
            current.set_function_attribute(function, driver::FUNCTION_MAX_DYNAMIC_SHARED_BYTES, shared_bytes)?;
            // From sm_90 on, consecutive kernels overlap. They can share a multiprocessor only if they divide its
            // memory between L1 cache and shared memory in the same way, so every kernel asks for the same division.
            if self.properties.architecture >= 90 {
                current.set_function_attribute(function, driver::FUNCTION_SHARED_PERCENT, 100)?;
            }
            Ok(Arc::new(Module { function, _module: module }))
        }
    }
}

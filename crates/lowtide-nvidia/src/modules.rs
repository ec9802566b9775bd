//! The kernels that are loaded on the GPU. Each stays for as long as an executable uses it.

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

pub struct Module {
    pub function: Handle,
    _module: Owned,
}

pub struct Modules {
    context: Arc<Context>,
    properties: Properties,
    compiler: Arc<Compiler>,
    background: Background,
    loaded: Mutex<HashMap<Source, Weak<Module>>>,
}

impl Modules {
    pub fn new(context: &Arc<Context>, properties: Properties, compiler: Compiler) -> Self {
        Self {
            context: Arc::clone(context),
            properties,
            compiler: Arc::new(compiler),
            background: Background::default(),
            loaded: Mutex::default(),
        }
    }

    /// A module for each of the sources: one in use, or from the cache, or else newly compiled.
    pub fn get<'a>(&self, sources: HashSet<&'a Source>) -> Result<HashMap<&'a Source, Arc<Module>>> {
        // Before the lock, which a forked child may have inherited shut.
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

    /// Never held while compiling, so that one lane's new model does not hold up the others.
    fn loaded(&self) -> MutexGuard<'_, HashMap<Source, Weak<Module>>> {
        lock(&self.loaded)
    }

    fn load(&self, code: &[u8]) -> Result<Arc<Module>> {
        let (current, mut function) = (self.context.enter()?, Handle::NULL);
        // SAFETY: the code is NVRTC's whole output, and the function is used only while the module lives.
        unsafe {
            let module =
                Owned::new(&self.context, |d, module| d.load_module(module, code.as_ptr()), Driver::unload_module)?;
            current.module_function(&mut function, module.raw(), c"run".as_ptr())?;
            let shared_bytes = self.properties.shared_bytes as c_int;
            current.set_function_attribute(function, driver::FUNCTION_MAX_DYNAMIC_SHARED_BYTES, shared_bytes)?;
            // Kernels overlap on a multiprocessor only if they divide its cache and shared memory alike.
            if self.properties.architecture >= 90 {
                current.set_function_attribute(function, driver::FUNCTION_SHARED_PERCENT, 100)?;
            }
            Ok(Arc::new(Module { function, _module: module }))
        }
    }
}

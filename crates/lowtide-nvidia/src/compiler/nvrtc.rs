//! NVRTC, NVIDIA's compiler as a library. It needs no GPU, and is unloaded on drop.

use std::ffi::{CString, c_char, c_int};
use std::path::{Path, PathBuf};

use libloading::Library;
use lowtide_error::{Error, Result, ensure, error};

use super::find::entries_starting;
use crate::driver::{Handle, symbol};

type Strings = *const *const c_char;
type Measure = unsafe extern "C" fn(Handle, &mut usize) -> c_int;
type Fetch = unsafe extern "C" fn(Handle, *mut u8) -> c_int;

pub struct Nvrtc {
    create: unsafe extern "C" fn(&mut Handle, *const c_char, *const c_char, c_int, Strings, Strings) -> c_int,
    compile: unsafe extern "C" fn(Handle, c_int, Strings) -> c_int,
    destroy: unsafe extern "C" fn(&mut Handle) -> c_int,
    log: (Measure, Fetch),
    code: (Measure, Fetch),
    architecture: usize,
    version: (c_int, c_int),
    _library: Library,
    _builtins: Vec<Library>,
}

/// Goes through the libraries that may be NVRTC, and remembers why each was passed over.
pub struct Search {
    candidates: std::vec::IntoIter<PathBuf>,
    architecture: usize,
    cuda_major: c_int,
    latest: PathBuf,
    passed_over: String,
}

impl Search {
    pub fn new(candidates: Vec<PathBuf>, architecture: usize, cuda_major: c_int) -> Self {
        let (latest, passed_over) = Default::default();
        Self { candidates: candidates.into_iter(), architecture, cuda_major, latest, passed_over }
    }

    /// The next that knows the card's architecture, and whose code the driver runs.
    pub fn next_usable(&mut self) -> Result<Nvrtc> {
        for path in self.candidates.by_ref() {
            self.latest = path;
            match Nvrtc::open(&self.latest, self.architecture, self.cuda_major) {
                Ok(nvrtc) => return Ok(nvrtc),
                Err(Some(reason)) => self.passed_over += &format!("; {} {reason}", self.latest.display()),
                Err(None) => {}
            }
        }
        let package = if self.cuda_major >= 13 { "\"nvidia-cuda-nvrtc>=13,<14\"" } else { "nvidia-cuda-nvrtc-cu12" };
        let remedy = format!(
            "Install it with `pip install {package}` or with the CUDA toolkit, or set LOWTIDE_NVRTC to the folder that \
             holds libnvrtc.so"
        );
        Err(error!(Device, "no usable NVRTC was found to compile the GPU's kernels{}", self.passed_over)
            .with_remedy(remedy))
    }

    /// Notes why the one that was last given did not do.
    pub fn pass_over(&mut self, failure: &Error) {
        self.passed_over += &format!("; {} was tried ({failure})", self.latest.display());
    }
}

impl Nvrtc {
    /// Fails with the reason, or with none if there is no such library.
    fn open(path: &Path, architecture: usize, cuda_major: c_int) -> Result<Self, Option<String>> {
        // SAFETY: NVRTC's initialisers have no preconditions. The types are those of `nvrtc.h`, the list of
        // architectures has the length that NVRTC gave, and the table keeps the library loaded.
        unsafe {
            let library =
                Library::new(path).map_err(|cause| path.is_absolute().then(|| format!("does not load ({cause})")))?;
            macro_rules! function {
                ($name:literal) => {
                    symbol(&library, $name).ok_or(format!("lacks {}", $name))?
                };
            }
            let version: unsafe extern "C" fn(&mut c_int, &mut c_int) -> c_int = function!("nvrtcVersion");
            let count_architectures: unsafe extern "C" fn(&mut c_int) -> c_int = function!("nvrtcGetNumSupportedArchs");
            let list_architectures: unsafe extern "C" fn(*mut c_int) -> c_int = function!("nvrtcGetSupportedArchs");
            let (mut major, mut minor, mut count) = (0, 0, 0);
            version(&mut major, &mut minor);
            count_architectures(&mut count);
            let mut architectures = vec![0; count as usize];
            list_architectures(architectures.as_mut_ptr());
            if !(12..=cuda_major).contains(&major) {
                return Err(Some(format!("is for CUDA {major}, and the driver for CUDA {cuda_major}")));
            }
            if !architectures.contains(&(architecture as c_int)) {
                return Err(Some(format!("cannot compile for sm_{architecture}")));
            }
            // NVRTC asks the loader for its other half by name, which finds it in a wheel only if it is already loaded.
            let builtins =
                path.parent().map(|folder| entries_starting(folder, &format!("libnvrtc-builtins.so.{major}.{minor}")));
            Ok(Self {
                create: function!("nvrtcCreateProgram"),
                compile: function!("nvrtcCompileProgram"),
                destroy: function!("nvrtcDestroyProgram"),
                log: (function!("nvrtcGetProgramLogSize"), function!("nvrtcGetProgramLog")),
                code: (function!("nvrtcGetCUBINSize"), function!("nvrtcGetCUBIN")),
                architecture,
                version: (major, minor),
                _builtins: builtins.iter().flatten().filter_map(|path| Library::new(path).ok()).collect(),
                _library: library,
            })
        }
    }

    /// Gives the machine code and the compiler's warnings. `headers` are names with their texts.
    pub fn compile(&self, text: &str, headers: &[(&str, &str)], options: &[&str]) -> Result<(Vec<u8>, String)> {
        // The suffix admits the instructions that only this architecture has.
        let suffix = if self.architecture == 90 { "a" } else { "" };
        let architecture = format!("--gpu-architecture=sm_{}{suffix}", self.architecture);
        // Otherwise it keeps a second cache, and starts the driver for that.
        let no_cache = (self.version >= (12, 9)).then_some("--no-cache");
        let options = CStrings::new(options.iter().copied().chain([architecture.as_str()]).chain(no_cache));
        let (names, texts) =
            (CStrings::new(headers.iter().map(|file| file.0)), CStrings::new(headers.iter().map(|file| file.1)));
        let (text, mut program) = (CStrings::new([text]), Handle::NULL);
        // SAFETY: the strings outlive the calls, each buffer has the size that NVRTC asked for, and the program is
        // destroyed once, last.
        unsafe {
            let (name, count) = (c"kernel".as_ptr(), headers.len() as c_int);
            let status = (self.create)(
                &mut program,
                text.pointers[0],
                name,
                count,
                texts.pointers.as_ptr(),
                names.pointers.as_ptr(),
            );
            ensure!(status == 0, Device, "NVRTC failed to start, with error {status}");
            let status = (self.compile)(program, options.pointers.len() as c_int, options.pointers.as_ptr());
            let [log, code] = [self.log, self.code].map(|(measure, fetch)| {
                let mut size = 0;
                let mut bytes = if measure(program, &mut size) == 0 { vec![0; size] } else { Vec::new() };
                if !bytes.is_empty() && fetch(program, bytes.as_mut_ptr()) != 0 {
                    bytes.clear();
                }
                bytes
            });
            (self.destroy)(&mut program);
            let log = String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n']).to_owned();
            let (major, minor) = self.version;
            ensure!(status == 0 && !code.is_empty(), Device, "NVRTC {major}.{minor} failed with error {status}: {log}");
            Ok((code, log))
        }
    }
}

/// An array of C strings.
struct CStrings {
    pointers: Vec<*const c_char>,
    _strings: Vec<CString>,
}

impl CStrings {
    fn new<'a>(strings: impl IntoIterator<Item = &'a str>) -> Self {
        let strings: Vec<_> = strings.into_iter().map(|string| CString::new(string).unwrap_or_default()).collect();
        Self { pointers: strings.iter().map(|string| string.as_ptr()).collect(), _strings: strings }
    }
}

//! NVRTC, NVIDIA's CUDA compiler as a library: its table of functions, and the search for a release that suits.
//!
//! It needs no GPU. It is large, so it is unloaded as soon as the compilations are done.

use std::ffi::{CString, c_char, c_int};
use std::path::{Path, PathBuf};

use libloading::Library;
use lowtide_error::{Error, Result, ensure, error};

use super::find::entries_starting;
use crate::driver::{Handle, symbol};

type Strings = *const *const c_char;
/// A function that gives the size of one of a program's outputs.
type Measure = unsafe extern "C" fn(Handle, &mut usize) -> c_int;
/// A function that copies that output into a buffer.
type Fetch = unsafe extern "C" fn(Handle, *mut u8) -> c_int;

/// A loaded NVRTC, set to compile for one architecture. Dropping it unloads the library.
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

/// Goes through the libraries that may be NVRTC, and remembers why each was rejected, for the error message.
pub struct Search {
    candidates: std::vec::IntoIter<PathBuf>,
    architecture: usize,
    cuda_major: c_int,
    latest: PathBuf,
    rejections: String,
}

impl Search {
    pub fn new(candidates: Vec<PathBuf>, architecture: usize, cuda_major: c_int) -> Self {
        let (latest, rejections) = Default::default();
        Self { candidates: candidates.into_iter(), architecture, cuda_major, latest, rejections }
    }

    /// Loads the next library that supports the GPU's architecture and is not newer than the driver.
    pub fn next_usable(&mut self) -> Result<Nvrtc> {
        for path in self.candidates.by_ref() {
            self.latest = path;
            match Nvrtc::open(&self.latest, self.architecture, self.cuda_major) {
                Ok(nvrtc) => return Ok(nvrtc),
                Err(Some(reason)) => self.rejections += &format!("; {} {reason}", self.latest.display()),
                Err(None) => {}
            }
        }
        let package = if self.cuda_major >= 13 { "\"nvidia-cuda-nvrtc>=13,<14\"" } else { "nvidia-cuda-nvrtc-cu12" };
        let remedy = format!(
            "Install it with `pip install {package}` or with the CUDA toolkit, or set LOWTIDE_NVRTC to the folder that \
             holds libnvrtc.so"
        );
        Err(error!(Device, "no usable NVRTC was found to compile the GPU's kernels{}", self.rejections)
            .with_remedy(remedy))
    }

    /// Records why the library that [`Search::next_usable`] last gave was rejected.
    pub fn reject(&mut self, failure: &Error) {
        self.rejections += &format!("; {} was tried ({failure})", self.latest.display());
    }
}

impl Nvrtc {
    /// Loads one library. The error is the reason for rejecting it, or `None` if the loader found no such library.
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
            // NVRTC loads `libnvrtc-builtins` by name. A wheel's folder is not on the loader's path, so the loader
            // finds that library only if it has already been loaded.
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

    /// Compiles `text`, and gives the machine code and the warnings. `headers` has the name and the text of each file
    /// that may be included.
    pub fn compile(&self, text: &str, headers: &[(&str, &str)], options: &[&str]) -> Result<(Vec<u8>, String)> {
        // The target sm_90a enables `wgmma` and the other instructions that only this architecture has.
        let suffix = if self.architecture == 90 { "a" } else { "" };
        let architecture = format!("--gpu-architecture=sm_{}{suffix}", self.architecture);
        // From 12.9 on, NVRTC has a cache of its own, and initialises the CUDA driver in order to use it.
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

/// An array of pointers to C strings, with the strings that they point to.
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

//! Finds and loads libavcodec at run time, so that one binary works with and without FFmpeg.
//!
//! FFmpeg's structures change between versions, so nearly everything goes through functions and named options. The
//! exceptions are the few fields of a packet and a frame that are declared here, whose positions are checked when the
//! library is loaded, and the callback that [`super::newest`] installs.

use std::ffi::{OsStr, c_char, c_int, c_uint, c_void};
use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use lowtide_error::{Result, bail, error};
use lowtide_os::lock;

/// The major versions of libavcodec in FFmpeg 4 to 8.
const VERSIONS: std::ops::RangeInclusive<u32> = 58..=62;
const VARIABLE: &str = "LOWTIDE_LIBAVCODEC";
const REMEDY: &str = "Install FFmpeg 4 to 8 (apt install ffmpeg) or, for Python, lowtide[video]; or set \
                      LOWTIDE_LIBAVCODEC to the library or its folder";
const NO_TIME: i64 = i64::MIN;

/// The first fields of `AVPacket`, which are the same in every supported version.
#[repr(C)]
pub(super) struct Packet {
    buffer: *mut c_void,
    pub time: i64,
    decode_time: i64,
    pub data: *const u8,
    pub size: c_int,
}

/// The first fields of `AVFrame`, which are the same in every supported version.
#[repr(C)]
pub(super) struct Frame {
    pub planes: [*const u8; 8],
    pub strides: [c_int; 8],
    extended_planes: *mut c_void,
    pub width: c_int,
    pub height: c_int,
    samples: c_int,
    pub format: c_int,
    kind_and_aspect_ratio: [c_int; 4],
    pub time: i64,
}

/// The byte offsets of the `AVFrame` fields whose positions differ between versions.
#[derive(Clone, Copy)]
pub(super) struct Offsets {
    pub flags: usize,
    pub decode_error_flags: usize,
    best_effort_timestamp: usize,
}

impl Offsets {
    fn of(version: u32) -> Self {
        let (flags, best_effort_timestamp, decode_error_flags) = match version {
            ..=58 => (380, 408, 440),
            59 | 60 => (316, 344, 376),
            61 => (292, 320, 344),
            62.. => (276, 304, 320),
        };
        Self { flags, decode_error_flags, best_effort_timestamp }
    }
}

/// Declares `Library` with one function pointer for each signature, and the code that looks them all up.
macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)+) => {
        pub(super) struct Library {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)+
            pub offsets: Offsets,
            pub is_known_version: bool,
        }

        impl Library {
            /// Looks up every function. Those of libavutil are found through libavcodec, which depends on it.
            fn bind(library: &libloading::Library) -> Result<Self, libloading::Error> {
                // SAFETY: the signatures below match FFmpeg's headers in every accepted version. The library is never
                // unloaded, so the pointers stay valid.
                Ok(unsafe {
                    Self {
                        $($name: *library.get(stringify!($name).as_bytes())?,)+
                        offsets: Offsets::of(0),
                        is_known_version: false,
                    }
                })
            }
        }
    };
}

functions! {
    avcodec_version() -> c_uint;
    avcodec_find_decoder_by_name(*const c_char) -> *const c_void;
    avcodec_alloc_context3(*const c_void) -> *mut c_void;
    avcodec_open2(*mut c_void, *const c_void, *mut c_void) -> c_int;
    avcodec_free_context(*mut *mut c_void);
    avcodec_send_packet(*mut c_void, *const Packet) -> c_int;
    avcodec_receive_frame(*mut c_void, *mut Frame) -> c_int;
    avcodec_flush_buffers(*mut c_void);
    avcodec_default_get_buffer2(*mut c_void, *mut Frame, c_int) -> c_int;
    av_packet_alloc() -> *mut Packet;
    av_packet_free(*mut *mut Packet);
    av_frame_alloc() -> *mut Frame;
    av_frame_ref(*mut Frame, *const Frame) -> c_int;
    av_frame_unref(*mut Frame);
    av_frame_free(*mut *mut Frame);
    av_opt_set(*mut c_void, *const c_char, *const c_char, c_int) -> c_int;
    av_get_pix_fmt_name(c_int) -> *const c_char;
}

impl Library {
    /// Loads the library that `LOWTIDE_LIBAVCODEC` names, or else one in `folders`, or else the system's newest.
    pub fn find(folders: &[PathBuf]) -> Result<&'static Self> {
        if let Some(named) = std::env::var_os(VARIABLE).filter(|named| !named.is_empty()).map(PathBuf::from) {
            let path = in_folder(&named).unwrap_or(named);
            return Self::load(&path)
                .map_err(|cause| error!(Feed, "{VARIABLE} names no libavcodec that can be used: {cause}. {REMEDY}"));
        }
        let (given, mut cause) = (folders.iter().filter_map(|folder| in_folder(folder)), String::new());
        for path in given.chain(VERSIONS.rev().map(|version| format!("libavcodec.so.{version}").into())) {
            match Self::load(&path) {
                Ok(library) => return Ok(library),
                Err(error) if cause.is_empty() && !error.starts_with("libavcodec.so") => cause = format!(" ({error})"),
                Err(_) => {}
            }
        }
        bail!(Feed, "decoding on the CPU needs FFmpeg's libavcodec, which was not found{cause}. {REMEDY}")
    }

    /// Loads the library at `path` once. It is never unloaded, because some of its dependencies cannot be unloaded
    /// safely.
    fn load(path: &Path) -> Result<&'static Self, String> {
        static LOADED: Mutex<Vec<(PathBuf, &Library)>> = Mutex::new(Vec::new());
        let mut loaded = lock(&LOADED);
        if let Some((_, library)) = loaded.iter().find(|(known, _)| known == path) {
            return Ok(library);
        }
        let mut library =
            Self::bind(&*open_with_neighbours(path, &mut Vec::new())?).map_err(|cause| cause.to_string())?;
        // SAFETY: `avcodec_version` takes no arguments and only returns a constant.
        let version = unsafe { (library.avcodec_version)() } >> 16;
        (library.offsets, library.is_known_version) = (Offsets::of(version), VERSIONS.contains(&version));
        if version < *VERSIONS.start() || !library.has_known_layout() {
            return Err(format!("{} is version {version}, which lowtide does not know", path.display()));
        }
        let library = Box::leak(Box::new(library));
        loaded.push((path.to_owned(), library));
        Ok(library)
    }

    /// Checks the declared layouts by looking for the default values in a new packet and frame. A version that is newer
    /// than lowtide knows may pass too.
    fn has_known_layout(&self) -> bool {
        // SAFETY: the library allocates and frees both structures. They are checked for null before they are read, and
        // every offset is within the size that they have in any version.
        unsafe {
            let (mut packet, mut frame) = ((self.av_packet_alloc)(), (self.av_frame_alloc)());
            let is_known = packet.as_ref().is_some_and(|packet| [packet.time, packet.decode_time] == [NO_TIME; 2])
                && frame.as_ref().is_some_and(|frame| frame.format == -1 && frame.time == NO_TIME)
                && frame.byte_add(self.offsets.best_effort_timestamp).cast::<i64>().read() == NO_TIME;
            (self.av_packet_free)(&mut packet);
            (self.av_frame_free)(&mut frame);
            is_known
        }
    }
}

/// Opens a shared library whose dependencies may lie in the same folder.
///
/// The libraries in older wheels have no run path that says so. Whichever dependency the loader reports as missing is
/// therefore loaded first, and then the library is tried again.
fn open_with_neighbours(path: &Path, tried: &mut Vec<PathBuf>) -> Result<ManuallyDrop<libloading::Library>, String> {
    loop {
        // SAFETY: loading runs the initialisers of FFmpeg and its dependencies, which have no preconditions.
        // `ManuallyDrop` ensures that their finalisers are not run by unloading.
        let cause = match unsafe { libloading::Library::new(path) } {
            Ok(library) => return Ok(ManuallyDrop::new(library)),
            Err(cause) => cause.to_string(),
        };
        let missing = path.with_file_name(cause.split(':').next().unwrap_or_default());
        // A bare file name has no folder, and its dependencies must not be loaded from the working directory.
        if path.parent() == Some(Path::new("")) || missing == path || tried.contains(&missing) || !missing.is_file() {
            return Err(cause);
        }
        tried.push(missing.clone());
        open_with_neighbours(&missing, tried)?;
    }
}

/// Finds libavcodec in a folder. Wheels put a hash in its name, as in `libavcodec-1a2b3c4d.so.61.19.100`.
fn in_folder(folder: &Path) -> Option<PathBuf> {
    let is_libavcodec =
        |name: &OsStr| name.to_str().is_some_and(|name| name.starts_with("libavcodec") && name.contains(".so"));
    let paths = std::fs::read_dir(folder).ok()?.flatten().map(|entry| entry.path());
    paths.filter(|path| path.file_name().is_some_and(is_libavcodec)).max()
}

//! The driver's video library (libnvcuvid), which controls the NVDEC hardware decoder, as a table of fallible
//! functions.
//!
//! It reports errors with the CUDA driver's codes and has the same trouble with forks, so each call goes through the
//! [`Driver`].

mod types;

use std::ffi::{c_int, c_uint};
use std::sync::OnceLock;

use libloading::Library;
use lowtide_error::{Result, error};

use crate::driver::{Driver, Handle, Status, symbol};
pub use types::*;

const LIBRARY: &str = "libnvcuvid.so.1";
const INSTALL: &str = "It is part of NVIDIA's driver (Debian's libnvcuvid1, Ubuntu's libnvidia-decode). In a container, \
                       add `video` to NVIDIA_DRIVER_CAPABILITIES. Or decode on the CPU";

/// Declares `Cuvid` with one method for each line of the form `method = cuvidFunction(arguments);`.
macro_rules! functions {
    ($($method:ident = $symbol:ident($($argument:ident: $ty:ty),*);)*) => {
        /// The loaded library. Loading fails unless it has every function.
        pub struct Cuvid {
            $($method: unsafe extern "C" fn($($ty),*) -> Status,)*
            _library: Library,
        }

        impl Cuvid {
            fn bind(library: Library) -> Result<Self> {
                let lacks = |name| error!(Device, "NVIDIA's video library lacks {name}").with_remedy(INSTALL);
                Ok(Self {
                    // SAFETY: the types are those of NVIDIA's headers, and the table keeps the library loaded.
                    $($method: unsafe { symbol(&library, stringify!($symbol)) }.ok_or_else(|| lacks(stringify!($symbol)))?,)*
                    _library: library,
                })
            }

            $(
                /// Calls the library's function that the table maps this name to.
                ///
                /// # Safety
                /// The arguments must meet that function's contract in NVIDIA's Video Codec SDK.
                pub unsafe fn $method(&self, driver: &Driver, $($argument: $ty),*) -> Result<()> {
                    // SAFETY: the symbol has this signature, and the library is never unloaded. The caller vouches for
                    // the handles and pointers.
                    driver.invoke(stringify!($symbol), || Some(unsafe { (self.$method)($($argument),*) }))
                }
            )*
        }
    };
}

functions! {
    create_parser = cuvidCreateVideoParser(parser: &mut Handle, settings: &mut ParserSettings);
    parse = cuvidParseVideoData(parser: Handle, packet: &mut Packet);
    destroy_parser = cuvidDestroyVideoParser(parser: Handle);

    capabilities = cuvidGetDecoderCaps(capabilities: &mut Capabilities);
    create_decoder = cuvidCreateDecoder(decoder: &mut Handle, settings: &mut DecoderSettings);
    destroy_decoder = cuvidDestroyDecoder(decoder: Handle);
    decode = cuvidDecodePicture(decoder: Handle, picture: *mut CodedPicture);
    status = cuvidGetDecodeStatus(decoder: Handle, surface: c_int, status: &mut DecodeStatus);
    map = cuvidMapVideoFrame64(
        decoder: Handle, surface: c_int, address: &mut usize, pitch: &mut c_uint, settings: &mut MapSettings
    );
    unmap = cuvidUnmapVideoFrame64(decoder: Handle, address: usize);
}

impl Cuvid {
    /// Loads the library on first use. Like the driver, it is never unloaded.
    pub fn get() -> Result<&'static Self> {
        static CUVID: OnceLock<Cuvid> = OnceLock::new();
        match CUVID.get() {
            Some(cuvid) => Ok(cuvid),
            None => Self::load(LIBRARY).map(|cuvid| CUVID.get_or_init(|| cuvid)),
        }
    }

    fn load(name: &str) -> Result<Self> {
        // SAFETY: the library's initialisers have no preconditions.
        let library = unsafe { Library::new(name) }
            .map_err(|cause| error!(Device, "NVIDIA's video library was not found ({cause})").with_remedy(INSTALL))?;
        Self::bind(library)
    }
}

#[cfg(test)]
mod tests {
    use super::Cuvid;

    #[test]
    fn a_missing_or_wrong_library_says_what_to_install() {
        for (name, cause) in
            [("libnvcuvid-absent.so.1", "was not found"), ("libm.so.6", "lacks cuvidCreateVideoParser")]
        {
            let error = Cuvid::load(name).err().unwrap();
            assert!(
                error.message().contains(cause) && error.message().contains("NVIDIA_DRIVER_CAPABILITIES"),
                "{error}"
            );
        }
    }
}

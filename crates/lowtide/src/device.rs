//! Where tensors live and models run.

use std::fmt;
use std::str::FromStr;

#[cfg(feature = "cuda")]
pub(crate) use lowtide_cuda::copy_to_host;
#[cfg(feature = "cuda")]
use lowtide_cuda::device_of_pointer;
use lowtide_error::{Error, Result, error, redact};

/// The processor that holds a tensor or runs a model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// The host's processor and memory.
    #[default]
    Cpu,
    /// The NVIDIA GPU with this ordinal.
    Cuda(usize),
}

impl Device {
    /// The GPU that holds `bytes` bytes at `address`. Fails if they are not GPU memory.
    pub fn of_cuda_pointer(address: usize, bytes: usize) -> Result<Self> {
        device_of_pointer(address, bytes).map(Self::Cuda)
    }

    /// The GPU's ordinal, or that of the first GPU for the CPU.
    pub(crate) fn ordinal(self) -> usize {
        if let Self::Cuda(ordinal) = self { ordinal } else { 0 }
    }
}

#[cfg(not(feature = "cuda"))]
pub(crate) fn built_without_cuda() -> Error {
    error!(Device, "this build of lowtide has no GPU support. Turn on its `cuda` feature, or use the CPU")
}

#[cfg(not(feature = "cuda"))]
fn device_of_pointer(_address: usize, _bytes: usize) -> Result<usize> {
    Err(built_without_cuda())
}

#[cfg(not(feature = "cuda"))]
pub(crate) fn copy_to_host(_ordinal: usize, _address: usize, _stream: Option<usize>, _buffer: &mut [u8]) -> Result<()> {
    Err(built_without_cuda())
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}

/// Parses `cpu`, `cuda` and `cuda:1`. `gpu` is another word for `cuda`.
impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.trim().to_ascii_lowercase();
        let (kind, ordinal) = lower.split_once(':').unwrap_or((&lower, "0"));
        match (kind, ordinal.parse::<u16>()) {
            ("cpu", Ok(0)) => Ok(Self::Cpu),
            ("cuda" | "gpu", Ok(ordinal)) => Ok(Self::Cuda(ordinal.into())),
            _ => Err(error!(Input, "{:?} is not a device. Use cpu, cuda or cuda:N", redact(text))),
        }
    }
}

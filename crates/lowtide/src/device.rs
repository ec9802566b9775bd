//! Where tensors live and models run.

use std::fmt;
use std::str::FromStr;

use lowtide_error::{Error, Result, error};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    #[default]
    Cpu,
    /// The NVIDIA GPU with this ordinal.
    Cuda(usize),
}

impl Device {
    /// The GPU that holds `bytes` bytes at `address`. Fails if they are not GPU memory.
    pub fn of_cuda_pointer(address: usize, bytes: usize) -> Result<Self> {
        lowtide_cuda::device_of_pointer(address, bytes).map(Self::Cuda)
    }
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
            _ => Err(error!(Input, "{:?} is not a device. Use cpu, cuda or cuda:N", crate::redact(text))),
        }
    }
}

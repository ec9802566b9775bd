//! Devices and precision
//!
//! These are the C codes for `Device` and `Precision`, with their conversions in both directions.

use lowtide::{Device, Precision};
use lowtide_error::{Result, bail, error};

use crate::error::{Status, with_result};
use crate::pointer::{Out, Text, size};

/// A kind of device.
pub type lowtide_device_kind = i32;
pub const LOWTIDE_DEVICE_CPU: lowtide_device_kind = 0;
pub const LOWTIDE_DEVICE_CUDA: lowtide_device_kind = 1;

/// The CPU, or one GPU.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct lowtide_device {
    pub kind: lowtide_device_kind,
    /// The GPU's number, as CUDA counts them. It is 0 for the CPU.
    pub index: i32,
}

/// Parses "cpu", "cuda" or "cuda:1".
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_device_parse(name: Text, device: Out<lowtide_device>) -> Status {
    with_result(device, || name.get("the device's name")?.parse::<Device>().map(lowtide_device::from))
}

/// The arithmetic of convolutions and matrix products.
pub type lowtide_precision = i32;
/// The default is f32 on the CPU, which has no other precision, and tf32 on a GPU that supports it.
pub const LOWTIDE_PRECISION_DEFAULT: lowtide_precision = 0;
pub const LOWTIDE_PRECISION_F32: lowtide_precision = 1;
pub const LOWTIDE_PRECISION_TF32: lowtide_precision = 2;
pub const LOWTIDE_PRECISION_F16: lowtide_precision = 3;

impl From<Device> for lowtide_device {
    fn from(device: Device) -> Self {
        match device {
            Device::Cuda(index) => Self { kind: LOWTIDE_DEVICE_CUDA, index: index as i32 },
            _ => Self::default(),
        }
    }
}

impl lowtide_device {
    pub(crate) fn read(self) -> Result<Device> {
        match (self.kind, size(self.index.into(), "a device's index")?) {
            (LOWTIDE_DEVICE_CPU, 0) => Ok(Device::Cpu),
            (LOWTIDE_DEVICE_CPU, index) => bail!(Input, "the CPU's index is 0, not {index}"),
            (LOWTIDE_DEVICE_CUDA, index) => Ok(Device::Cuda(index)),
            (other, _) => bail!(Input, "{other} is not a lowtide_device_kind"),
        }
    }
}

pub(crate) fn precision_code(precision: Precision) -> lowtide_precision {
    match precision {
        Precision::F32 => LOWTIDE_PRECISION_F32,
        Precision::Tf32 => LOWTIDE_PRECISION_TF32,
        Precision::F16 => LOWTIDE_PRECISION_F16,
    }
}

pub(crate) fn read_precision(code: lowtide_precision) -> Result<Option<Precision>> {
    let named = [Precision::F32, Precision::Tf32, Precision::F16].into_iter().find(|&it| precision_code(it) == code);
    (code != LOWTIDE_PRECISION_DEFAULT)
        .then(|| named.ok_or_else(|| error!(Input, "{code} is not a lowtide_precision")))
        .transpose()
}

//! One picture of a feed.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use lowtide_error::Result;
use lowtide_ir::{DType, Pixels};
use lowtide_video::{Label, Lease};

use crate::device::Device;
use crate::tensor::Tensor;

/// A place in its feed's ring, which nothing overwrites until this is dropped. It stays valid after the feed and the
/// runtime are closed.
pub struct Frame {
    tensor: Tensor<'static>,
    lease: Arc<Lease>,
    label: Label,
}

pub(super) fn leased(lease: &Arc<Lease>, shape: &[usize], pixels: Pixels, device: Device) -> Result<Tensor<'static>> {
    Ok(Tensor::owning(lease.memory().address(), DType::U8, shape, device, Box::new(lease.clone()))?.with_pixels(pixels))
}

impl Frame {
    pub(super) fn new(lowtide_video::Frame { lease, label }: lowtide_video::Frame, device: Device) -> Result<Self> {
        let lease = Arc::new(lease);
        Ok(Self { tensor: leased(&lease, &label.shape(), label.pixels, device)?, lease, label })
    }

    /// `[H, W, 3]` bytes on the runtime's device, as a model with an [`Image`](crate::Image) takes them. It
    /// knows the feed's [pixels](Tensor::pixels).
    pub fn tensor(&self) -> &Tensor<'static> {
        &self.tensor
    }

    /// The tensor holds the frame's place in the ring until it is dropped.
    pub fn into_tensor(self) -> Tensor<'static> {
        self.tensor
    }

    /// From 0. A gap is the frames that a live feed dropped.
    pub fn number(&self) -> u64 {
        self.label.number
    }

    /// Since the feed's first frame, by the stream's clock. It never runs backwards.
    pub fn time(&self) -> Duration {
        self.label.time
    }

    /// Says that its address goes to another GPU library, whose queued work must finish before the place is reused.
    pub fn mark_shared(&self) {
        self.lease.mark_shared();
    }
}

impl fmt::Debug for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Frame({} at {:?}, {:?})", self.number(), self.time(), self.tensor)
    }
}

//! One picture of a feed, lent from the feed's ring.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use lowtide_error::Result;
use lowtide_ir::{DType, Pixels};
use lowtide_video::{Label, Lease};

use crate::device::Device;
use crate::tensor::Tensor;

/// A picture in its feed's ring. Nothing overwrites it until it is dropped, and it stays valid after the feed and the
/// runtime are closed.
pub struct Frame {
    tensor: Tensor<'static>,
    lease: Arc<Lease>,
    label: Label,
}

/// A tensor over a slot of a ring, which holds the slot for as long as it lives.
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

    /// Gives the frame's tensor, which holds the frame's place in the ring until it is dropped.
    pub fn into_tensor(self) -> Tensor<'static> {
        self.tensor
    }

    /// The frame's number, counted from 0. A gap in the numbers shows frames that a live feed dropped.
    pub fn number(&self) -> u64 {
        self.label.number
    }

    /// The time since the feed's first frame, by the stream's clock. It never runs backwards.
    pub fn time(&self) -> Duration {
        self.label.time
    }

    /// Notes that the frame's address is going to another GPU library. The work that this library queues must then
    /// finish before the frame's place is reused.
    pub fn mark_shared(&self) {
        self.lease.mark_shared();
    }
}

impl fmt::Debug for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Frame({} at {:?}, {:?})", self.number(), self.time(), self.tensor)
    }
}

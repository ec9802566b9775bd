//! Tensors that go into and come out of models.
//!
//! A tensor is a description (type, shape, strides and device) of memory that it may or may not own. The description is
//! stored inline, so wrapping the caller's memory for a call allocates nothing.

use std::any::Any;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;

use lowtide_compile::Backend;
use lowtide_error::{Result, bail, ensure, error};
use lowtide_ir::{Array, ChannelOrder, DType, Element, Layout, MAX_ELEMENTS, MAX_RANK, Pixels, ShapeText, TensorType};
use lowtide_memory::Bytes;
use lowtide_os::Mapping;

use crate::device::{Device, copy_to_host};

/// From this size on, a tensor is mapped from the kernel, so that dropping it surely gives the memory back.
const MAPPED_BYTES: usize = 128 << 10;

/// A strided array on some device. It owns its elements, or borrows them for `'a`.
///
/// A model's results own theirs and nothing else, and stay valid after the model and its runtime are closed. Wrapping
/// memory that exists already allocates nothing.
pub struct Tensor<'a> {
    dtype: DType,
    rank: usize,
    shape: [usize; MAX_RANK],
    strides: [isize; MAX_RANK],
    /// The address of the element whose indices are all 0. It is 0 for a placeholder.
    address: usize,
    device: Device,
    stream: Option<usize>,
    writable: bool,
    pixels: Pixels,
    /// What keeps the elements alive. It is `None` where they are borrowed.
    #[cfg_attr(not(feature = "video"), expect(dead_code, reason = "it is only held, to be dropped"))]
    owner: Option<Box<dyn Any + Send + Sync>>,
    _borrow: PhantomData<&'a [u8]>,
}

/// A description of memory that somebody else owns, for [`Tensor::from_blob`].
#[derive(Clone, Copy, Debug)]
pub struct Blob<'s> {
    /// The address of the element whose indices are all 0.
    pub address: usize,
    /// The type of the elements.
    pub dtype: DType,
    /// The size of each axis.
    pub shape: &'s [usize],
    /// The distance between neighbours along each axis, in elements. Zero and negative strides are allowed. `None`
    /// means row-major with no gaps.
    pub strides: Option<&'s [isize]>,
    /// The device whose memory `address` points into.
    pub device: Device,
    /// A CUDA stream whose work so far must finish before the elements are touched. 0 is the default stream.
    pub stream: Option<usize>,
    /// Whether it may serve as an output.
    pub writable: bool,
}

impl<'s> Blob<'s> {
    /// Describes contiguous, read-only memory on the host.
    pub fn new(address: usize, dtype: DType, shape: &'s [usize]) -> Self {
        Self { address, dtype, shape, strides: None, device: Device::Cpu, stream: None, writable: false }
    }
}

impl Tensor<'static> {
    /// Allocates a tensor of zeros on the host.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Result<Self> {
        let bytes = Self::placeholder(dtype, shape)?.bytes();
        if bytes < MAPPED_BYTES {
            let mut words = vec![0u64; bytes.div_ceil(8)];
            return Self::owning(words.as_mut_ptr() as usize, dtype, shape, Device::Cpu, Box::new(words));
        }
        let mapping = Mapping::with_huge_pages(bytes)
            .map_err(|cause| error!(MemoryLimit, "cannot map {} for a tensor: {cause}", Bytes(bytes)))?;
        Self::owning(mapping.as_ptr() as usize, dtype, shape, Device::Cpu, Box::new(mapping))
    }

    /// Takes over row-major `elements` without copying them. Their number must match `shape`.
    pub fn from_vec<T: Element + Send + Sync>(mut elements: Vec<T>, shape: &[usize]) -> Result<Self> {
        Tensor::from_slice(&elements, shape)?;
        Self::owning(elements.as_mut_ptr() as usize, T::DTYPE, shape, Device::Cpu, Box::new(elements))
    }

    /// Copies little-endian, row-major `bytes`, which need no alignment.
    pub fn copy_from_bytes(bytes: &[u8], dtype: DType, shape: &[usize]) -> Result<Self> {
        Self::placeholder(dtype, shape)?.check_size(bytes.len())?;
        let mut tensor = Self::zeros(dtype, shape)?;
        tensor.as_bytes_mut()?.copy_from_slice(bytes);
        Ok(tensor)
    }

    /// Makes a tensor that has a type but no elements. It serves for planning, and cannot be run.
    pub fn placeholder(dtype: DType, shape: &[usize]) -> Result<Self> {
        Self::describe(Blob::new(0, dtype, shape))
    }

    /// Allocates a result on `device`. Its elements are unspecified until a call writes them.
    pub(crate) fn allocate(ty: &TensorType, device: Device, backend: &dyn Backend) -> Result<Self> {
        if device == Device::Cpu {
            return Self::zeros(ty.dtype, &ty.shape);
        }
        let memory = backend.allocate(ty.bytes().max(1))?;
        Self::owning(memory.address(), ty.dtype, &ty.shape, device, Box::new(memory))
    }

    /// Wraps contiguous memory at `address`, which stays valid for as long as `owner` lives.
    pub(crate) fn owning(
        address: usize,
        dtype: DType,
        shape: &[usize],
        device: Device,
        owner: Box<dyn Any + Send + Sync>,
    ) -> Result<Self> {
        let blob = Blob { device, writable: true, ..Blob::new(address, dtype, shape) };
        Ok(Self { owner: Some(owner), ..Self::describe(blob)? })
    }
}

impl<'a> Tensor<'a> {
    /// Borrows row-major `elements` as an input. Their number must match `shape`.
    pub fn from_slice<T: Element>(elements: &'a [T], shape: &[usize]) -> Result<Self> {
        let tensor = Self::describe(Blob::new(elements.as_ptr() as usize, T::DTYPE, shape))?;
        tensor.check_size(size_of_val(elements)).map(|()| tensor)
    }

    /// Borrows row-major `elements` so that a call can write its result into them.
    pub fn from_mut_slice<T: Element>(elements: &'a mut [T], shape: &[usize]) -> Result<Self> {
        let tensor =
            Self::describe(Blob { writable: true, ..Blob::new(elements.as_mut_ptr() as usize, T::DTYPE, shape) })?;
        tensor.check_size(size_of_val(elements)).map(|()| tensor)
    }

    /// Wraps host or GPU memory without copying it. Refuses a null or misaligned address.
    ///
    /// # Safety
    /// For `'a`, the bytes from the lowest element that the blob describes to the highest are allocated on its device.
    /// While this tensor is in use nothing else writes them or, if it is writable, reads them.
    pub unsafe fn from_blob(blob: Blob) -> Result<Self> {
        let tensor = Self::describe(blob)?;
        if tensor.elements() > 0 {
            ensure!(blob.address != 0, Input, "a tensor's data is a null pointer");
            let (address, dtype) = (blob.address, blob.dtype);
            ensure!(
                address.is_multiple_of(dtype.size()),
                Input,
                "the address {address:#x} is not aligned for {dtype}. Copy the tensor"
            );
            let extent = tensor.extent();
            let in_range = address.checked_add_signed(extent.start).and(address.checked_add_signed(extent.end));
            ensure!(in_range.is_some(), Input, "the strides {:?} reach outside the address space", tensor.strides());
        }
        Ok(tensor)
    }

    /// Checks a blob's rank and extent, and copies its description. It does not look at the address.
    fn describe(blob: Blob) -> Result<Self> {
        let Blob { address, dtype, shape: sizes, device, stream, writable, .. } = blob;
        let (rank, mut shape, mut strides) = (sizes.len(), [1; MAX_RANK], [0; MAX_RANK]);
        ensure!(rank <= MAX_RANK, Input, "a tensor has {rank} axes; the limit is {MAX_RANK}");
        ensure!(blob.strides.is_none_or(|given| given.len() == rank), Input, "a tensor needs one stride for each axis");
        let mut row_major = 1usize;
        for axis in (0..rank).rev() {
            // The stride of an axis that never moves means nothing, and libraries fill it in differently.
            let given = blob.strides.filter(|_| sizes[axis] > 1 && !sizes.contains(&0));
            (shape[axis], strides[axis]) = (sizes[axis], given.map_or(row_major as isize, |given| given[axis]));
            row_major = row_major.saturating_mul(sizes[axis].max(1));
            let reach = strides[axis].unsigned_abs().saturating_mul(sizes[axis]);
            ensure!(
                reach.max(row_major) <= MAX_ELEMENTS,
                Input,
                "a tensor of shape {} is larger than any memory",
                ShapeText(sizes)
            );
        }
        let (pixels, owner) = (Pixels::Rgb, None);
        Ok(Self { dtype, rank, shape, strides, address, device, stream, writable, pixels, owner, _borrow: PhantomData })
    }

    fn check_size(&self, bytes: usize) -> Result<()> {
        let (shape, dtype, needed) = (ShapeText(self.shape()), self.dtype, self.bytes());
        ensure!(bytes == needed, Input, "a tensor of {shape}:{dtype} needs {needed} bytes, but was given {bytes}");
        Ok(())
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.rank]
    }

    /// The distance between neighbours along each axis, in elements.
    pub fn strides(&self) -> &[isize] {
        &self.strides[..self.rank]
    }

    /// The element type and the shape together.
    pub fn ty(&self) -> TensorType {
        TensorType { dtype: self.dtype, shape: self.shape().to_vec() }
    }

    /// The device that holds the elements.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The CUDA stream whose queued work must finish before the elements are used, if there is one.
    pub fn stream(&self) -> Option<usize> {
        self.stream
    }

    /// The address, on its device, of the element whose indices are all 0.
    pub fn address(&self) -> usize {
        self.address
    }

    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.shape().iter().product()
    }

    /// The size of the elements alone, without any gaps between them.
    pub fn bytes(&self) -> usize {
        self.elements() * self.dtype.size()
    }

    /// Whether the elements are in row-major order with no gaps.
    pub fn is_contiguous(&self) -> bool {
        let mut axes = self.shape().iter().zip(self.strides()).rev();
        axes.try_fold(1, |expected, (&size, &stride)| (stride == expected).then_some(expected * size.max(1) as isize))
            .is_some()
    }

    /// Whether the tensor may serve as an output.
    pub fn is_writable(&self) -> bool {
        self.writable
    }

    /// What a model with an [`Image`](crate::Image) takes its elements for. That is RGB, except that the frames and
    /// batches of a feed have the feed's pixels. Views and copies keep it.
    pub fn pixels(&self) -> Pixels {
        self.pixels
    }

    /// Says what the elements are, without changing them, as for a BGR picture from OpenCV.
    pub fn with_pixels(self, pixels: Pixels) -> Self {
        Self { pixels, ..self }
    }

    pub(crate) fn channel_order(&self) -> Result<ChannelOrder> {
        match self.pixels {
            Pixels::Rgb => Ok(ChannelOrder::Rgb),
            Pixels::Bgr => Ok(ChannelOrder::Bgr),
            _ => bail!(Input, "image options do not apply to NV12 frames. Open the feed with RGB or BGR pixels"),
        }
    }

    /// [`Frame::mark_shared`](crate::Frame::mark_shared), for the tensor of a frame or batch. Others need nothing.
    #[cfg(feature = "video")]
    pub fn mark_shared(&self) {
        if let Some(lease) =
            self.owner.as_ref().and_then(|owner| owner.downcast_ref::<std::sync::Arc<lowtide_video::Lease>>())
        {
            lease.mark_shared();
        }
    }

    /// Borrows the elements to read them.
    pub fn view(&self) -> Tensor<'_> {
        Tensor { writable: false, owner: None, _borrow: PhantomData, ..*self }
    }

    /// Borrows the elements, and may write them if this tensor may.
    pub fn view_mut(&mut self) -> Tensor<'_> {
        Tensor { owner: None, _borrow: PhantomData, ..*self }
    }

    /// Borrows the elements of a contiguous tensor on the host. `T` must be its element type.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.check_element::<T>()?;
        Ok(bytemuck::try_cast_slice(self.as_bytes()?).unwrap_or_default())
    }

    /// Borrows the elements of a contiguous, writable tensor on the host.
    pub fn as_slice_mut<T: Element>(&mut self) -> Result<&mut [T]> {
        self.check_element::<T>()?;
        Ok(bytemuck::try_cast_slice_mut(self.as_bytes_mut()?).unwrap_or_default())
    }

    /// Borrows the bytes of a contiguous tensor on the host.
    pub fn as_bytes(&self) -> Result<&[u8]> {
        ensure!(self.is_contiguous(), Input, "the tensor is strided. Use to_host() for a contiguous copy");
        self.host_span()
    }

    /// Borrows the bytes of a contiguous, writable tensor on the host.
    pub fn as_bytes_mut(&mut self) -> Result<&mut [u8]> {
        ensure!(self.writable, Input, "the tensor is read-only");
        match self.as_bytes()?.len() {
            0 => Ok(&mut []),
            // SAFETY: as in `host_span`. A writable tensor has its bytes to itself, and is borrowed exclusively.
            len => Ok(unsafe { std::slice::from_raw_parts_mut(self.address as *mut u8, len) }),
        }
    }

    /// Makes a contiguous copy on the host, from any device and layout.
    pub fn to_host(&self) -> Result<Tensor<'static>> {
        let mut copy = Tensor::zeros(self.dtype, self.shape())?.with_pixels(self.pixels);
        self.copy_to(copy.as_bytes_mut()?).map(|()| copy)
    }

    /// Makes a copy on the heap, whose elements can be read without knowing their type.
    pub fn to_array(&self) -> Result<Array> {
        let mut copy = Array::zeros(self.span().map(|_| self.ty())?);
        self.copy_to(copy.bytes_mut()).map(|()| copy)
    }

    /// Writes the elements in row-major order, from any device and layout, to a buffer of exactly their size.
    pub fn copy_to(&self, buffer: &mut [u8]) -> Result<()> {
        self.check_size(buffer.len())?;
        let (span, size, mut fetched) = (self.span()?, self.dtype.size(), None);
        let source = match self.device {
            _ if buffer.is_empty() => return Ok(()),
            Device::Cpu => self.host_span()?,
            Device::Cuda(ordinal) if self.is_contiguous() => {
                return copy_to_host(ordinal, span.start, self.stream, buffer);
            }
            Device::Cuda(ordinal) => {
                let whole = fetched.insert(Tensor::zeros(DType::U8, &[span.len()])?).as_bytes_mut()?;
                copy_to_host(ordinal, span.start, self.stream, whole)?;
                whole
            }
        };
        if self.is_contiguous() {
            buffer.copy_from_slice(source);
            return Ok(());
        }
        let offset = ((self.address - span.start) / size) as isize;
        let positions = Layout { shape: self.shape().to_vec(), strides: self.strides().to_vec(), offset }.positions();
        for (element, position) in buffer.chunks_mut(size).zip(positions) {
            element.copy_from_slice(&source[position * size..][..size]);
        }
        Ok(())
    }

    /// The addresses from the lowest element to the end of the highest. A placeholder has none.
    pub(crate) fn span(&self) -> Result<Range<usize>> {
        ensure!(self.address != 0 || self.elements() == 0, Input, "a placeholder has no elements. Give a real tensor");
        let extent = self.extent();
        Ok(self.address.wrapping_add_signed(extent.start)..self.address.wrapping_add_signed(extent.end))
    }

    /// The bytes that the elements reach, as offsets from [`Tensor::address`]. A negative stride makes the start
    /// negative.
    fn extent(&self) -> Range<isize> {
        let size = self.dtype.size() as isize;
        let reaches = self.shape().iter().zip(self.strides()).map(|(&len, stride)| (len as isize - 1) * stride * size);
        if self.elements() == 0 {
            0..0
        } else {
            reaches.fold(0..size, |all, reach| all.start + reach.min(0)..all.end + reach.max(0))
        }
    }

    /// All the bytes from the lowest element to the highest, gaps included.
    fn host_span(&self) -> Result<&[u8]> {
        match (self.device, self.span()?) {
            (Device::Cpu, span) if span.is_empty() => Ok(&[]),
            // SAFETY: every constructor ensures that the span is allocated, and unwritten while `self` is borrowed.
            (Device::Cpu, span) => Ok(unsafe { std::slice::from_raw_parts(span.start as *const u8, span.len()) }),
            (device, _) => bail!(Input, "the tensor is on {device}. Use to_host() to read it"),
        }
    }

    fn check_element<T: Element>(&self) -> Result<()> {
        ensure!(T::DTYPE == self.dtype, Input, "the tensor holds {}, not {}", self.dtype, T::DTYPE);
        Ok(())
    }
}

impl fmt::Debug for Tensor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({}:{} on {})", ShapeText(self.shape()), self.dtype, self.device)
    }
}

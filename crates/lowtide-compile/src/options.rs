//! What the compiler needs to know about a call, beside its graph and its target.

/// How the caller's tensors lie in memory. A tensor that has no entry is contiguous and is not staged.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The layout of each input.
    pub inputs: Vec<InputLayout>,
    /// For each output, whether it is staged, as [`Port::buffer`](crate::Port::buffer) explains.
    pub staged_outputs: Vec<bool>,
    /// If this is not zero, no buffers share memory, and each has this many guard bytes around it. Tests use it to
    /// detect stray writes.
    pub guard_bytes: usize,
}

/// How one input lies in the caller's memory.
#[derive(Clone, Debug, Default)]
pub struct InputLayout {
    /// The strides in elements, or `None` for row-major. The port's buffer runs from the lowest address that they reach
    /// to the highest.
    pub strides: Option<Vec<isize>>,
    /// Whether the input is copied from the host into the arena at the start of each call.
    pub staged: bool,
}

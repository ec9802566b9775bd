//! The one error type that every layer of lowtide reports.

#![forbid(unsafe_code)]

mod redact;

use std::fmt;

pub use redact::redact;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, and so who can put it right.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The file cannot be read, is damaged, or holds no runnable model.
    Model,
    /// The model is sound, but needs something that lowtide cannot compute exactly.
    Unsupported,
    /// An argument or option does not suit the model.
    Input,
    /// The request does not fit the runtime's limit, or the machine.
    MemoryLimit,
    /// The device, its driver or its compiler is missing or failed.
    Device,
    /// The model or its runtime was closed.
    Closed,
    /// A fault in lowtide itself.
    Internal,
    /// A camera or video cannot be reached, read or decoded.
    Feed,
    /// A read's time ran out. The next one may succeed.
    Timeout,
    /// The caller asked for the work to stop. The model can still be used.
    Interrupted,
}

/// The numbers behind a refusal of memory, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shortfall {
    /// What the refused step asked for, beyond what was held already.
    pub needed_bytes: usize,
    pub available_bytes: usize,
    /// The runtime's limit, or that of the process's cgroup.
    pub limit_bytes: usize,
}

/// A failure, with a message that gives its cause and, where there is one, the remedy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    /// It is boxed to keep every `Result` small.
    shortfall: Option<Box<Shortfall>>,
}

impl Error {
    /// A very long message loses its middle, since a file chooses the names and lists that are quoted from it.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        const KEPT_BYTES: usize = 4 << 10;
        let mut message: String = message.into();
        if message.len() > 2 * KEPT_BYTES {
            let [end, start] = [KEPT_BYTES, message.len() - KEPT_BYTES].map(|at| message.floor_char_boundary(at));
            message = format!("{} ... {}", &message[..end], &message[start..]);
        }
        Self { kind, message, shortfall: None }
    }

    pub fn with_shortfall(self, shortfall: Shortfall) -> Self {
        Self { shortfall: Some(Box::new(shortfall)), ..self }
    }

    /// The numbers of a [`MemoryLimit`](ErrorKind::MemoryLimit) error. There are none when the system or the GPU's driver
    /// refused the memory, since they do not say how much they had.
    pub fn shortfall(&self) -> Option<Shortfall> {
        self.shortfall.as_deref().copied()
    }

    /// The same failure in other words.
    pub fn reworded(self, message: impl Into<String>) -> Self {
        Self { shortfall: self.shortfall, ..Self::new(self.kind, message) }
    }

    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub fn message(&self) -> &str {
        &self.message
    }

    /// Says where the failure happened: `place: message`.
    pub fn at(self, place: impl fmt::Display) -> Self {
        let message = format!("{place}: {}", self.message);
        self.reworded(message)
    }

    /// Adds a sentence that tells the user what to do.
    pub fn with_remedy(self, remedy: impl fmt::Display) -> Self {
        let message = format!("{}. {remedy}", self.message.trim_end_matches('.'));
        self.reworded(message)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Makes an [`Error`]: `error!(Input, "axis {axis} is out of range")`.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($message)+))
    };
}

/// Returns an [`Error`] from the enclosing function.
#[macro_export]
macro_rules! bail {
    ($kind:ident, $($message:tt)+) => {
        return Err($crate::error!($kind, $($message)+))
    };
}

/// Returns an [`Error`] from the enclosing function unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            $crate::bail!($kind, $($message)+);
        }
    }};
}

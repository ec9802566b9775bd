//! A thread's floating-point mode: how it rounds, whether it flushes subnormal numbers, and its exception flags.
//!
//! The mode belongs to the host program, which may have set any. lowtide sets its own while it works, and puts the
//! host's back, flags included.

use std::marker::PhantomData;

/// Both round to the nearest value and trap no exception.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FloatMode {
    /// IEEE 754's default, with gradual underflow.
    Standard,
    /// Subnormal operands and results are zero. Intel's processors take over a hundred cycles to multiply one.
    Flushing,
}

/// Restores the thread's earlier mode and flags when it is dropped.
#[must_use]
pub struct FloatModeGuard {
    earlier: registers::State,
    _stays_on_its_thread: PhantomData<*const ()>,
}

impl FloatMode {
    /// The compiler knows nothing of modes, so this orders only arithmetic that goes from memory to memory, as a
    /// kernel's does.
    #[inline]
    pub fn enter(self) -> FloatModeGuard {
        let earlier = registers::read();
        let wanted = registers::with_mode(earlier, self);
        if wanted != earlier {
            registers::write(wanted);
        }
        FloatModeGuard { earlier, _stays_on_its_thread: PhantomData }
    }
}

impl Drop for FloatModeGuard {
    #[inline]
    fn drop(&mut self) {
        registers::write(self.earlier);
    }
}

#[cfg(target_arch = "x86_64")]
mod registers {
    use std::arch::asm;

    use super::FloatMode;

    /// MXCSR.
    pub type State = u32;

    const FLAGS: u32 = 0x3f;
    const EXCEPTIONS_MASKED: u32 = 0x1f80;
    const DENORMALS_ARE_ZERO: u32 = 1 << 6;
    const FLUSH_TO_ZERO: u32 = 1 << 15;

    /// The flags are kept, since raising one that is clear costs some processors a pipeline flush.
    #[inline]
    pub fn with_mode(state: State, mode: FloatMode) -> State {
        let flushing = if mode == FloatMode::Flushing { DENORMALS_ARE_ZERO | FLUSH_TO_ZERO } else { 0 };
        state & FLAGS | EXCEPTIONS_MASKED | flushing
    }

    #[inline]
    pub fn read() -> State {
        let mut state = 0;
        // SAFETY: the instruction writes the four bytes of `state`, and nothing else.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut state, options(nostack, preserves_flags)) };
        state
    }

    #[inline]
    pub fn write(state: State) {
        // SAFETY: `state` comes from `read` or `with_mode`, so no reserved bit is set, which would fault.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const state, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod registers {
    use std::arch::asm;

    use super::FloatMode;

    /// FPCR and FPSR.
    pub type State = [u64; 2];

    const FLUSH_TO_ZERO: u64 = 1 << 24;

    #[inline]
    pub fn with_mode([_, flags]: State, mode: FloatMode) -> State {
        [if mode == FloatMode::Flushing { FLUSH_TO_ZERO } else { 0 }, flags]
    }

    #[inline]
    pub fn read() -> State {
        let (control, flags);
        // SAFETY: any code may read these two registers.
        unsafe {
            asm!("mrs {}, fpcr", "mrs {}, fpsr", out(reg) control, out(reg) flags, options(nostack, preserves_flags))
        };
        [control, flags]
    }

    #[inline]
    pub fn write([control, flags]: State) {
        // SAFETY: any code may write these two registers, and the values come from `read` or `with_mode`.
        unsafe { asm!("msr fpcr, {}", "msr fpsr, {}", in(reg) control, in(reg) flags, options(nostack)) };
    }
}

/// Other processors keep the mode that they have.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod registers {
    pub type State = u8;

    pub fn with_mode(state: State, _: super::FloatMode) -> State {
        state
    }

    pub fn read() -> State {
        0
    }

    pub fn write(_: State) {}
}

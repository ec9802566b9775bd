//! What planning and kernel selection know about a GPU.

use lowtide_compile::Precision;
use lowtide_ir::{Result, ensure};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Card {
    /// The compute capability, such as 90 for sm_90.
    pub architecture: usize,
    pub multiprocessors: usize,
    pub threads_per_multiprocessor: usize,
    /// The most that one block may have.
    pub shared_bytes: usize,
    pub page_bytes: usize,
}

impl Card {
    pub const OLDEST_ARCHITECTURE: usize = 75;

    pub const H100: Self = Self {
        architecture: 90,
        multiprocessors: 132,
        threads_per_multiprocessor: 2048,
        shared_bytes: 227 << 10,
        page_bytes: 2 << 20,
    };

    /// The driver sets a stack aside for each of these.
    pub fn resident_threads(&self) -> usize {
        self.multiprocessors * self.threads_per_multiprocessor
    }

    /// Whether a kernel can start while the one before it still runs.
    pub fn overlaps_kernels(&self) -> bool {
        self.architecture >= 90
    }

    /// Whether it has `wgmma`, which later cards lack again.
    pub fn has_warpgroups(&self) -> bool {
        self.architecture == 90
    }

    /// The precision asked for, or else the card's default.
    pub fn precision(&self, wanted: Option<Precision>) -> Result<Precision> {
        let has_tf32 = self.architecture >= 80;
        ensure!(
            has_tf32 || wanted != Some(Precision::Tf32),
            Unsupported,
            "this GPU (sm_{}) has no tf32 arithmetic. Choose the precision f32 or f16",
            self.architecture
        );
        Ok(wanted.unwrap_or(if has_tf32 { Precision::Tf32 } else { Precision::F32 }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cards_without_tf32_default_to_f32_and_refuse_it() {
        let turing = Card { architecture: 75, ..Card::H100 };
        assert_eq!(Card::H100.precision(None), Ok(Precision::Tf32));
        assert_eq!(turing.precision(None), Ok(Precision::F32));
        assert_eq!(turing.precision(Some(Precision::F16)), Ok(Precision::F16));
        assert!(turing.precision(Some(Precision::Tf32)).unwrap_err().message().contains("sm_75"));
    }
}

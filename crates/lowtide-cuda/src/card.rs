//! The facts about a GPU that planning and the choice of kernels depend on.
//!
//! They come from the driver when a GPU is open, and from a table of known cards when a plan is made without one.

use lowtide_compile::Precision;
use lowtide_error::{Result, ensure, error};
use lowtide_nvidia::Properties;

/// A model of GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Card {
    /// The compute capability, such as 90 for sm_90.
    pub architecture: usize,
    pub multiprocessors: usize,
    pub threads_per_multiprocessor: usize,
    /// The most shared memory that one block may have.
    pub shared_bytes: usize,
    pub page_bytes: usize,
    /// The most blocks in one thread block cluster. The driver may allow fewer, but says so only when it is asked about
    /// a loaded kernel.
    pub cluster_blocks: usize,
}

/// The cards that can be planned for by name: the name, the compute capability and the number of multiprocessors.
const KNOWN: [(&str, usize, usize); 15] = [
    ("T4", 75, 40),
    ("A30", 80, 56),
    ("A100", 80, 108),
    ("A10", 86, 72),
    ("A10G", 86, 80),
    ("A40", 86, 84),
    ("RTX 3090", 86, 82),
    ("L4", 89, 58),
    ("L40S", 89, 142),
    ("RTX 4090", 89, 128),
    ("H100", 90, 132),
    ("H100 PCIe", 90, 114),
    ("H200", 90, 132),
    ("B200", 100, 148),
    ("RTX 5090", 120, 170),
];

impl From<Properties> for Card {
    fn from(properties: Properties) -> Self {
        let Properties { architecture, multiprocessors, threads_per_multiprocessor, shared_bytes, page_bytes } =
            properties;
        let cluster_blocks = Self::portable_cluster_blocks(architecture);
        Self { architecture, multiprocessors, threads_per_multiprocessor, shared_bytes, page_bytes, cluster_blocks }
    }
}

impl Card {
    pub const H100: Self = Self {
        architecture: 90,
        multiprocessors: 132,
        threads_per_multiprocessor: 2048,
        shared_bytes: 227 << 10,
        page_bytes: 2 << 20,
        cluster_blocks: 8,
    };

    /// Fills in an architecture's limits from the tables in CUDA's programming guide. Gives `None` for an architecture
    /// that is not listed here.
    pub fn of(architecture: usize, multiprocessors: usize) -> Option<Self> {
        let (threads_per_multiprocessor, shared_kib) = match architecture {
            75 => (1024, 64),
            80 => (2048, 163),
            86 | 89 | 120 => (1536, 99),
            90 | 100 => (2048, 227),
            _ => return None,
        };
        let (shared_bytes, cluster_blocks) = (shared_kib << 10, Self::portable_cluster_blocks(architecture));
        Some(Self {
            architecture,
            multiprocessors,
            threads_per_multiprocessor,
            shared_bytes,
            cluster_blocks,
            ..Self::H100
        })
    }

    pub fn known() -> impl Iterator<Item = (&'static str, Self)> {
        KNOWN.into_iter().filter_map(|(name, architecture, count)| Some((name, Self::of(architecture, count)?)))
    }

    /// Finds a known card, ignoring case, spaces, hyphens and underscores.
    pub fn named(name: &str) -> Result<(&'static str, Self)> {
        let plain = |name: &str| name.replace([' ', '-', '_'], "").to_ascii_uppercase();
        Self::known().find(|(known, _)| plain(known) == plain(name)).ok_or_else(|| {
            let names = KNOWN.map(|(name, ..)| name).join(", ");
            error!(Input, "that card is unknown. Name one of {names}, or plan on the machine that has the card")
        })
    }

    /// The cluster size that CUDA guarantees on a whole card. There are no clusters before sm_90.
    fn portable_cluster_blocks(architecture: usize) -> usize {
        if architecture >= 90 { Self::H100.cluster_blocks } else { 1 }
    }

    /// The most threads that the card can hold at once. The driver reserves a stack for each of them.
    pub fn resident_threads(&self) -> usize {
        self.multiprocessors * self.threads_per_multiprocessor
    }

    /// Whether it has programmatic dependent launch, which lets a kernel start while the previous one still runs.
    pub fn overlaps_kernels(&self) -> bool {
        self.architecture >= 90
    }

    /// Whether it has the warpgroup product `wgmma`. Only sm_90 does: later architectures dropped it.
    pub fn has_warpgroups(&self) -> bool {
        self.architecture == 90
    }

    /// Gives the wanted precision, or the card's default if none is wanted. Fails if the card lacks it.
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
    fn cards_are_found_by_name() {
        assert_eq!(Card::known().count(), KNOWN.len());
        assert_eq!(Card::named("h100"), Ok(("H100", Card::H100)));
        assert_eq!(Card::named("rtx-4090").unwrap().1.resident_threads(), 128 * 1536);
        assert!(Card::named("A1").unwrap_err().message().contains("T4, A30, A100"));
    }

    #[test]
    fn cards_without_tf32_default_to_f32_and_refuse_it() {
        let turing = Card { architecture: 75, ..Card::H100 };
        assert_eq!(Card::H100.precision(None), Ok(Precision::Tf32));
        assert_eq!(turing.precision(None), Ok(Precision::F32));
        assert_eq!(turing.precision(Some(Precision::F16)), Ok(Precision::F16));
        assert!(turing.precision(Some(Precision::Tf32)).unwrap_err().message().contains("sm_75"));
    }
}

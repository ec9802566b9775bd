//! The instruction sets that the kernels are compiled for, and the choice among them at run time.

use std::fmt;

use lowtide_error::{Result, bail, ensure};

/// The environment variable that overrides the choice.
const VARIABLE: &str = "LOWTIDE_ISA";

/// An instruction set architecture for which every kernel is compiled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Isa {
    /// Runs on any processor, using the 128-bit vectors that the compiler may assume for the target.
    Portable,
    /// AVX2 with FMA.
    Avx2,
    /// AVX-512 F, DQ, BW and VL.
    Avx512,
}

impl Isa {
    /// Every instruction set, from the slowest to the fastest.
    pub const ALL: [Self; 3] = [Self::Portable, Self::Avx2, Self::Avx512];

    /// The fastest instruction set that this processor supports.
    pub fn best() -> Self {
        Self::ALL.into_iter().rfind(|isa| isa.is_available()).unwrap_or(Self::Portable)
    }

    /// The instruction sets that this processor supports, from the slowest to the fastest.
    pub fn available() -> Vec<Self> {
        Self::ALL.into_iter().filter(|isa| isa.is_available()).collect()
    }

    /// Whether this processor supports the instruction set.
    pub fn is_available(self) -> bool {
        match self {
            Self::Portable => true,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => {
                Self::Avx2.is_available()
                    && is_x86_feature_detected!("avx512f")
                    && is_x86_feature_detected!("avx512dq")
                    && is_x86_feature_detected!("avx512bw")
                    && is_x86_feature_detected!("avx512vl")
            }
            #[cfg(not(target_arch = "x86_64"))]
            Self::Avx2 | Self::Avx512 => false,
        }
    }

    /// Returns `asked` if it is given, then the one that `LOWTIDE_ISA` names, and otherwise the fastest. It fails if
    /// the processor lacks the result.
    pub(crate) fn choose(asked: Option<Self>) -> Result<Self> {
        let isa = match (asked, std::env::var_os(VARIABLE).filter(|name| !name.is_empty())) {
            (Some(isa), _) => isa,
            (None, Some(name)) => Self::from_keyword(&name.to_string_lossy())?,
            (None, None) => Self::best(),
        };
        let best = Self::best().keyword();
        ensure!(isa.is_available(), Device, "this processor lacks {isa}. Unset {VARIABLE}, or set it to {best}");
        Ok(isa)
    }

    fn keyword(self) -> &'static str {
        ["portable", "avx2", "avx512"][self as usize]
    }

    fn from_keyword(name: &str) -> Result<Self> {
        match Self::ALL.into_iter().find(|isa| isa.keyword().eq_ignore_ascii_case(name.trim())) {
            Some(isa) => Ok(isa),
            None => bail!(Input, "{VARIABLE} is {name:?}. Set it to portable, avx2 or avx512, or unset it"),
        }
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["portable", "AVX2", "AVX-512"][*self as usize])
    }
}

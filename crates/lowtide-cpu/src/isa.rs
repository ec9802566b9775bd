//! The instruction sets that kernels are compiled for, and the choice among them.

use std::fmt;

use lowtide_error::{Result, bail, ensure};

const VARIABLE: &str = "LOWTIDE_ISA";

/// An instruction set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Isa {
    /// Runs anywhere, on whatever 128-bit vectors the compiler may assume.
    Portable,
    /// AVX2 with FMA.
    Avx2,
    /// AVX-512 F, DQ, BW and VL.
    Avx512,
}

impl Isa {
    /// From the slowest to the fastest.
    pub const ALL: [Self; 3] = [Self::Portable, Self::Avx2, Self::Avx512];

    /// The fastest that this processor has.
    pub fn best() -> Self {
        Self::ALL.into_iter().rfind(|isa| isa.is_available()).unwrap_or(Self::Portable)
    }

    /// All that this processor has, from the slowest to the fastest.
    pub fn available() -> Vec<Self> {
        Self::ALL.into_iter().filter(|isa| isa.is_available()).collect()
    }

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

    /// The one asked for, or else the one that the environment names, or else the best.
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

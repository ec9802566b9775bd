//! Chooses the kernel and the tiling of each step. The choice is made once, while planning, and stored in the plan.
//!
//! Two facts are not known at that time, and [`CudaMethod::lower`] deals with both:
//!
//! - Whether an operand ends up in the caller's memory, whose address and alignment change from call to call. The
//!   fastest kernels cannot use such memory, so a method that names one also names a general kernel.
//! - Whether the driver allows clusters as large as the portable size, which it tells only for a loaded kernel. If it
//!   does not, the steps with larger clusters are chosen again. The new choice never needs more scratch.

use std::fmt;

use lowtide_compile::{Conv, Kernel, Method, Precision};
use lowtide_error::{Result, bail, error};

use super::lines::ReduceTiling;
use super::product::Product;
use super::tiling::Tiling;
use super::warpgroup_product::WarpgroupProduct;
use super::warpgroup_tiling::WarpgroupTiling;
use super::{Launch, Site, attention, direct_product, lines, map, thin_product, warpgroup_attention, windows};
use crate::card::Card;
use crate::pack::is_depthwise;

/// How the GPU runs one step.
pub struct CudaMethod {
    /// A faster kernel, if one applies. It is used unless an operand that it needs aligned is in the caller's memory.
    fast: Option<Algorithm>,
    /// The kernel that works wherever the operands are.
    general: Algorithm,
    /// What the general kernel needs. No fast one uses scratch.
    scratch_bytes: usize,
}

/// A file in `kernels/`, with its tiling if a cost model chooses that.
#[derive(Clone, Copy)]
enum Algorithm {
    /// The step's kind has only one general kernel, which has this name.
    Plain(&'static str),
    Reduce(ReduceTiling),
    ShortRows,
    Depthwise,
    DirectProduct,
    ThinProduct,
    Product(Tiling),
    WarpgroupProduct(WarpgroupTiling),
    HalfAttention,
    WarpgroupAttention,
}

impl CudaMethod {
    /// Chooses how `card` runs `kernel`. The choice depends on nothing else, so it is the same in every process.
    pub fn choose(card: &Card, precision: Precision, kernel: &Kernel) -> Self {
        let plain = |name| Self::without_scratch(Algorithm::Plain(name));
        match kernel {
            Kernel::Conv(conv) => Self::of_conv(card, precision, conv),
            Kernel::MatMul(product) => Self::tiled(card, &Product::of_matmul(product, precision)),
            Kernel::Reduce(reduce) => {
                let tiling = ReduceTiling::choose(card, reduce);
                Self { fast: None, general: Algorithm::Reduce(tiling), scratch_bytes: tiling.scratch_bytes() }
            }
            Kernel::Rows(rows) => {
                Self { fast: lines::has_short_rows(rows).then_some(Algorithm::ShortRows), ..plain("rows") }
            }
            Kernel::Attention(kernel) => {
                let fast = if warpgroup_attention::supports(card, kernel) {
                    Some(Algorithm::WarpgroupAttention)
                } else {
                    attention::supports_f16(card, kernel).then_some(Algorithm::HalfAttention)
                };
                Self { fast, ..plain("attention") }
            }
            Kernel::Map(_) => plain("map"),
            Kernel::Pool(_) => plain("pool"),
            Kernel::Resample(_) => plain("resample"),
            Kernel::CumSum(_) => plain("cumsum"),
            Kernel::Gather(_) => plain("gather"),
        }
    }

    fn of_conv(card: &Card, precision: Precision, conv: &Conv) -> Self {
        if is_depthwise(&conv.filter) {
            return Self::without_scratch(Algorithm::Depthwise);
        }
        let thin = thin_product::supports(precision, conv).then_some(Algorithm::ThinProduct);
        if direct_product::supports(card, precision, conv) {
            return Self { fast: thin, ..Self::without_scratch(Algorithm::DirectProduct) };
        }
        let product = Product::of_conv(conv, precision);
        let warpgroups = || WarpgroupTiling::choose(card, &WarpgroupProduct::new(card, &product)?.work());
        Self { fast: thin.or_else(|| warpgroups().map(Algorithm::WarpgroupProduct)), ..Self::tiled(card, &product) }
    }

    fn tiled(card: &Card, product: &Product) -> Self {
        let problem = product.problem();
        let tiling = Tiling::choose(card, product.precision, &problem);
        Self { fast: None, general: Algorithm::Product(tiling), scratch_bytes: tiling.scratch_bytes(&problem) }
    }

    fn without_scratch(general: Algorithm) -> Self {
        Self { fast: None, general, scratch_bytes: 0 }
    }

    /// Gives the launches of the step at `site`, for which this method was chosen.
    pub(super) fn lower(&self, site: &Site, kernel: &Kernel) -> Result<Vec<Launch>> {
        let algorithm = self.algorithm_at(site, kernel);
        if algorithm.cluster_blocks() <= site.card.cluster_blocks {
            return algorithm.lower(site, kernel);
        }
        Self::choose(site.card, site.plan.precision, kernel).algorithm_at(site, kernel).lower(site, kernel)
    }

    fn algorithm_at(&self, site: &Site, kernel: &Kernel) -> Algorithm {
        let is_usable = |fast: &Algorithm| {
            let inputs_are_fixed = match kernel {
                // That kernel reads its input element by element.
                Kernel::Conv(_) if matches!(fast, Algorithm::ThinProduct) => true,
                Kernel::Conv(conv) => {
                    [&conv.input].into_iter().chain(&conv.epilogue.residual).all(|it| site.is_fixed(it))
                }
                Kernel::Attention(it) => [&it.query, &it.key, &it.value].into_iter().all(|it| site.is_fixed(it)),
                Kernel::Rows(rows) => site.is_fixed(&rows.input),
                _ => false,
            };
            inputs_are_fixed && site.is_fixed(kernel.output())
        };
        self.fast.filter(is_usable).unwrap_or(self.general)
    }
}

impl Algorithm {
    /// The blocks in each of its clusters, or 1 if it has none.
    fn cluster_blocks(&self) -> usize {
        match self {
            Self::Product(tiling) if tiling.is_clustered => tiling.parts,
            Self::WarpgroupProduct(tiling) => tiling.parts,
            _ => 1,
        }
    }

    fn lower(self, site: &Site, kernel: &Kernel) -> Result<Vec<Launch>> {
        let precision = site.plan.precision;
        let launch = match (self, kernel) {
            (Self::Depthwise, Kernel::Conv(conv)) => windows::depthwise(site, conv),
            (Self::DirectProduct, Kernel::Conv(conv)) => direct_product::lower(site, conv),
            (Self::ThinProduct, Kernel::Conv(conv)) => thin_product::lower(site, conv),
            (Self::WarpgroupProduct(tiling), Kernel::Conv(conv)) => {
                let unfit = || error!(Internal, "the plan's wgmma kernel does not fit this GPU");
                WarpgroupProduct::new(site.card, &Product::of_conv(conv, precision))
                    .ok_or_else(unfit)?
                    .lower(site, tiling)
            }
            (Self::Product(tiling), Kernel::Conv(conv)) => {
                return Product::of_conv(conv, precision).lower(site, tiling);
            }
            (Self::Product(tiling), Kernel::MatMul(it)) => {
                return Product::of_matmul(it, precision).lower(site, tiling);
            }
            (Self::Reduce(tiling), Kernel::Reduce(reduce)) => return lines::reduce(site, reduce, &tiling),
            (Self::WarpgroupAttention, Kernel::Attention(kernel)) => warpgroup_attention::lower(site, kernel),
            (Self::HalfAttention, Kernel::Attention(kernel)) => attention::lower_f16(kernel),
            (Self::Plain(_), Kernel::Attention(kernel)) => attention::lower_general(site, kernel),
            (Self::ShortRows, Kernel::Rows(rows)) => lines::short_rows(site, rows),
            (Self::Plain(_), Kernel::Rows(rows)) => lines::rows(rows),
            (Self::Plain(_), Kernel::Map(map)) => map::lower(site, map),
            (Self::Plain(_), Kernel::Pool(pool)) => windows::pool(site, pool),
            (Self::Plain(_), Kernel::Resample(resample)) => windows::resample(resample),
            (Self::Plain(_), Kernel::CumSum(cumsum)) => lines::cumsum(cumsum),
            (Self::Plain(_), Kernel::Gather(gather)) => lines::gather(site, gather),
            _ => bail!(Internal, "the method `{self}` was chosen for another kind of step"),
        };
        Ok(vec![launch?])
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, tile, parts) = match *self {
            Self::Plain(name) => (name, None, 1),
            Self::Reduce(tiling) => ("reduce", None, tiling.parts),
            Self::ShortRows => ("short rows", None, 1),
            Self::Depthwise => ("depthwise", None, 1),
            Self::DirectProduct => ("direct", None, 1),
            Self::ThinProduct => ("thin mma", None, 1),
            Self::Product(Tiling { tile, parts, .. }) => ("tiled", Some((tile.pixels, tile.channels)), parts),
            Self::WarpgroupProduct(WarpgroupTiling { tile, parts, .. }) => {
                ("wgmma", Some((tile.pixels, tile.channels)), parts)
            }
            Self::HalfAttention => ("f16 attention", None, 1),
            Self::WarpgroupAttention => ("wgmma attention", None, 1),
        };
        f.write_str(name)?;
        if let Some((pixels, channels)) = tile {
            write!(f, " {pixels}x{channels}")?;
        }
        if parts > 1 { write!(f, " split {parts}") } else { Ok(()) }
    }
}

impl Method for CudaMethod {
    fn name(&self) -> String {
        match self.fast {
            Some(fast) => format!("{fast}, or {} on the caller's memory", self.general),
            None => self.general.to_string(),
        }
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch_bytes
    }
}

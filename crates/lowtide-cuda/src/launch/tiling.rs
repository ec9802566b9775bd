//! The cost model of `product.cu`. It chooses the tile, and the number of blocks that share each tile's sum (split-K).
//!
//! It estimates the time of every choice and takes the least. Nothing is measured at run time, so one card always makes
//! the same choice and gives the same bits.

use lowtide_compile::Precision;

use crate::card::Card;
use crate::pack::factor_type;

/// The bytes in a row of a panel, which is how much of the depth one step of a kernel's main loop covers.
pub const ROW_BYTES: usize = 128;

/// The portable size of a cluster. A sum with up to this many parts is planned without scratch, whatever size the
/// driver turns out to allow.
const MAX_CLUSTER: usize = 8;

/// The numbers of parts that are tried.
const PARTS: [usize; 11] = [1, 2, 3, 4, 5, 6, 8, 12, 16, 32, 64];

/// The sizes of a product: `[pixels, depth]` times the transpose of `[channels, depth]`, for each group.
pub struct Problem {
    pub groups: usize,
    pub pixels: usize,
    pub channels: usize,
    pub depth: usize,
    /// Whether the filter is a packed weight.
    pub is_packed: bool,
}

impl Problem {
    pub fn tiles(&self, tile: &Tile) -> usize {
        self.groups * self.pixels.div_ceil(tile.pixels) * self.channels.div_ceil(tile.channels)
    }

    pub fn output_quads(&self) -> usize {
        self.groups * self.pixels * super::quads(self.channels)
    }
}

/// The part of the output that one block computes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tile {
    pub pixels: usize,
    pub channels: usize,
    /// The block's warps along the pixels, the channels and the depth.
    pub warps: [usize; 3],
    /// The depth of the pipeline: how many steps' panels shared memory holds.
    stages: usize,
}

pub const TILES: &[Tile] = &[
    Tile { pixels: 16, channels: 64, warps: [1, 2, 2], stages: 6 },
    Tile { pixels: 32, channels: 32, warps: [1, 1, 4], stages: 8 },
    Tile { pixels: 64, channels: 32, warps: [2, 1, 4], stages: 6 },
    Tile { pixels: 64, channels: 64, warps: [2, 2, 1], stages: 4 },
    Tile { pixels: 128, channels: 32, warps: [4, 1, 1], stages: 3 },
    Tile { pixels: 128, channels: 64, warps: [2, 2, 1], stages: 3 },
];

impl Tile {
    pub fn threads(&self) -> usize {
        32 * self.warps.iter().product::<usize>()
    }

    pub fn stages_on(&self, card: &Card) -> usize {
        // Turing has no asynchronous copies, so it gains nothing from a deeper pipeline.
        if card.architecture < 80 { 2 } else { self.stages }
    }

    fn fits(&self, card: &Card) -> bool {
        self.warps[2] * self.pixels * (self.channels + 8) * size_of::<f32>() <= card.shared_bytes
            && self.stages_on(card) * (self.pixels + self.channels) * ROW_BYTES <= card.shared_bytes
    }
}

/// A tile, and the split of the depth into `parts` of `steps_per_part` steps each.
#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    pub tile: Tile,
    pub parts: usize,
    pub steps_per_part: usize,
    /// Whether the parts form a cluster and add up their sums in shared memory, which needs no scratch.
    pub is_clustered: bool,
}

impl Tiling {
    /// Whether the parts leave their sums in scratch, for a second launch to add up.
    pub fn needs_finishing(&self) -> bool {
        self.parts > 1 && !self.is_clustered
    }

    /// The room for the partial sums that a second launch adds up.
    pub fn scratch_bytes(&self, problem: &Problem) -> usize {
        if self.needs_finishing() { self.parts * problem.output_quads() * size_of::<[f32; 4]>() } else { 0 }
    }

    pub fn choose(card: &Card, precision: Precision, problem: &Problem) -> Self {
        let steps = (problem.depth * factor_type(precision).size()).div_ceil(ROW_BYTES);
        let split = |tile, parts| {
            let steps_per_part = steps.div_ceil(parts);
            let parts = steps.div_ceil(steps_per_part);
            let is_clustered = card.architecture >= 90 && (2..=MAX_CLUSTER).contains(&parts);
            Self { tile, parts, steps_per_part, is_clustered }
        };
        // If both factors may have to be gathered element by element, the tallest tiles would spill registers.
        let is_usable = |tile: &&Tile| tile.fits(card) && (problem.is_packed || tile.pixels <= 64);
        let choices = TILES.iter().filter(is_usable).flat_map(|&tile| {
            // Splitting only helps to fill the card. This limit on it also bounds the scratch.
            let most = (3 * card.multiprocessors / problem.tiles(&tile)).max(1);
            PARTS.into_iter().filter(move |&parts| parts <= most).map(move |parts| split(tile, parts))
        });
        let time = |choice: &Self| choice.nanoseconds(card, precision, problem) as u64;
        let is_allowed = |choice: &Self| !choice.is_clustered || choice.parts <= card.cluster_blocks;
        let fastest = choices.clone().min_by_key(time).filter(is_allowed);
        // If the fastest choice's cluster is not allowed, its substitute must need no scratch, since none was planned.
        let substitute = || choices.filter(|choice| is_allowed(choice) && !choice.needs_finishing()).min_by_key(time);
        fastest.or_else(substitute).unwrap_or(split(TILES[0], 1))
    }

    /// Estimates the kernel's time. The coefficients are a least-squares fit to 38 layer shapes, each timed with many
    /// choices in tf32 and f16 on an H100. Only the coefficient for plain f32 is a guess.
    fn nanoseconds(&self, card: &Card, precision: Precision, problem: &Problem) -> f64 {
        let Tile { pixels, channels, .. } = self.tile;
        let (area, steps, parts) = ((pixels * channels) as f64, self.steps_per_part as f64, self.parts as f64);
        let arithmetic = area * if precision == Precision::F32 { 0.2 } else { 0.029 };
        let loading = 0.73 * (pixels.min(problem.pixels) + channels) as f64;
        // Blocks on one multiprocessor share its throughput, but their latencies overlap.
        let blocks = (problem.tiles(&self.tile) * self.parts).div_ceil(card.multiprocessors) as f64;
        let throughput = blocks * (steps * (arithmetic + loading) + 0.1 * area + 470.0);
        let latency = steps * (132.0 + 0.95 * area / self.tile.threads() as f64);
        let storing = if self.needs_finishing() {
            2470.0 + 0.003 * parts * problem.output_quads() as f64
        } else {
            0.24 * area / parts + if self.is_clustered { 1080.0 + 130.0 * blocks } else { 0.0 }
        };
        throughput + latency + storing
    }
}

//! Chooses a product's tile, and among how many blocks to split its depth, by estimating the time of each choice.
//!
//! Nothing is measured at run time, so one card always makes the same choice and gives the same bits.

use lowtide_compile::Precision;

use crate::card::Card;
use crate::pack::factor_type;

/// One step takes this much of the depth.
pub const ROW_BYTES: usize = 128;

/// The most blocks that every card with clusters allows in one.
const MAX_CLUSTER: usize = 8;

/// `[pixels, depth] x [channels, depth]`, for each group.
pub struct Problem {
    pub groups: usize,
    pub pixels: usize,
    pub channels: usize,
    pub depth: usize,
}

impl Problem {
    pub fn tiles(&self, tile: &Tile) -> usize {
        self.groups * self.pixels.div_ceil(tile.pixels) * self.channels.div_ceil(tile.channels)
    }

    pub fn output_quads(&self) -> usize {
        self.groups * self.pixels * super::quads(self.channels)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tile {
    pub pixels: usize,
    pub channels: usize,
    /// Along the pixels, the channels and the depth.
    pub warps: [usize; 3],
    stages: usize,
}

pub const TILES: &[Tile] = &[
    Tile { pixels: 16, channels: 64, warps: [1, 2, 2], stages: 6 },
    Tile { pixels: 32, channels: 32, warps: [1, 1, 4], stages: 8 },
    Tile { pixels: 64, channels: 32, warps: [2, 1, 4], stages: 6 },
    Tile { pixels: 64, channels: 64, warps: [2, 2, 2], stages: 5 },
    Tile { pixels: 128, channels: 64, warps: [4, 2, 1], stages: 3 },
    Tile { pixels: 128, channels: 128, warps: [2, 4, 1], stages: 3 },
];

impl Tile {
    pub fn threads(&self) -> usize {
        32 * self.warps.iter().product::<usize>()
    }

    pub fn stages_on(&self, card: &Card) -> usize {
        // Copies that are not asynchronous gain nothing from a longer pipeline.
        if card.architecture < 80 { 2 } else { self.stages }
    }

    fn fits(&self, card: &Card) -> bool {
        self.warps[2] * self.pixels * (self.channels + 8) * size_of::<f32>() <= card.shared_bytes
            && self.stages_on(card) * (self.pixels + self.channels) * ROW_BYTES <= card.shared_bytes
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    pub tile: Tile,
    pub parts: usize,
    pub steps_per_part: usize,
    /// The parts meet in shared memory, and not in scratch.
    pub is_clustered: bool,
}

impl Tiling {
    /// Whether a second launch adds up the parts.
    pub fn needs_finishing(&self) -> bool {
        self.parts > 1 && !self.is_clustered
    }
    pub fn choose(card: &Card, precision: Precision, problem: &Problem) -> Self {
        let steps = (problem.depth * factor_type(precision).size()).div_ceil(ROW_BYTES);
        let split = |tile, parts| {
            let steps_per_part = steps.div_ceil(parts);
            let parts = steps.div_ceil(steps_per_part);
            let is_clustered =
                card.architecture >= 90 && (2..=MAX_CLUSTER).contains(&parts) && crate::tune("NOCLUSTER").is_none();
            Self { tile, parts, steps_per_part, is_clustered }
        };
        if let Some(pixels) = crate::tune("M") {
            let t = |n| crate::tune(n).unwrap();
            return split(
                Tile { pixels, channels: t("N"), warps: [t("WM"), t("WN"), t("WK")], stages: t("ST") },
                crate::tune("PARTS").unwrap_or(1),
            );
        }
        let choices = TILES.iter().filter(|tile| tile.fits(card)).flat_map(|&tile| {
            let most = (2 * card.multiprocessors / problem.tiles(&tile)).clamp(1, steps);
            (1..=most).map(move |parts| split(tile, parts))
        });
        choices.min_by_key(|choice| choice.cycles(card, precision, problem) as u64).unwrap_or(split(TILES[0], 1))
    }

    fn cycles(&self, card: &Card, precision: Precision, problem: &Problem) -> f64 {
        let Tile { pixels, channels, .. } = self.tile;
        let area = (pixels * channels) as f64;
        let arithmetic = area * 32.0 / if precision == Precision::F32 { 90.0 } else { 550.0 };
        let loading = ((pixels.min(problem.pixels) + channels) * ROW_BYTES) as f64 / 44.0;
        let rounds = (problem.tiles(&self.tile) * self.parts).div_ceil(card.multiprocessors) as f64;
        let block = self.steps_per_part as f64 * (arithmetic.max(loading) + 30.0) + area / 8.0 + 200.0;
        let finishing = 2500.0 + (self.parts * problem.output_quads()) as f64 / 80.0 + 30.0 * self.parts as f64;
        rounds * block
            + if self.needs_finishing() {
                finishing
            } else if self.is_clustered {
                1200.0
            } else {
                0.0
            }
    }
}

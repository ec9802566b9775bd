//! As `tiling`, for `warpgroup_product.cu`.

use super::tiling::ROW_BYTES;
use crate::card::Card;

// As in the kernel.
const MAX_STAGES: usize = 16;
const BARRIER_BYTES: usize = 1024;

/// The driver takes this much shared memory for each block.
const RESERVED_BYTES: usize = 1024;

const PARTS: [usize; 6] = [1, 2, 3, 4, 6, 8];

#[derive(Debug)]
pub struct Work {
    pub pixels: usize,
    pub channels: usize,
    pub steps: usize,
    pub element_bytes: usize,
    pub has_residual: bool,
}

impl Work {
    pub fn tiles(&self, tile: &WarpgroupTile) -> usize {
        self.pixels.div_ceil(tile.pixels) * self.channels.div_ceil(tile.channels)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WarpgroupTile {
    pub pixels: usize,
    pub channels: usize,
    /// The warpgroups that make one tile.
    pub groups: usize,
    /// The blocks for which a multiprocessor has registers.
    pub resident: usize,
}

pub const WARPGROUP_TILES: &[WarpgroupTile] = &[
    WarpgroupTile { pixels: 128, channels: 32, groups: 2, resident: 2 },
    WarpgroupTile { pixels: 256, channels: 32, groups: 2, resident: 2 },
    WarpgroupTile { pixels: 64, channels: 64, groups: 1, resident: 2 },
    WarpgroupTile { pixels: 64, channels: 128, groups: 1, resident: 2 },
    WarpgroupTile { pixels: 128, channels: 64, groups: 2, resident: 2 },
    WarpgroupTile { pixels: 128, channels: 128, groups: 2, resident: 1 },
    WarpgroupTile { pixels: 256, channels: 64, groups: 2, resident: 1 },
    WarpgroupTile { pixels: 192, channels: 128, groups: 3, resident: 1 },
    WarpgroupTile { pixels: 192, channels: 192, groups: 3, resident: 1 },
    WarpgroupTile { pixels: 128, channels: 256, groups: 2, resident: 1 },
];

impl WarpgroupTile {
    fn sums_per_thread(&self) -> usize {
        self.pixels * self.channels / (128 * self.groups)
    }

    /// Results are stored in whole rows of a panel. Narrow tiles are for layers that one of them spans, which keeps the
    /// vectors that a block reads within their padding.
    fn suits(&self, work: &Work) -> bool {
        self.channels >= 64 || (self.channels * work.element_bytes >= ROW_BYTES && work.channels <= self.channels)
    }

    pub fn lends_registers(&self) -> bool {
        self.sums_per_thread() > 64
    }

    pub fn splits(&self) -> bool {
        self.pixels <= 128 && self.channels <= 128
    }

    pub fn threads(&self) -> usize {
        128 * self.groups + if self.lends_registers() { 128 } else { 32 }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct WarpgroupTiling {
    pub tile: WarpgroupTile,
    pub blocks: usize,
    pub parts: usize,
    pub steps_per_part: usize,
    pub stages: usize,
    pub shared_bytes: usize,
    /// A block takes no more than this share of its multiprocessor's shared memory.
    pub sharing: usize,
}

impl WarpgroupTiling {
    fn new(card: &Card, work: &Work, tile: WarpgroupTile, parts: usize, sharing: usize) -> Option<Self> {
        let (tiles, steps_per_part) = (work.tiles(&tile), work.steps.div_ceil(parts));
        let can_split = tile.splits()
            && parts <= card.cluster_blocks
            && work.steps.div_ceil(steps_per_part) == parts
            && tiles * parts <= card.multiprocessors * sharing;
        let blocks = tiles.min(card.multiprocessors * sharing);
        let patch_bytes = tile.pixels * tile.channels * work.element_bytes;
        let inbox_bytes = (4 * tile.groups).div_ceil(parts) * (parts - 1) * 32 * tile.sums_per_thread() * 4;
        let (fixed, stage_bytes) =
            (BARRIER_BYTES + patch_bytes + inbox_bytes, (tile.pixels + tile.channels) * ROW_BYTES);
        let room = ((card.shared_bytes + RESERVED_BYTES) / sharing).checked_sub(RESERVED_BYTES + fixed)? / stage_bytes;
        let stages = room.min(MAX_STAGES).min(steps_per_part * tiles.div_ceil(blocks));
        let shared_bytes = fixed + stages * stage_bytes;
        (room >= 2 && (parts == 1 || can_split)).then_some(Self {
            tile,
            blocks,
            parts,
            steps_per_part,
            stages,
            shared_bytes,
            sharing,
        })
    }

    fn choices<'a>(card: &'a Card, work: &'a Work) -> impl Iterator<Item = Self> + 'a {
        WARPGROUP_TILES.iter().filter(|tile| tile.suits(work)).flat_map(move |&tile| {
            let splits =
                move |sharing| PARTS.into_iter().filter_map(move |parts| Self::new(card, work, tile, parts, sharing));
            (1..=tile.resident).flat_map(splits)
        })
    }

    pub fn choose(card: &Card, work: &Work) -> Option<Self> {
        Self::choices(card, work).min_by_key(|choice| choice.nanoseconds(card, work) as u64)
    }

    /// The coefficients are a fit to the times of 300 layer shapes with every choice, in tf32 and f16 on an H100.
    fn nanoseconds(&self, card: &Card, work: &Work) -> f64 {
        let WarpgroupTile { pixels, channels, .. } = self.tile;
        let (area, blocks) = ((pixels * channels) as f64, work.tiles(&self.tile) * self.parts);
        // Larger clusters leave some multiprocessors unused.
        let usable = card.multiprocessors - if self.parts > 2 { card.multiprocessors / 11 } else { 0 };
        let (rounds, busy) = (blocks.div_ceil(usable), (blocks as f64 / card.multiprocessors as f64).min(1.0));
        let loading = (pixels + channels) as f64 * (0.56 + 0.62 * busy);
        let waiting = 600.0 / (self.stages * rounds.min(self.sharing)) as f64;
        // Blocks that leave room for another may land on one multiprocessor while others are idle.
        let crowding = if self.sharing > rounds { 1.0 + 0.23 * busy } else { 1.0 };
        let step = (0.017 * area).max(loading).max(waiting) * crowding;
        let storing = 210.0 + area * work.element_bytes as f64 * if work.has_residual { 0.0285 } else { 0.0166 };
        let gathering = if self.parts > 1 { 220.0 + 0.025 * area + 210.0 * self.parts as f64 * busy } else { 0.0 };
        // Those that leave none keep the next step from starting early.
        let starting = if self.sharing == 1 { 720.0 * busy } else { 0.0 };
        rounds as f64 * (self.steps_per_part as f64 * step + storing) + gathering + starting
    }
}

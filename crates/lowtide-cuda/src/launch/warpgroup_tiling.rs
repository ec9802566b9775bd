//! The cost model of `warpgroup_product.cu`. It chooses the tile, the split of the depth over a cluster, the depth of
//! the pipeline and the blocks on each multiprocessor.
//!
//! As in `tiling`, it estimates the time of every choice and takes the least. A warpgroup is four warps that issue
//! `wgmma` instructions together.

use super::tiling::ROW_BYTES;
use crate::card::Card;

// These must match the kernel's `MAX_STAGES` and `FIRST_PATCH`.
const MAX_STAGES: usize = 16;
const BARRIER_BYTES: usize = 1024;

/// The driver takes this much shared memory for each block.
const RESERVED_BYTES: usize = 1024;

/// The cluster sizes that are tried.
const PARTS: [usize; 6] = [1, 2, 3, 4, 6, 8];

/// The sizes of a convolution that the choice depends on.
#[derive(Debug)]
pub struct Work {
    pub pixels: usize,
    pub channels: usize,
    /// The steps of the kernel's main loop, each of which covers one panel's depth of one tap.
    pub steps: usize,
    pub element_bytes: usize,
    pub has_residual: bool,
}

impl Work {
    pub fn tiles(&self, tile: &WarpgroupTile) -> usize {
        self.pixels.div_ceil(tile.pixels) * self.channels.div_ceil(tile.channels)
    }
}

/// The part of the output that one block computes at a time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WarpgroupTile {
    pub pixels: usize,
    pub channels: usize,
    /// The warpgroups that share the tile.
    pub groups: usize,
    /// The number of such blocks for which a multiprocessor has registers.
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

    /// Whether the tile can be used. A row of results must fill a whole row of a panel. A tile of fewer than 64
    /// channels must also span all the layer's channels, or else blocks would read biases beyond their padding.
    fn supports(&self, work: &Work) -> bool {
        self.channels >= 64 || (self.channels * work.element_bytes >= ROW_BYTES && work.channels <= self.channels)
    }

    /// Whether the accumulators need so many registers that the producer has to give its own to the consumers.
    pub fn reallocates_registers(&self) -> bool {
        self.sums_per_thread() > 64
    }

    /// Whether the kernel for this tile is compiled with the code that splits the depth over a cluster.
    pub fn splits(&self) -> bool {
        self.pixels <= 128 && self.channels <= 128
    }

    /// The consumers' threads and the producer's. Registers are reallocated by whole warpgroups, so in that case the
    /// producer is a warpgroup and not a single warp.
    pub fn threads(&self) -> usize {
        128 * self.groups + if self.reallocates_registers() { 128 } else { 32 }
    }
}

/// One way to launch the kernel.
#[derive(Clone, Copy, Debug)]
pub struct WarpgroupTiling {
    pub tile: WarpgroupTile,
    /// The blocks along the grid's first axis. If there are more tiles, each block computes several.
    pub blocks: usize,
    /// The blocks in a cluster, which share each tile's steps.
    pub parts: usize,
    pub steps_per_part: usize,
    pub stages: usize,
    pub shared_bytes: usize,
    /// The number of blocks that must fit in a multiprocessor's shared memory together.
    pub occupancy: usize,
}

impl WarpgroupTiling {
    /// Gives the choice with as many stages as fit, or `None` if two do not fit or the split is impossible.
    fn new(card: &Card, work: &Work, tile: WarpgroupTile, parts: usize, occupancy: usize) -> Option<Self> {
        let (tiles, steps_per_part) = (work.tiles(&tile), work.steps.div_ceil(parts));
        let can_split = tile.splits()
            && parts <= card.cluster_blocks
            && work.steps.div_ceil(steps_per_part) == parts
            && tiles * parts <= card.multiprocessors * occupancy;
        let blocks = tiles.min(card.multiprocessors * occupancy);
        let patch_bytes = tile.pixels * tile.channels * work.element_bytes;
        let inbox_bytes = (4 * tile.groups).div_ceil(parts) * (parts - 1) * 32 * tile.sums_per_thread() * 4;
        let (fixed, stage_bytes) =
            (BARRIER_BYTES + patch_bytes + inbox_bytes, (tile.pixels + tile.channels) * ROW_BYTES);
        let room =
            ((card.shared_bytes + RESERVED_BYTES) / occupancy).checked_sub(RESERVED_BYTES + fixed)? / stage_bytes;
        let stages = room.min(MAX_STAGES).min(steps_per_part * tiles.div_ceil(blocks));
        let shared_bytes = fixed + stages * stage_bytes;
        (room >= 2 && (parts == 1 || can_split)).then_some(Self {
            tile,
            blocks,
            parts,
            steps_per_part,
            stages,
            shared_bytes,
            occupancy,
        })
    }

    fn choices<'a>(card: &'a Card, work: &'a Work) -> impl Iterator<Item = Self> + 'a {
        WARPGROUP_TILES.iter().filter(|tile| tile.supports(work)).flat_map(move |&tile| {
            let splits = move |occupancy| {
                PARTS.into_iter().filter_map(move |parts| Self::new(card, work, tile, parts, occupancy))
            };
            (1..=tile.resident).flat_map(splits)
        })
    }

    pub fn choose(card: &Card, work: &Work) -> Option<Self> {
        Self::choices(card, work).min_by_key(|choice| choice.nanoseconds(card, work) as u64)
    }

    /// Estimates the kernel's time. The coefficients are a fit to 300 layer shapes, each timed with every choice in
    /// tf32 and f16 on an H100.
    fn nanoseconds(&self, card: &Card, work: &Work) -> f64 {
        let WarpgroupTile { pixels, channels, .. } = self.tile;
        let (area, blocks) = ((pixels * channels) as f64, work.tiles(&self.tile) * self.parts);
        // Larger clusters leave some multiprocessors unused.
        let usable = card.multiprocessors - if self.parts > 2 { card.multiprocessors / 11 } else { 0 };
        let (rounds, busy) = (blocks.div_ceil(usable), (blocks as f64 / card.multiprocessors as f64).min(1.0));
        let loading = (pixels + channels) as f64 * (0.56 + 0.62 * busy);
        let latency = 600.0 / (self.stages * rounds.min(self.occupancy)) as f64;
        // If there is room for more blocks than are needed, two may land on one multiprocessor while another is idle.
        let contention = if self.occupancy > rounds { 1.0 + 0.23 * busy } else { 1.0 };
        let step = (0.017 * area).max(loading).max(latency) * contention;
        let storing = 210.0 + area * work.element_bytes as f64 * if work.has_residual { 0.0285 } else { 0.0166 };
        let reducing = if self.parts > 1 { 220.0 + 0.025 * area + 210.0 * self.parts as f64 * busy } else { 0.0 };
        // A block that fills its multiprocessor keeps the next step from starting early.
        let starting = if self.occupancy == 1 { 720.0 * busy } else { 0.0 };
        rounds as f64 * (self.steps_per_part as f64 * step + storing) + reducing + starting
    }
}

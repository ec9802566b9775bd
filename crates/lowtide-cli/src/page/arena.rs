//! Draws a plan's arena as SVG. Each block is a rectangle that spans its steps across and its byte offsets upwards.

use lowtide::{ArenaBlock, ArenaMap, BlockRole};

use super::axes::{Axis, Frame};
use crate::document::{Unit, bytes};
use crate::markup::{Markup, Text, legend, tip};

/// The most blocks that are drawn. An unrolled network may have a million, and the smallest could not be seen anyway.
const MAX_BLOCKS: usize = 5000;
const MAX_COLUMNS: usize = 500;

/// A block is labelled only if it has this much width for each letter of its name.
const LETTER_WIDTH: f64 = 7.0;

pub fn map(arena: &ArenaMap) -> Markup {
    let frame = frame(arena, 420.0, 6.0);
    let mut svg = frame.open("Each block of the arena, by its offset and the steps for which it lives");
    let mut blocks: Vec<&ArenaBlock> = arena.blocks.iter().collect();
    blocks.sort_by_key(|block| std::cmp::Reverse(block.bytes.saturating_mul(block.last_step - block.first_step + 1)));
    for block in blocks.iter().take(MAX_BLOCKS) {
        let (left, right) = (frame.x(block.first_step as f64), frame.x(block.last_step as f64 + 1.0));
        let (top, bottom) = (frame.y((block.offset + block.bytes) as f64), frame.y(block.offset as f64));
        // Leave a gap between neighbours, if the block is large enough.
        let [width, height] =
            [right - left, bottom - top].map(|size| if size > 3.0 { size - 1.0 } else { size.max(1.0) });
        let rows = [
            (block.role.name(), block.ty.as_ref().map(ToString::to_string).unwrap_or_default(), colour(arena, block)),
            ("size", bytes(block.bytes), ""),
            ("offset", bytes(block.offset), ""),
            ("steps", format!("{} to {}", block.first_step, block.last_step), ""),
        ];
        let (class, tip, y) = (colour(arena, block), tip(layer_name(&block.layer), rows), bottom - height);
        svg.add(format_args!(
            r#"<rect class="block {class}" x="{left:.2}" y="{y:.2}" width="{width:.2}" height="{height:.2}" rx="1.5" {tip}/>"#
        ));
        if height >= 16.0 && width >= 12.0 + LETTER_WIDTH * block.layer.len() as f64 {
            let (x, y) = (left + 6.0, y + 12.0);
            svg.add(format_args!(r#"<text class="name" x="{x:.1}" y="{y:.1}">{}</text>"#, Text(&block.layer)));
        }
    }
    if let Some(step) = arena.peak_step {
        svg.add(frame.mark(step as f64 + 0.5, "peak"));
    }
    svg.add("</svg>");
    let meanings = [
        ("tensor", "tensor"),
        ("tensor alive at the peak", "peak"),
        ("scratch", "scratch"),
        ("copy of an input or result", "staged"),
    ];
    svg.add(legend(
        meanings.into_iter().filter(|(_, class)| blocks.iter().any(|block| colour(arena, block) == *class)),
    ));
    if blocks.len() > MAX_BLOCKS {
        svg.add(format_args!("<p>The {} smallest blocks are not drawn.</p>", blocks.len() - MAX_BLOCKS));
    }
    svg
}

/// Draws the number of bytes that are alive at each step.
pub fn profile(arena: &ArenaMap) -> Markup {
    let (frame, width) = (frame(arena, 170.0, 3.0), arena.steps.len().div_ceil(MAX_COLUMNS).max(1));
    let mut svg = frame.open("The bytes that are alive at each step");
    let (mut outline, mut columns) = (Vec::new(), String::new());
    for (index, steps) in arena.steps.chunks(width).enumerate() {
        let Some((at, step)) = steps.iter().enumerate().max_by_key(|(_, step)| step.alive_bytes) else { continue };
        let (from, to, alive) = ((index * width) as f64, (index * width + steps.len()) as f64, step.alive_bytes);
        outline.extend([(from, alive as f64), (to, alive as f64)]);
        let number = (index * width + at).to_string();
        let rows = [("step", number, ""), ("kernel", step.kernel.to_owned(), ""), ("alive", bytes(alive), "")];
        columns += &frame.column(from, to, &tip(layer_name(&step.layer), rows));
    }
    let (floor, outline) = (frame.path([(arena.steps.len() as f64, 0.0), (0.0, 0.0)]), frame.path(outline));
    svg.add(format_args!(
        r#"<path class="wash tensor" d="M{outline}{floor}Z"/><path class="line tensor" d="M{outline}"/>"#
    ));
    svg.add(format_args!("{columns}</svg>"));
    svg
}

pub fn layer_name(layer: &str) -> &str {
    if layer.is_empty() { "(unnamed)" } else { layer }
}

fn frame(arena: &ArenaMap, height: f64, ticks: f64) -> Frame {
    let (across, up) = (Axis::steps(arena.steps.len()), Axis::values(arena.packed_bytes as f64, Unit::Bytes, ticks));
    Frame { width: 1000.0, height, across, up }
}

fn colour(arena: &ArenaMap, block: &ArenaBlock) -> &'static str {
    match block.role {
        BlockRole::Scratch => "scratch",
        BlockRole::Input | BlockRole::Output => "staged",
        _ if arena.peak_step.is_some_and(|step| (block.first_step..=block.last_step).contains(&step)) => "peak",
        _ => "tensor",
    }
}

//! Tests that streaming a constant gives the same value as computing it whole, and takes little memory.

use lowtide_error::Result;
use lowtide_ir::{Builder, Constant, DType, Layout, NodeId, PadMode, ReduceOp, Scalar, Span, Stream, UnaryOp};
use lowtide_memory::{Ledger, Workspace};

const ROWS: usize = 1200;
const COLUMNS: usize = 1024;
const MIB: usize = 1 << 20;

type Recipe = fn(&mut Builder, NodeId) -> Result<NodeId>;

fn normalised(b: &mut Builder, x: NodeId, axes: &[usize]) -> Result<NodeId> {
    let squares = b.mul(x, x)?;
    let mean = b.reduce(ReduceOp::Mean, squares, axes, true)?;
    let norm = b.unary(UnaryOp::Sqrt, mean)?;
    b.div(x, norm)
}

fn flattened_and_transposed(b: &mut Builder, x: NodeId) -> Result<NodeId> {
    let flat = b.reshape(x, &[ROWS * COLUMNS / 2, 2])?;
    let negated = b.unary(UnaryOp::Neg, flat)?;
    let matrix = b.reshape(negated, &[COLUMNS, ROWS])?;
    b.transpose(matrix, 0, 1)
}

/// Each recipe has a name and the most MiB that streaming it may reserve. The constant itself takes 4.7 MiB.
const RECIPES: [(&str, usize, Recipe); 14] = [
    ("as stored", 1, |_, x| Ok(x)),
    ("transposed", 2, |b, x| b.transpose(x, 0, 1)),
    ("one long row", 1, |b, x| b.reshape(x, &[1, 1, ROWS * COLUMNS])),
    ("norm of each row", 3, |b, x| normalised(b, x, &[1])),
    ("norm of each column", 3, |b, x| normalised(b, x, &[0])),
    ("norm of all", 3, |b, x| normalised(b, x, &[0, 1])),
    ("blocks with scales, transposed", 3, |b, x| {
        let blocks = b.reshape(x, &[ROWS / 16, 16, COLUMNS])?;
        let scales = b.slice(blocks, 1, Span::new(3, 1))?;
        let scaled = b.mul(blocks, scales)?;
        let matrix = b.reshape(scaled, &[ROWS, COLUMNS])?;
        b.transpose(matrix, 0, 1)
    }),
    ("flattened and transposed", 4, flattened_and_transposed),
    ("joined and reversed", 3, |b, x| {
        let magnitudes = b.unary(UnaryOp::Abs, x)?;
        let joined = b.concat(&[magnitudes, x], 0)?;
        b.slice(joined, 0, Span { start: 2 * ROWS - 2, len: ROWS - 1, step: -2 })
    }),
    ("low-rank update", 3, |b, x| {
        let (left, right) = (b.slice(x, 1, Span::new(0, 2))?, b.slice(x, 0, Span::new(5, 2))?);
        let update = b.matmul(left, right)?;
        b.add(x, update)
    }),
    ("padded", 3, |b, x| b.pad(x, &[[300, 1], [0, 2]], PadMode::Constant(Scalar::Float(7.0)))),
    ("patched", 3, |b, x| {
        let columns = b.slice(x, 1, Span::new(100, 8))?;
        let patch = b.slice(columns, 0, Span::new(0, 200))?;
        b.update(x, &[Span { start: 7, len: 200, step: 5 }, Span { start: 1, len: 8, step: 3 }], patch)
    }),
    ("looked up", 3, |b, x| {
        let table = b.tabulate(DType::F32, &[32], |at| Scalar::Float(at as f64 / 4.0))?;
        let indices = b.cast(x, DType::I32)?;
        b.gather(table, indices, 0, true)
    }),
    // Every slab of rows depends on all the rows before it, so the stream uses a few large slabs.
    ("summed down its columns", 7, |b, x| b.cumsum(x, 0)),
];

fn workspace() -> Workspace {
    Workspace::new("reading", &"a constant".into(), &Ledger::new(None), &Ledger::new(None))
}

#[test]
fn a_stream_gives_the_whole_value_within_what_its_dry_run_reserved() {
    let elements = (0..ROWS * COLUMNS).map(|at| (at * 37 % 101) as f32 / 4.0 - 12.0);
    let file: Vec<u8> = elements.flat_map(f32::to_le_bytes).collect();
    let stored = Constant::stored(file.into(), DType::F32, Layout::contiguous(&[ROWS, COLUMNS])).unwrap();
    for (name, most, recipe) in RECIPES {
        let mut builder = Builder::new();
        let x = builder.constant(stored.clone());
        let result = recipe(&mut builder, x).unwrap();
        let constant = builder.node(result).constant.clone().unwrap();
        let (expected, predicted, used) = (constant.read().unwrap(), workspace(), workspace());

        drop(Stream::dry_run(&constant, &predicted).unwrap());
        let (mut stream, mut got) = (Stream::new(&constant, &used).unwrap(), vec![0f32; expected.ty().elements()]);
        got.chunks_mut(70_001).for_each(|part| stream.read(bytemuck::cast_slice_mut(part)).unwrap());

        let is_close = |(got, expected): (&f32, &f32)| (got - expected).abs() <= 3e-7 * expected.abs();
        assert!(got.iter().zip(expected.as_slice()).all(is_close), "{name}");
        assert_eq!(used.peak(), predicted.peak(), "{name}");
        assert!(used.peak() <= most * MIB, "{name} took {} bytes", used.peak());
    }
}

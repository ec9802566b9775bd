//! A filter is packed alike whichever way it is stored.

use std::ops::Range;

use lowtide_compile::{Backend, FilterShape};
use lowtide_cpu::{CpuBackend, CpuOptions, Isa};
use lowtide_ir::{Array, DType, Layout, Scalar, Span, TensorType};

#[test]
fn columns_pack_as_rows_do() {
    // Groups, outputs, inputs and taps: whole and partial panels, unpadded ones, several slabs, and tiny groups.
    let shapes =
        [[1, 64, 8, 3], [1, 70, 5, 3], [1, 3, 2000, 1], [1, 200, 500, 3], [3, 20, 4, 3], [37, 1, 1, 5], [9, 2, 2, 3]];
    for (isa, [groups, outputs, inputs, side]) in Isa::available().into_iter().flat_map(|isa| shapes.map(|s| (isa, s)))
    {
        let target = CpuBackend::new(CpuOptions { threads: 1, isa: Some(isa) }).unwrap().target(None).unwrap();
        let shape = FilterShape { groups, outputs, inputs, height: side, width: side };
        let ty = TensorType::new(DType::F32, [shape.rows(), inputs, side, side]).unwrap();
        let (whole, filter) = (Layout::contiguous(&ty.shape), Array::from_fn(ty, |at| Scalar::Int(at as i64 + 1)));
        let part = |rows: Range<usize>| whole.sliced(0, Span::new(rows.start, rows.len()));
        let (mut by_rows, mut by_columns) = (Vec::<u8>::new(), Vec::<u8>::new());
        let keep = |packed: &mut Vec<u8>, bytes: &[u8]| {
            packed.extend_from_slice(bytes);
            Ok(())
        };
        let mut rows = |rows| Ok(filter.select(&part(rows)));
        target.pack_filter(&shape, &mut rows, &mut |bytes| keep(&mut by_rows, bytes)).unwrap();
        let mut columns = |rows| Ok(filter.select(&part(rows).permuted(&[2, 3, 1, 0])));
        target.pack_columns(&shape, &mut columns, &mut |bytes| keep(&mut by_columns, bytes)).unwrap().unwrap();
        assert!(by_rows.len() == target.packed_filter_bytes(&shape) && by_rows == by_columns, "{isa}: {shape:?}");
    }
}

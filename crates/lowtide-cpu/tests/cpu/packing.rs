//! Tests that a filter packs to the same bytes however it is stored, and whether it is streamed or packed in place.

use lowtide_compile::{Backend, Options, compile};
use lowtide_cpu::{CpuBackend, CpuOptions, Isa};
use lowtide_ir::{Array, Builder, Constant, DType, Graph, Layout, Scalar, Storage, TensorType, WindowAxis};

use crate::support::on_each_isa;

/// A scaled convolution whose filter is stored with its axes in `order`, one byte off its alignment.
fn layer([groups, outputs, inputs, side]: [usize; 4], order: &[usize], dtype: DType) -> Graph {
    let layout = Layout::ordered(&[groups * outputs, inputs, side, side], order);
    let (size, mut bytes) = (dtype.size(), vec![0; 1 + dtype.size() * layout.elements()]);
    // Every type holds these whole numbers exactly, and their period differs from the length of any row.
    let values = Array::from_fn(TensorType::new(dtype, [251]).unwrap(), |index| Scalar::Int(index as i64 + 1));
    for (value, position) in values.bytes().chunks(size).cycle().zip(layout.positions()) {
        bytes[1 + size * position..][..size].copy_from_slice(value);
    }
    let storage = Storage::from(bytes).window(1, (size * layout.elements()) as u64).unwrap();
    let mut builder = Builder::new();
    let x = builder.input(TensorType::new(DType::F32, [1, groups * inputs, side, side]).unwrap());
    let filter = builder.constant(Constant::stored(storage, dtype, layout).unwrap());
    let filter = builder.cast(filter, DType::F32).unwrap();
    let y = builder.conv(x, filter, &[WindowAxis { size: side, ..WindowAxis::POINT }; 2], groups).unwrap();
    let factors = builder.tabulate(DType::F32, &[groups * outputs, 1, 1], |row| Scalar::Int(row as i64 + 2)).unwrap();
    let y = builder.mul(y, factors).unwrap();
    builder.finish(vec![y])
}

on_each_isa!(filters_pack_alike_every_way);
fn filters_pack_alike_every_way(isa: Isa) {
    // Each shape is groups, outputs, inputs and window size. They cover whole, partial and unpadded panels, filters of
    // several parts, and tiny groups.
    let shapes =
        [[1, 64, 8, 3], [1, 70, 5, 3], [1, 3, 2000, 1], [1, 250, 500, 3], [3, 20, 4, 3], [37, 1, 1, 5], [9, 2, 2, 3]];
    for shape in shapes {
        let backend = CpuBackend::new(CpuOptions { threads: 3, isa: Some(isa) }).unwrap();
        let (target, mut lane) = (backend.target(None).unwrap(), backend.open_lane().unwrap());
        let by_columns = [DType::F32, DType::F16, DType::BF16].map(|dtype| ([2, 3, 1, 0], dtype));
        let mut pack = |(order, dtype): ([usize; 4], DType)| {
            let plan = compile(&layer(shape, &order, dtype), &*target, &Options::default()).unwrap();
            let ([filter], mut streamed) = (&plan.weights[..], Vec::new()) else { panic!("the factors are apart") };
            let mut append = |bytes: &[u8]| {
                streamed.extend_from_slice(bytes);
                Ok(())
            };
            filter.write(&*target, &Default::default(), &mut append).unwrap();
            let mut in_place = vec![f32::NAN; filter.bytes / 4];
            assert!(
                filter.pack_in_place(&mut *lane, &Default::default(), bytemuck::cast_slice_mut(&mut in_place)).unwrap()
            );
            assert!(bytemuck::cast_slice::<_, u8>(&in_place) == streamed, "{isa}: {shape:?} in the order {order:?}");
            streamed
        };
        let by_rows = pack(([0, 1, 2, 3], DType::F32));
        assert!(by_columns.into_iter().all(|form| pack(form) == by_rows), "{isa}: {shape:?}");
    }
}

//! Tests layouts, constants, the builder's limits and the text form of a graph. What operators compute is tested
//! against the frameworks, through the importers.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use lowtide_error::{ErrorKind, Result};
use lowtide_ir::{Builder, ByteSource, Constant, DType, Layout, ReduceOp, Scalar, Span, Storage, TensorType};
use proptest::prelude::*;

/// Generates a permuted, strided and possibly reversed view of a buffer with four axes.
fn views(longest: usize) -> impl Strategy<Value = Layout> {
    let axis = (1..=longest, prop_oneof![Just(1), Just(1), -2..=2i64].prop_filter("a step moves", |step| *step != 0));
    (prop::array::uniform4(axis), Just(vec![0, 1, 2, 3]).prop_shuffle()).prop_map(|(axes, order)| {
        let spans = axes.map(|(size, step)| Span::python(size, None, None, step).unwrap());
        Layout::contiguous(&axes.map(|(size, _)| size)).region(spans).permuted(&order)
    })
}

fn counting(elements: usize) -> Vec<u8> {
    (0..elements as i32).flat_map(i32::to_le_bytes).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_reshaped_view_keeps_every_element_in_order(layout in views(4), first in 1..5usize, second in 1..5usize) {
        let elements = layout.elements();
        let sizes = if elements % (first * second) == 0 { [first, second] } else { [layout.shape[0], 1] };
        if let Some(view) = layout.reshaped(&[sizes[0], sizes[1], elements / sizes[0] / sizes[1]]) {
            prop_assert!(view.positions().eq(layout.positions()));
        }
        let with_ones = layout.reshaped(&[&[1], &layout.shape[..], &[1]].concat());
        prop_assert!(with_ones.is_some_and(|view| view.positions().eq(layout.positions())));
    }

    #[test]
    fn any_stored_view_is_read_right(layout in views(28)) {
        let file = Storage::from(counting(layout.extent().end as usize));
        let array = Constant::stored(file, DType::I32, layout.clone()).unwrap().read().unwrap();
        prop_assert!(array.as_slice::<i32>().iter().map(|&value| value as usize).eq(layout.positions()));
    }
}

#[test]
fn a_view_outside_its_storage_is_refused() {
    for (strides, offset) in [([5, 1], 1), ([6, 1], 0), ([-5, 1], 0), ([isize::MAX, isize::MAX], 0)] {
        let layout = Layout { shape: vec![4, 5], strides: strides.to_vec(), offset };
        assert_eq!(Constant::stored(counting(20).into(), DType::I32, layout).unwrap_err().kind(), ErrorKind::Model);
    }
}

/// A source that counts the bytes that are read from it.
struct CountingSource(Vec<u8>, AtomicUsize);

impl ByteSource for CountingSource {
    fn size(&self) -> u64 {
        self.0.size()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.1.fetch_add(buffer.len(), Ordering::SeqCst);
        self.0.read_at(offset, buffer)
    }
}

#[test]
fn folding_reads_nothing_until_asked_and_shared_parts_once() -> Result<()> {
    let file = Arc::new(CountingSource(counting(100), AtomicUsize::new(0)));
    let mut builder = Builder::new();
    let mut x = builder.constant(Constant::stored(Storage::new(file.clone()), DType::I32, Layout::contiguous(&[100]))?);
    for _ in 0..20 {
        x = builder.add(x, x)?;
    }
    assert_eq!(file.1.load(Ordering::SeqCst), 0);
    assert_eq!(builder.value(x)?.unwrap().get(3), Scalar::Int(3 << 20));
    assert_eq!(file.1.load(Ordering::SeqCst), 400);
    Ok(())
}

#[test]
fn a_trace_has_limits() -> Result<()> {
    let mut builder = Builder::new();
    assert_eq!(builder.full(DType::F32, &[1 << 30, 1 << 30], 0.0).unwrap_err().kind(), ErrorKind::MemoryLimit);
    let ones = builder.full(DType::F32, &[1000, 1000], 1.0)?;
    let product = builder.matmul(ones, ones)?;
    let total = builder.reduce(ReduceOp::Sum, product, &[0, 1], false)?;
    assert!(builder.value(total).unwrap_err().message().contains("steps to read"));
    assert!(builder.mul(ones, ones).is_err(), "an overdrawn budget stays so");
    let table = Builder::new().tabulate(DType::I64, &[1 << 25], |_| unreachable!("it is refused before it is made"));
    assert!(table.unwrap_err().message().contains("208 MiB"));
    Ok(())
}

#[test]
fn a_constant_that_keeps_doubling_is_left_to_the_plan() -> Result<()> {
    let mut builder = Builder::new();
    let mut x = builder.tabulate(DType::F32, &[1 << 10], |index| Scalar::Int(index as i64))?;
    while builder.node(x).constant.is_some() {
        x = builder.concat(&[x, x], 0)?;
    }
    assert_eq!(builder.ty(x).bytes(), 128 << 20);
    let total = builder.reduce(ReduceOp::Sum, x, &[0], false)?;
    assert!(builder.value(total).unwrap_err().message().contains("limit on folding"));
    Ok(())
}

#[test]
fn a_message_stays_short_whatever_it_quotes() {
    let error = lowtide_error::error!(Model, "`{}` is missing", "é".repeat(1 << 20)).at("a layer");
    assert!(error.message().len() < 9000);
    assert!(error.message().starts_with("a layer: `éé") && error.message().ends_with("éé` is missing"));
}

#[test]
fn statistics_are_right_where_the_mean_is_rounded_and_squares_leave_f32() -> Result<()> {
    let statistics = |low: f32, high: f32| -> Result<[f64; 2]> {
        let mut builder = Builder::new();
        let x = builder.tabulate(DType::F32, &[10], |index| Scalar::Float([low, high][index % 2].into()))?;
        let results = [builder.variance(x, &[0], 0.0)?, builder.standard_deviation(x, &[0], 0.0)?];
        Ok(results.map(|result| builder.value(result).unwrap().unwrap().get(0).to_f64()))
    };
    assert_eq!(statistics(8_388_608.0, 8_388_609.0)?, [0.25, 0.5]);
    assert_eq!(statistics(f32::MAX, f32::MAX)?, [0.0, 0.0]);
    assert_eq!(statistics(-1e30, 1e30)?, [f64::INFINITY, 1e30f32.into()]);
    assert_eq!(statistics(-1e-30, 1e-30)?, [0.0, 1e-30f32.into()]);
    Ok(())
}

#[test]
fn names_from_a_file_are_printed_as_inert_text() -> Result<()> {
    let mut builder = Builder::new();
    builder.set_origin("a\n%9: \"b\"\x1b[2J\u{202e}");
    let condition = builder.input(TensorType::new(DType::Bool, [2])?);
    builder.set_origin("");
    builder.check(condition, "one\rtwo")?;
    let text = builder.finish(vec![condition]).to_string();
    let expected = [
        r#"%0: 2:bool = Input(0) from "a\n%9: \"b\"\u{1b}[2J\u{202e}""#,
        r#"%1: 2:bool = Check(%0) message="one\rtwo""#,
        "return %0",
    ];
    assert_eq!(text, expected.join("\n"));
    Ok(())
}

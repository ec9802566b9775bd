//! Tests the error bound that docs/cpu.md gives for Winograd's method.

use lowtide_compile::Backend;
use lowtide_cpu::Isa;
use lowtide_ir::{Array, Builder, Graph, WindowAxis, evaluate};

use crate::support::{backends, floats, on_each_isa, run};

const CHANNELS: usize = 32;
const SIDE: usize = 30;
const BOUND: f64 = 1e-4;

/// A repeatable pseudo-random value from -1 to 1.
fn noise(at: usize) -> f32 {
    (lowtide_ir::fingerprint(&at) as u32 >> 8) as f32 / (1 << 23) as f32 - 1.0
}

/// An input of noise, in which each pixel is multiplied by `scale` of that pixel's number.
fn picture(scale: impl Fn(usize) -> f32) -> Array {
    floats(&[1, CHANNELS, SIDE, SIDE], |at| noise(at) * scale(at % (SIDE * SIDE)))
}

fn layer(filter: &Array) -> Graph {
    let mut builder = Builder::new();
    let (x, filter) = (builder.input(picture(|_| 0.0).ty().clone()), builder.literal(filter.clone()));
    let y = builder.conv(x, filter, &[WindowAxis { size: 3, padding: [1; 2], ..WindowAxis::POINT }; 2], 1).unwrap();
    builder.finish(vec![y])
}

fn filter() -> Array {
    floats(&[CHANNELS, CHANNELS, 3, 3], |at| noise(!at))
}

/// The Euclidean norm of each pixel's window.
fn window_norms(input: &Array) -> Vec<f64> {
    let (values, near) = (input.to_f64s(), |at: usize| at.saturating_sub(1)..SIDE.min(at + 2));
    let energy = |pixel: usize| values[pixel..].iter().step_by(SIDE * SIDE).map(|x| x * x).sum::<f64>();
    let window = |at: usize| near(at / SIDE).flat_map(move |y| near(at % SIDE).map(move |x| y * SIDE + x));
    (0..SIDE * SIDE).map(|at| window(at).map(energy).sum::<f64>().sqrt()).collect()
}

on_each_isa!(each_error_is_small_beside_its_own_window);
fn each_error_is_small_beside_its_own_window(isa: Isa) {
    // The peaks lie on both sides of the contrast at which patches go to the direct method. The extremes have
    // backgrounds whose squares are zero, underflow or overflow.
    let peaks = [20.0, 35.0, 45.0, 90.0, 1e3, 1e6].map(|peak| (peak, 1.0));
    let extremes = [(1.0, 0.0), (1.0, 1e-25), (1e-22, 1e-27), (1e-25, 1e-25), (1e30, 1e22)];
    for (peak, background) in peaks.into_iter().chain(extremes) {
        assert_within_bound(isa, &filter(), &picture(|pixel| if pixel % 67 == 0 { peak } else { background }));
    }
    // Terms of one sign give the largest sums, and so the largest errors.
    let positive = |array: Array| floats(array.shape(), |at| array.as_slice::<f32>()[at].abs());
    for (peak, _) in peaks {
        let input = picture(|pixel| if pixel % 67 == 0 { peak } else { 1.0 });
        assert_within_bound(isa, &positive(filter()), &positive(input));
    }
}

#[track_caller]
fn assert_within_bound(isa: Isa, filter: &Array, input: &Array) {
    let (graph, weights, window_norms) = (layer(filter), filter.to_f64s(), window_norms(input));
    let norm = |row: &[f64]| row.iter().map(|weight| weight * weight).sum::<f64>().sqrt();
    let sizes = weights
        .chunks(9 * CHANNELS)
        .map(norm)
        .flat_map(|filter| window_norms.iter().map(move |window| filter * window));
    let (sizes, expected) =
        (Vec::from_iter(sizes), evaluate::run(&graph, std::slice::from_ref(input)).unwrap()[0].to_f64s());
    for backend in backends(isa) {
        for (at, actual) in run(&backend, &graph, input).into_iter().enumerate() {
            let error = (f64::from(actual) - expected[at]).abs();
            assert!(error <= BOUND * sizes[at], "{:e} at {at} on {}", error / sizes[at], backend.name());
        }
    }
}

on_each_isa!(only_the_patches_around_a_mark_change_their_method);
fn only_the_patches_around_a_mark_change_their_method(isa: Isa) {
    let graph = layer(&filter());
    for (backend, mark) in backends(isa).flat_map(|backend| [(backend, 1e6), (backend, f32::NAN)]) {
        let [plain, marked] =
            [1.0, mark].map(|mark| run(&backend, &graph, &picture(|pixel| if pixel == SIDE + 1 { mark } else { 1.0 })));
        let reach =
            (0..plain.len()).filter(|&at| plain[at] != marked[at]).map(|at| (at / SIDE % SIDE).max(at % SIDE)).max();
        // The mark is in the windows of the first three rows and columns. A change in the fourth shows that the whole
        // patch changed its method.
        assert_eq!(reach, Some(3), "{mark} on {}", backend.name());
    }
}

on_each_isa!(weights_that_overflow_a_transform_give_finite_results);
fn weights_that_overflow_a_transform_give_finite_results(isa: Isa) {
    let filter = floats(&[CHANNELS, CHANNELS, 3, 3], |at| if at < 9 { 1e38 } else { noise(!at) });
    let (graph, input) = (layer(&filter), picture(|_| 1e-3));
    for backend in backends(isa) {
        assert!(run(&backend, &graph, &input).iter().all(|sum| sum.is_finite()), "{}", backend.name());
    }
}

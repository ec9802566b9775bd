//! Reference implementations of convolution, pooling and resampling.
//!
//! Images are row-major `[N, C, H, W]`. Each output element is computed directly from the taps of its window, and sums
//! are accumulated in f64.

use super::lines;
use crate::array::Array;
use crate::op::{PoolKind, Window, WindowAxis};

/// Lists, for each output position on an axis, the (tap, input index) pairs that fall inside the input.
fn taps(axis: &WindowAxis, input: usize, output: usize, transposed: bool) -> Vec<Vec<(usize, usize)>> {
    let mut taps = vec![Vec::new(); output];
    let (moving, fixed) = if transposed { (input, output) } else { (output, input) };
    for (position, tap) in (0..moving).flat_map(|position| (0..axis.size).map(move |tap| (position, tap))) {
        match usize::try_from(axis.source(position, tap)).ok().filter(|&other| other < fixed) {
            Some(other) if transposed => taps[other].push((tap, position)),
            Some(other) => taps[position].push((tap, other)),
            None => {}
        }
    }
    taps
}

pub fn conv(x: &Array, weights: &Array, window: &Window, groups: usize, transposed: bool, result: &mut Array) {
    let (&[_, channels, height, width], &[_, outputs, out_height, out_width]) = (x.shape(), result.shape()) else {
        unreachable!("the builder makes 2-D convolutions only")
    };
    let (rows, columns) =
        (taps(&window[0], height, out_height, transposed), taps(&window[1], width, out_width, transposed));
    let (group_inputs, plane, kernel) = (channels / groups, height * width, window[0].size * window[1].size);
    let (x, weights) = (x.as_slice::<f32>(), weights.as_slice::<f32>());
    for (n, target) in result.as_slice_mut::<f32>().chunks_mut(out_height * out_width).enumerate() {
        let (image, output) = (n / outputs, n % outputs);
        let x = &x[(image * channels + output / (outputs / groups) * group_inputs) * plane..];
        let filter = &weights[output * group_inputs * kernel..];
        for (pixel, target) in target.iter_mut().enumerate() {
            let mut sum = 0.0;
            for &(tap_y, y) in &rows[pixel / out_width] {
                for &(tap_x, at) in &columns[pixel % out_width] {
                    for channel in 0..group_inputs {
                        let weight = filter[channel * kernel + tap_y * window[1].size + tap_x];
                        sum += f64::from(x[channel * plane + y * width + at]) * f64::from(weight);
                    }
                }
            }
            *target = sum as f32;
        }
    }
}

pub fn pool(x: &Array, window: &Window, kind: PoolKind, result: &mut Array) {
    let (&[_, _, height, width], &[_, _, out_height, out_width]) = (x.shape(), result.shape()) else {
        unreachable!("the builder makes 2-D pooling only")
    };
    let (rows, columns) = (taps(&window[0], height, out_height, false), taps(&window[1], width, out_width, false));
    let within_padding = |axis: &WindowAxis, size: usize, position: usize| {
        (0..axis.size).filter(|&tap| axis.source(position, tap) < (size + axis.padding[1]) as isize).count()
    };
    let planes = x.as_slice::<f32>().chunks(height * width);
    for (plane, target) in planes.zip(result.as_slice_mut::<f32>().chunks_mut(out_height * out_width)) {
        for (pixel, target) in target.iter_mut().enumerate() {
            let (row, column) = (pixel / out_width, pixel % out_width);
            let values =
                rows[row].iter().flat_map(|(_, y)| columns[column].iter().map(move |(_, x)| plane[y * width + x]));
            *target = match kind {
                PoolKind::Max => {
                    values.fold(f32::NEG_INFINITY, |best, x| if x > best || x.is_nan() { x } else { best })
                }
                PoolKind::Average { count_padding } => {
                    let count = if count_padding {
                        within_padding(&window[0], height, row) * within_padding(&window[1], width, column)
                    } else {
                        rows[row].len() * columns[column].len()
                    };
                    (values.map(f64::from).sum::<f64>() / count as f64) as f32
                }
            };
        }
    }
}

pub fn resample(x: &Array, indices: &Array, weights: &Array, axis: usize, result: &mut Array) {
    let taps = indices.shape()[1];
    for (source, target) in lines(x.shape(), axis).zip(lines(result.shape(), axis)) {
        let line: Vec<f64> = source.map(|position| x.get(position).to_f64()).collect();
        let table = indices.as_slice::<i32>().chunks(taps).zip(weights.as_slice::<f32>().chunks(taps));
        for (position, (indices, weights)) in target.zip(table) {
            let terms = indices.iter().zip(weights).filter(|(_, weight)| **weight != 0.0);
            let sum: f64 = terms.map(|(&index, &weight)| line[index as usize] * f64::from(weight)).sum();
            result.set(position, sum.into());
        }
    }
}

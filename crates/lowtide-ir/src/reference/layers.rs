//! Reference implementations of the matrix product, softmax, normalisation and attention.
//!
//! Operands are row-major f32. Sums are accumulated in f64 and rounded once.

use super::{layout_of, lines};
use crate::array::Array;
use crate::layout::Layout;
use crate::op::Attention;

pub fn matmul(a: &Array, b: &Array, result: &mut Array) {
    let shape = result.shape().to_vec();
    let [batch @ .., rows, columns] = &shape[..] else { unreachable!("a product of matrices has two axes") };
    let depth = a.shape()[a.shape().len() - 1];
    let matrices = |operand: &Array| Layout::contiguous(&operand.shape()[..operand.shape().len() - 2]).broadcast(batch);
    let pairs = matrices(a).positions().zip(matrices(b).positions());
    for ((left, right), target) in pairs.zip(result.as_slice_mut::<f32>().chunks_mut(rows * columns)) {
        let (left, right) =
            (&a.as_slice::<f32>()[left * rows * depth..], &b.as_slice::<f32>()[right * depth * columns..]);
        for (row, target) in left.chunks(depth).zip(target.chunks_mut(*columns)) {
            mix_rows(row.iter().map(|&factor| factor.into()), right, target);
        }
    }
}

/// Computes `target = Σ factors[k] * rows[k]`, where each row has the length of `target`.
fn mix_rows(factors: impl Iterator<Item = f64>, rows: &[f32], target: &mut [f32]) {
    let mut sums = vec![0.0; target.len()];
    for (factor, row) in factors.zip(rows.chunks(target.len())) {
        sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += factor * f64::from(value));
    }
    target.iter_mut().zip(sums).for_each(|(target, sum)| *target = sum as f32);
}

/// Applies `transform` to each line of `x` along `axis`, in f64.
pub fn map_lines(x: &Array, axis: usize, result: &mut Array, transform: impl Fn(&mut [f64])) {
    let (source, target, mut line) = (x.as_slice::<f32>(), result.as_slice_mut::<f32>(), vec![0.0; x.shape()[axis]]);
    for positions in lines(x.shape(), axis) {
        line.iter_mut().zip(positions.clone()).for_each(|(value, position)| *value = source[position].into());
        transform(&mut line);
        line.iter().zip(positions).for_each(|(&value, position)| target[position] = value as f32);
    }
}

pub fn softmax(line: &mut [f64], log: bool) {
    let largest = line.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let total: f64 = line.iter().map(|x| (x - largest).exp()).sum();
    line.iter_mut().for_each(|x| *x = if log { *x - largest - total.ln() } else { (*x - largest).exp() / total });
}

pub fn normalize(line: &mut [f64], epsilon: f64, centered: bool) {
    let len = line.len() as f64;
    let mean = if centered { line.iter().sum::<f64>() / len } else { 0.0 };
    let variance = line.iter().map(|x| (x - mean) * (x - mean)).sum::<f64>() / len;
    line.iter_mut().for_each(|x| *x = (*x - mean) / (variance + epsilon).sqrt());
}

pub fn attention(operands: &[&Array], options: &Attention, result: &mut Array) {
    let [query, key, value] = [0, 1, 2].map(|index| operands[index].as_slice::<f32>());
    let (&[batch, heads, queries, depth], &[_, _, keys, width]) = (operands[0].shape(), operands[2].shape()) else {
        unreachable!("the builder gives attention four axes")
    };
    let mut bias = operands.get(3).map(|bias| {
        let spread = layout_of(bias).broadcast(&[batch, heads, queries, keys]);
        spread.positions().map(|position| bias.get(position).to_f64())
    });
    for (n, (query, target)) in query.chunks(depth).zip(result.as_slice_mut::<f32>().chunks_mut(width)).enumerate() {
        let (head, row) = (n / queries, n % queries);
        let score = |(column, key): (usize, &[f32])| {
            let product: f64 = query.iter().zip(key).map(|(&q, &k)| f64::from(q) * f64::from(k)).sum();
            let score = product * f64::from(options.scale.0) + bias.as_mut().and_then(Iterator::next).unwrap_or(0.0);
            if options.causal && column > row { f64::NEG_INFINITY } else { score }
        };
        let mut scores: Vec<f64> = key[head * keys * depth..].chunks(depth).take(keys).enumerate().map(score).collect();
        if !(options.zero_masked_rows && scores.iter().all(|&score| score == f64::NEG_INFINITY)) {
            softmax(&mut scores, false);
            mix_rows(scores.into_iter(), &value[head * keys * width..], target);
        }
    }
}

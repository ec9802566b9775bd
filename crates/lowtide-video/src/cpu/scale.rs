//! Resizes an image of three-byte pixels with a triangle filter that widens when shrinking, as Pillow's bilinear filter
//! does.
//!
//! The filter is separable. For each output row, the vertical pass adds the weighted source rows into one row of `f32`,
//! and the horizontal pass then filters that row. Only as many source rows are held as the vertical filter has taps.

use crate::conversion::Conversion;

pub(super) struct Scaler {
    down: Filter,
    across: Filter,
    /// A circular buffer of the latest source rows. Row `y` is at index `y % down.taps`.
    rows: Vec<u8>,
    /// The number of the first source row that has not been produced yet.
    rows_made: usize,
    /// The result of the vertical pass. It has one spare element, so that every pixel can be read as a vector of four.
    sums: Vec<f32>,
}

/// The filter's weights along one axis.
struct Filter {
    taps: usize,
    /// For each output position, the first source position that it reads. Its `taps` weights are in `weights`.
    firsts: Vec<usize>,
    weights: Vec<f32>,
}

impl Filter {
    fn taps(source: usize, target: usize) -> usize {
        (2 * source).div_ceil(target).max(2).min(source)
    }

    fn new(source: usize, target: usize) -> Self {
        let (scale, taps) = (source as f64 / target as f64, Self::taps(source, target));
        let (radius, mut firsts, mut weights) =
            (scale.max(1.0), Vec::with_capacity(target), Vec::with_capacity(target * taps));
        for index in 0..target {
            let centre = (index as f64 + 0.5) * scale - 0.5;
            let first = (((centre - radius).floor() + 1.0) as usize).min(source - taps);
            let row = (first..first + taps).map(|at| (1.0 - (at as f64 - centre).abs() / radius).max(0.0));
            let total: f64 = row.clone().sum();
            firsts.push(first);
            weights.extend(row.map(|weight| (weight / total) as f32));
        }
        Self { taps, firsts, weights }
    }

    fn of(&self, index: usize) -> (usize, &[f32]) {
        (self.firsts[index], &self.weights[index * self.taps..][..self.taps])
    }
}

impl Scaler {
    /// Returns the heap memory that a scaler for this conversion holds.
    pub fn bytes(&Conversion { region, width, height, .. }: &Conversion) -> usize {
        let (down, across) = (Filter::taps(region.height, height), Filter::taps(region.width, width));
        3 * region.width * (down + 4) + height * (8 + 4 * down) + width * (8 + 4 * across)
    }

    pub fn new(&Conversion { region, width, height, .. }: &Conversion) -> Self {
        let (down, across) = (Filter::new(region.height, height), Filter::new(region.width, width));
        Self {
            rows: vec![0; 3 * region.width * down.taps],
            rows_made: 0,
            sums: vec![0.0; 3 * region.width + 1],
            down,
            across,
        }
    }

    /// Writes output row `y`, calling `source` for each source row that it newly needs. A picture's rows must be
    /// requested in order, starting from 0.
    pub fn row(&mut self, y: usize, source: &mut dyn FnMut(usize, &mut [u8]), row: &mut [u8]) {
        let ((first, weights), len) = (self.down.of(y), self.sums.len() - 1);
        for at in if y == 0 { first } else { first.max(self.rows_made) }..first + weights.len() {
            source(at, &mut self.rows[at % weights.len() * len..][..len]);
        }
        self.rows_made = first + weights.len();
        self.sums.fill(0.0);
        for (at, weight) in (first..).zip(weights) {
            let source = &self.rows[at % weights.len() * len..][..len];
            self.sums.iter_mut().zip(source).for_each(|(sum, &byte)| *sum += weight * f32::from(byte));
        }
        for (x, pixel) in row.as_chunks_mut().0.iter_mut().enumerate() {
            let ((first, weights), mut sum) = (self.across.of(x), [0.5; 4]);
            for (weight, four) in weights.iter().zip(self.sums[3 * first..].windows(4).step_by(3)) {
                sum = std::array::from_fn(|channel| sum[channel] + weight * four[channel]);
            }
            *pixel = [sum[0] as u8, sum[1] as u8, sum[2] as u8];
        }
    }
}

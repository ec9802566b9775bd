//! Parses the shapes of `soak`, in which any size may be a range.

use std::str::FromStr;

use crate::shape::ShapeFlag;

/// A shape with ranges, written as `[NAME=]1x8..512[/STEP][:i64]`. Both ends of a range are included.
#[derive(Clone, Debug)]
pub struct ShapeRange {
    lowest: ShapeFlag,
    /// For each axis, its step and how many steps it takes.
    axes: Vec<(usize, usize)>,
}

impl ShapeRange {
    /// Returns the number of sizes in its longest range.
    pub fn count(&self) -> usize {
        self.axes.iter().map(|(_, steps)| steps.saturating_add(1)).max().unwrap_or(1)
    }

    /// Returns the shape with every range at this fraction of its length. Equal ranges therefore stay equal, as those
    /// of tokens and their mask must.
    pub fn at(&self, share: f64) -> ShapeFlag {
        let mut flag = self.lowest.clone();
        for (size, &(step, steps)) in flag.shape.iter_mut().zip(&self.axes) {
            *size += step * ((share * steps as f64).round() as usize).min(steps);
        }
        flag
    }
}

impl FromStr for ShapeRange {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, rest) = text.split_at(text.rfind('=').map_or(0, |at| at + 1));
        // Reuse the parser of plain shapes on three copies of the text. They have each range replaced by its low end,
        // its high end and its step.
        let mut variants = [name; 3].map(str::to_owned);
        let is_range = |letter: char| letter.is_ascii_digit() || matches!(letter, '.' | '-' | '/');
        let letters: Vec<char> = rest.chars().collect();
        for word in letters.chunk_by(|a, b| is_range(*a) == is_range(*b)).map(String::from_iter) {
            let (ends, step) = word.split_once('/').unwrap_or((&word, "1"));
            let parts =
                ends.split_once("..").or(ends.split_once('-')).map_or([&*word; 3], |(low, high)| [low, high, step]);
            variants.iter_mut().zip(parts).for_each(|(variant, part)| variant.push_str(part));
        }
        let [lowest, highest, steps] = variants.map(|variant| variant.parse::<ShapeFlag>());
        let (lowest, highest, steps) = (lowest?, highest?.shape, steps?.shape);
        let axis = |(axis, &low): (usize, &usize)| match (highest.get(axis)?.checked_sub(low)?, *steps.get(axis)?) {
            (0, _) => Some((0, 0)),
            (distance, step) => Some((step, distance.checked_div(step)?)),
        };
        let axes = lowest.shape.iter().enumerate().map(axis).collect::<Option<Vec<_>>>();
        let axes = axes.filter(|axes| axes.len() == highest.len());
        Ok(Self {
            axes: axes.ok_or("write a range from low to high, as in 8..512 or, with a step, 64..512/32")?,
            lowest,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_move_together_from_end_to_end() {
        let range: ShapeRange = "a-1..2:0=1x3x64..130/32x8-10:i64".parse().unwrap();
        assert_eq!([0.0, 0.5, 1.0].map(|share| range.at(share).shape), [[1, 3, 64, 8], [1, 3, 96, 9], [1, 3, 128, 10]]);
        assert_eq!((range.count(), range.at(0.0)), (3, "a-1..2:0=1x3x64x8:i64".parse().unwrap()));
        assert_eq!("(2, 0)".parse::<ShapeRange>().unwrap().at(1.0).shape, [2, 0]);
        for text in ["9..8", "1x..8", "8..", "1,8..", "1..8/0", "1..8/", "-1x3", "1..2..3", "4/2"] {
            assert!(text.parse::<ShapeRange>().is_err(), "{text}");
        }
    }
}

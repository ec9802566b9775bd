//! Numbers of bytes, as people write them.

use std::fmt;
use std::str::FromStr;

/// Prints as `166.3 MiB`, and parses `512M`, `1.5 GiB`, `200MB` and `4096`.
///
/// `K`, `M`, `G` and `T`, alone or with `i` or `iB`, are powers of 1024, as in Docker. With `B` they are powers of 1000.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Bytes(pub usize);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes = self.0 as f64;
        f.pad(&match self.0 {
            0..1024 => format!("{bytes} B"),
            1024..0x10_0000 => format!("{:.1} KiB", bytes / 1024.0),
            0x10_0000..0x2_8000_0000 => format!("{:.1} MiB", bytes / 1024f64.powi(2)),
            _ => format!("{:.1} GiB", bytes / 1024f64.powi(3)),
        })
    }
}

/// Text that is not a size.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NotASize(String);

impl fmt::Display for NotASize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:?} is not a size. Write a number with a point for decimals and a unit, such as 512M or 1.5 GiB",
            self.0
        )
    }
}

impl std::error::Error for NotASize {}

impl FromStr for Bytes {
    type Err = NotASize;

    fn from_str(text: &str) -> Result<Self, NotASize> {
        let lower = text.trim().replace('_', "").to_ascii_lowercase();
        let (number, unit) =
            lower.split_at(lower.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(lower.len()));
        let unit = unit.trim_start();
        let power =
            |prefix| ["k", "m", "g", "t"].iter().position(|&known| known == prefix).map(|index| index as i32 + 1);
        let factor = match unit.split_at_checked(1) {
            _ if matches!(unit, "" | "b" | "byte" | "bytes") => Some(1.0),
            Some((prefix, "" | "i" | "ib")) => power(prefix).map(|power| 1024f64.powi(power)),
            Some((prefix, "b")) => power(prefix).map(|power| 1000f64.powi(power)),
            _ => None,
        };
        match (number.parse::<f64>(), factor) {
            (Ok(number), Some(factor))
                if number * factor < 2f64.powi(62) && (factor > 1.0 || number.fract() == 0.0) =>
            {
                Ok(Self((number * factor).round() as usize))
            }
            _ => Err(NotASize(text.to_owned())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_what_people_type() {
        let sizes =
            [("512M", 512 << 20), ("1.5 GiB", 3 << 29), (" 2g ", 2 << 30), ("200MB", 200_000_000), ("64Ki", 65536)];
        for (text, bytes) in sizes.into_iter().chain([("4096", 4096), ("1_000 bytes", 1000), ("1\u{a0}GiB", 1 << 30)]) {
            assert_eq!(text.parse(), Ok(Bytes(bytes)), "{text}");
        }
        for text in ["", "M", "-1G", "1,5G", "1.5", "12 parsecs", "1e400", "99999999999T", "1é"] {
            assert!(text.parse::<Bytes>().is_err(), "{text}");
        }
    }

    #[test]
    fn prints_in_the_nearest_unit() {
        let printed = [12, 1536, 174_378_189, 3 << 30, 80 << 30].map(|bytes| Bytes(bytes).to_string());
        assert_eq!(printed, ["12 B", "1.5 KiB", "166.3 MiB", "3072.0 MiB", "80.0 GiB"]);
    }
}

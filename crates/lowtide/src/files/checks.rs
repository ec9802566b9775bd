//! The checksums that a file gives for parts of itself, until they have been verified.
//!
//! A CRC of a whole can be worked out from those of its parts. So each reading thread sums what it has just read, while
//! that is in its cache, and the parts are joined afterwards.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use lowtide_error::{Result, ensure};
use lowtide_ir::Checksum;
use sha1::{Digest, Sha1};

/// The checks by the start of their range. Ranges never overlap, so no file can make a byte be summed twice.
#[derive(Default)]
pub(super) struct Checks(BTreeMap<usize, Check>);

pub(super) struct Check {
    pub range: Range<usize>,
    checksum: Checksum,
    /// What the range holds, in the user's words.
    name: String,
}

/// The CRC of what one thread reads of a check's range.
pub(super) struct Part {
    pub range: Range<usize>,
    /// Where the check's range starts.
    check: usize,
    crc: Checksum,
}

impl Checks {
    pub fn add(&mut self, range: Range<usize>, checksum: Checksum, name: String, path: &Path) -> Result<()> {
        if let Some(other) = self.overlapping(range.clone()).next() {
            ensure!(
                other.range == range && other.checksum == checksum,
                Model,
                "{} is damaged: {name} overlaps {}. Copy, download or export it again",
                path.display(),
                other.name
            );
        } else if !range.is_empty() {
            self.0.insert(range.start, Check { range, checksum, name });
        }
        Ok(())
    }

    /// The checks whose ranges overlap `range`, from the last to the first.
    pub fn overlapping(&self, range: Range<usize>) -> impl Iterator<Item = &Check> {
        let earlier = self.0.range(..range.end).rev().map(|(_, check)| check);
        earlier.take_while(move |check| !range.is_empty() && check.range.end > range.start)
    }

    pub fn take(&mut self, start: usize) -> Option<Check> {
        self.0.remove(&start)
    }

    pub fn put_back(&mut self, check: Check) {
        self.0.insert(check.range.start, check);
    }

    /// Cuts the CRCs' ranges at every multiple of `share`, in order.
    pub fn parts(&self, share: usize) -> Vec<Part> {
        let mut parts = Vec::new();
        for (&check, Check { range, checksum, .. }) in &self.0 {
            let Some(crc) = empty_crc(*checksum) else { continue };
            for index in range.start / share..range.end.div_ceil(share) {
                let range = range.start.max(index * share)..range.end.min((index + 1) * share);
                parts.push(Part { range, check, crc });
            }
        }
        parts
    }

    /// Verifies and forgets the checks that `parts` were cut from.
    pub fn settle(&mut self, parts: &[Part], path: &Path) -> Result<()> {
        for parts in parts.chunk_by(|a, b| a.check == b.check) {
            let crc = parts[1..].iter().fold(parts[0].crc, |crc, part| join(crc, part.crc, part.range.len()));
            self.0[&parts[0].check].compare(crc, path)?;
            self.0.remove(&parts[0].check);
        }
        Ok(())
    }
}

impl Check {
    /// Verifies this check. `read` must call its argument with the range's bytes, in order.
    pub fn verify(&self, path: &Path, read: impl FnOnce(&mut dyn FnMut(&[u8])) -> Result<()>) -> Result<()> {
        let Some(mut crc) = empty_crc(self.checksum) else {
            let mut sha1 = Sha1::new();
            read(&mut |bytes| sha1.update(bytes))?;
            return self.compare(Checksum::Sha1(sha1.finalize().into()), path);
        };
        read(&mut |bytes| append(&mut crc, bytes))?;
        self.compare(crc, path)
    }

    fn compare(&self, found: Checksum, path: &Path) -> Result<()> {
        ensure!(
            found == self.checksum,
            Model,
            "{} is damaged: {} fails its checksum. Copy, download or export it again",
            path.display(),
            self.name
        );
        Ok(())
    }
}

/// Adds `bytes`, which lie at `offset` in the file, to the `parts` that they belong to. It allocates nothing.
pub(super) fn sum(parts: &mut [Part], offset: usize, bytes: &[u8]) {
    let (first, end) = (parts.partition_point(|part| part.range.end <= offset), offset + bytes.len());
    for Part { range, crc, .. } in parts[first..].iter_mut().take_while(|part| part.range.start < end) {
        append(crc, &bytes[range.start.max(offset) - offset..range.end.min(end) - offset]);
    }
}

/// The CRC of no bytes, if `like` is a CRC.
fn empty_crc(like: Checksum) -> Option<Checksum> {
    match like {
        Checksum::Crc32(_) => Some(Checksum::Crc32(0)),
        Checksum::Crc32c(_) => Some(Checksum::Crc32c(0)),
        Checksum::Sha1(_) => None,
    }
}

fn append(crc: &mut Checksum, bytes: &[u8]) {
    match crc {
        Checksum::Crc32(crc) => {
            let mut hasher = crc32fast::Hasher::new_with_initial(*crc);
            hasher.update(bytes);
            *crc = hasher.finalize();
        }
        Checksum::Crc32c(crc) => *crc = crc32c::crc32c_append(*crc, bytes),
        Checksum::Sha1(_) => unreachable!("only CRCs are summed in parts"),
    }
}

fn join(first: Checksum, second: Checksum, second_len: usize) -> Checksum {
    match (first, second) {
        (Checksum::Crc32(first), Checksum::Crc32(second)) => {
            let mut hasher = crc32fast::Hasher::new_with_initial(first);
            hasher.combine(&crc32fast::Hasher::new_with_initial_len(second, second_len as u64));
            Checksum::Crc32(hasher.finalize())
        }
        (Checksum::Crc32c(first), Checksum::Crc32c(second)) => {
            Checksum::Crc32c(crc32c::crc32c_combine(first, second, second_len))
        }
        _ => unreachable!("the parts of a check have its kind of CRC"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The check values that the catalogue of CRCs gives for these nine bytes.
    const DIGITS: &[u8] = b"123456789";
    const CHECKSUMS: [Checksum; 2] = [Checksum::Crc32(0xcbf4_3926), Checksum::Crc32c(0xe306_9283)];

    fn settled(file: &[u8], checksum: Checksum, share: usize) -> Result<()> {
        let (mut checks, path) = (Checks::default(), Path::new("model"));
        checks.add(2..11, checksum, "first".into(), path)?;
        checks.add(11..20, checksum, "second".into(), path)?;
        let mut parts = checks.parts(share);
        file.chunks(3).enumerate().for_each(|(index, bytes)| sum(&mut parts, 3 * index, bytes));
        checks.settle(&parts, path)
    }

    #[test]
    fn a_crc_is_the_same_however_its_range_is_cut() {
        let sound = [b"..", DIGITS, DIGITS, b"."].concat();
        let damaged = [b"..", DIGITS, b"123456780."].concat();
        for (checksum, share) in CHECKSUMS.into_iter().flat_map(|checksum| (1..22).map(move |share| (checksum, share)))
        {
            settled(&sound, checksum, share).unwrap();
            assert!(settled(&damaged, checksum, share).unwrap_err().message().contains("second fails its checksum"));
        }
    }

    #[test]
    fn ranges_may_repeat_but_not_overlap() {
        let mut checks = Checks::default();
        let mut add = |range, checksum| checks.add(range, checksum, String::new(), Path::new("model")).is_ok();
        let [a, b] = CHECKSUMS;
        assert_eq!([add(4..8, a), add(4..8, a), add(8..9, b), add(6..6, b)], [true; 4]);
        assert_eq!([add(4..8, b), add(0..5, a), add(5..6, a), add(0..20, a)], [false; 4]);
    }
}

//! Tests that a damaged PyTorch file gives an error, and never a panic, a hang or a stack overflow.

use std::panic::{AssertUnwindSafe, catch_unwind};

use lowtide_error::ErrorKind::{Model, Unsupported};
use lowtide_error::Result;
use lowtide_ir::DType;

use crate::support::{Call, assert_refused, calls, fixture, open_bytes, trace, unzip, zeros, zip};

/// Set `LOWTIDE_DAMAGE_ROUNDS` for a longer search.
fn rounds() -> usize {
    std::env::var("LOWTIDE_DAMAGE_ROUNDS").map_or(100, |rounds| rounds.parse().unwrap())
}

struct Random(u64);

impl Random {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % limit
    }

    fn damage_bytes(&mut self, bytes: &mut Vec<u8>) {
        let at = self.below(bytes.len());
        match self.below(4) {
            0 => bytes.truncate(at),
            1 => _ = bytes.remove(at),
            2 => bytes[at] = self.below(256) as u8,
            _ => bytes[at] ^= 1 << self.below(8),
        }
    }

    /// Keeps the text well formed, so that the damage reaches the operators.
    fn damage_number(&mut self, text: &mut Vec<u8>) {
        const NUMBERS: [&str; 9] =
            ["0", "1", "-1", "2", "5", "-7", "4294967296", "9223372036854775807", "-9223372036854775808"];
        let starts: Vec<usize> =
            (1..text.len()).filter(|&at| text[at].is_ascii_digit() && b" [(".contains(&text[at - 1])).collect();
        if let Some(&start) = starts.get(self.below(starts.len().max(1))) {
            let digits = text[start..].iter().take_while(|byte| byte.is_ascii_digit()).count();
            text.splice(start..start + digits, NUMBERS[self.below(NUMBERS.len())].bytes());
        }
    }
}

/// Opens and traces each damaged file, so that one run reports every panic.
fn assert_survives<'a>(files: impl Iterator<Item = (&'a Call, Vec<u8>)>) {
    let outcomes = files.map(|(call, bytes)| {
        let attempt = || open_bytes(&bytes).and_then(|program| trace(&*program, &call.arguments)).is_err();
        catch_unwind(AssertUnwindSafe(attempt)).map_err(|_| &call.file)
    });
    let outcomes: Vec<_> = outcomes.collect();
    assert_eq!(outcomes.iter().filter_map(|outcome| outcome.err()).collect::<Vec<_>>(), [""; 0], "these panicked");
    assert!(outcomes.contains(&Ok(true)), "no damage was noticed");
}

#[test]
fn damaged_archives() {
    let (mut random, calls) = (Random(1), calls("half_precision"));
    assert_survives(calls.iter().cycle().take(2 * rounds()).map(|call| {
        let mut bytes = std::fs::read(fixture(&call.file)).unwrap();
        random.damage_bytes(&mut bytes);
        (call, bytes)
    }));
}

#[test]
fn damaged_code_and_pickles() {
    let mut random = Random(2);
    let families =
        "half_precision exported_forms promotion views aliasing movement indexing reductions windows resizing layers";
    let calls: Vec<Call> = families.split(' ').flat_map(calls).collect();
    let is_read = |name: &str| [".py", "data.pkl", ".json"].iter().any(|end| name.ends_with(end));
    // Large graphs take long to parse unoptimised, and damage to their operators is the same as in TorchScript.
    let archives = calls.iter().map(|call| (call, unzip(&call.file)));
    let archives: Vec<_> =
        archives.filter(|(_, entries)| entries.iter().all(|(_, content)| content.len() < 60_000)).collect();
    assert_survives(archives.iter().cycle().take(3 * rounds()).map(|(call, entries)| {
        let mut entries = entries.clone();
        let sizes: Vec<usize> =
            entries.iter().map(|(name, content)| content.len() * usize::from(is_read(name))).collect();
        let mut position = random.below(sizes.iter().sum());
        let chosen = sizes.iter().position(|&size| position.checked_sub(size).map(|rest| position = rest).is_none());
        let (name, content) = &mut entries[chosen.unwrap()];
        if name.ends_with(".pkl") || random.below(4) == 0 {
            random.damage_bytes(content)
        } else {
            random.damage_number(content)
        }
        (*call, zip(&entries))
    }));
}

/// Traces a module whose `forward(self, x)` has the lines of `body`.
fn run_source(body: &str, pickle: &[u8]) -> Result<()> {
    let code = format!("class M(Module):\n  def forward(self, x: Tensor):\n    {}\n", body.replace('\n', "\n    "));
    let entries = [
        ("m/code/__torch__.py", code.as_bytes()),
        ("m/data.pkl", pickle),
        ("m/constants.pkl", b")."),
        ("m/version", b"3"),
    ];
    trace(&*open_bytes(&zip(&entries))?, &[zeros(DType::F32, &[2])]).map(drop)
}

#[test]
fn code_that_would_exhaust_the_stack_or_memory() {
    const MODULE: &[u8] = b"c__torch__\nM\n)\x81}b.";
    let cases = [
        ("return (self).forward(x, )".to_owned(), "levels deep"),
        (format!("return {}x{}", "[".repeat(100_000), "]".repeat(100_000)), "levels deep"),
        (format!("return x{}", ".a".repeat(100_000)), "levels deep"),
        ("for i in range(100000):\n  x = (x,)\nreturn x".to_owned(), "levels deep"),
        ("a = []\ntorch.append(a, a)\nreturn a".to_owned(), "levels deep"),
        ("for i in range(30):\n  x = (x, x)\nreturn x".to_owned(), "limit of"),
        ("return torch.mul([1], 99999999999)".to_owned(), "limit of"),
        ("return torch.unbind(torch.zeros([99999999999]))".to_owned(), "parts"),
    ];
    // This is the default stack size of a thread, which must be enough even for unoptimised code.
    let thread = std::thread::Builder::new().stack_size(2 << 20).spawn(move || {
        run_source("return x", MODULE).unwrap();
        cases.iter().for_each(|(body, words)| assert_refused(run_source(body, MODULE), Unsupported, &[words]));
        let cyclic = b"c__torch__\nM\n)\x81}(X\x01\0\0\0a]q\0h\0aub.";
        assert_refused(run_source("return self.a", cyclic), Unsupported, &["levels deep"]);
    });
    thread.unwrap().join().unwrap();
}

#[test]
fn a_pickle_only_builds_data() {
    assert_refused(run_source("return x", b"cbuiltins\nprint\n)R."), Unsupported, &["builtins.print"]);
    assert_refused(run_source("return x", b"N."), Model, &["no module"]);
}

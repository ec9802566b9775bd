//! Compares the memory that parsing charges to the budget with what the allocator really hands out.
//!
//! Set `LOWTIDE_AUDIT` to a folder to check your own models too.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::path::{Path, PathBuf};

use lowtide_import::{DiskFiles, ImportOptions};
use lowtide_ir::Budget;
use lowtide_memory::{Ledger, Workspace};

thread_local! {
    /// This thread's bytes in use, and their peak.
    static HEAP: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Counts a block as glibc lays it out, with a header of one word.
fn count(size: usize, sign: isize) {
    let bytes = sign * (size + 8).next_multiple_of(16).max(32) as isize;
    HEAP.with(|heap| heap.update(|(used, peak)| (used + bytes, peak.max(used + bytes))));
}

// SAFETY: every request is passed unchanged to `System`, which upholds the contract of `GlobalAlloc`. Counting neither
// allocates nor unwinds.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size(), 1);
        // SAFETY: `layout` has a size above zero, as `GlobalAlloc::alloc` requires of our caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(layout.size(), -1);
        // SAFETY: `GlobalAlloc::dealloc` requires our caller to pass a block of this allocator with its layout, and all
        // of those blocks come from `System`.
        unsafe { System.dealloc(pointer, layout) }
    }

    /// Counts the old block as freed first, because glibc remaps a large block and never holds both.
    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(layout.size(), -1);
        count(size, 1);
        // SAFETY: `GlobalAlloc::realloc` requires our caller to pass a valid size, and a block of this allocator with
        // its layout. All of those blocks come from `System`.
        unsafe { System.realloc(pointer, layout, size) }
    }
}

/// Pairs of byte counts: the allocator's first, and then the budget's.
#[derive(Debug)]
struct Audit {
    kept: [usize; 2],
    peak: [usize; 2],
}

fn audit(path: &Path) -> Option<Audit> {
    let ledger = Ledger::new(None);
    let workspace = Workspace::new("reading", &"model".into(), &ledger, &ledger);
    let budget = Budget::within(&workspace);
    HEAP.set((0, 0));
    let _program = lowtide_import::open_within(path, &DiskFiles, &ImportOptions::default(), &budget).ok()?;
    let (kept, peak) = HEAP.get();
    Some(Audit { kept: [kept as usize, budget.spent().bytes], peak: [peak as usize, workspace.peak()] })
}

fn models_in(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

#[test]
fn the_budget_covers_what_parsing_takes_and_keeps() {
    let extra = std::env::var_os("LOWTIDE_AUDIT").map(PathBuf::from);
    let folders = ["onnx", "tensorflow", "torch"].map(|format| Path::new("tests/fixtures").join(format));
    let mut audited = 0;
    for path in folders.iter().chain(&extra).flat_map(|folder| models_in(folder)) {
        let Some(audit) = audit(&path) else { continue };
        println!("{}: {audit:?}", path.display());
        let Audit { kept: [kept, kept_by_budget], peak: [peak, peak_by_budget] } = audit;
        assert!((kept..kept + kept / 4 + 2048).contains(&kept_by_budget), "{path:?} keeps other bytes than it counts");
        // The budget charges before allocating, its workspace grows in steps, and JSON is estimated before it is
        // parsed. So its peak may be well above the real one.
        assert!((peak..3 * peak + (128 << 10)).contains(&peak_by_budget), "{path:?} takes other bytes than it counts");
        audited += 1;
    }
    assert!(audited > 100, "only {audited} fixtures opened");
}

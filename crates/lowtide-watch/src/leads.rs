//! Suggests the usual causes of what a report found.
//!
//! A cause cannot be proved from outside the program, so each one comes with a way for the user to check it.

use crate::finding::{Finding, KindFinding};
use crate::kind::Kind;
use crate::measure::Measure;
use crate::trend::Pattern;

/// A possible cause of the growth that was seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lead {
    /// What may be wrong.
    pub cause: &'static str,
    /// How the user can confirm it or rule it out.
    pub check: &'static str,
}

const GRADIENTS: Lead = Lead {
    cause: "Results kept with gradients on: each holds every activation of its call",
    check: "See whether a kept result has a grad_fn. Run under torch.inference_mode(), or torch::InferenceMode in C++, \
            and watch again. eval() alone does not turn gradients off.",
};
const CONTEXTS: Lead = Lead {
    cause: "A CUDA context for each decoder, camera or worker process",
    check: "Each takes hundreds of MiB, so the chart shows large, equal steps as streams open, with more threads at each. \
            Give all decoders one context.",
};
const GPU_CACHE: Lead = Lead {
    cause: "Tensors that stay on the GPU, or a caching allocator that meets ever new shapes",
    check: "If torch.cuda.memory_allocated() rises too, something holds tensors. If only memory_reserved() does, it is \
            the cache: pad inputs to a few shapes.",
};
const NEVER_FREED: Lead = Lead {
    cause: "Allocations that are never freed, or a list, queue or cache with no bound",
    check: "The rate then follows the work done: halve the load and watch again. heaptrack, or tracemalloc in Python, \
            names the line that allocates.",
};
const RETAINED: Lead = Lead {
    cause: "Freed memory that malloc retains, behind blocks that are still in use",
    check: "Call malloc_trim(0) now and then, or run with MALLOC_MMAP_THRESHOLD_=131072. If the growth goes, nothing \
            was leaked.",
};
const ARENAS: Lead = Lead {
    cause: "malloc gives threads arenas of their own, and each retains what it once held",
    check: "Run with MALLOC_ARENA_MAX=1. If the growth goes, that was the cause. If it moves to the main heap, a \
            thread leaks.",
};
const LARGE_BLOCKS: Lead = Lead {
    cause: "Large buffers or mappings that are kept: arrays, frames, or mmap without munmap",
    check: "Divide the rate by the calls or frames in a second, and look for a buffer of that size. malloc maps blocks \
            from 128 KiB up, and Python's objects, jemalloc and garbage-collected heaps are of this kind too.",
};
const LIVE_THREADS: Lead = Lead {
    cause: "Threads that are started and never joined, or a new pool for each request",
    check: "They are still alive. ps -T -p PID lists them by name, and gdb or py-spy dump shows where they wait.",
};
const UNJOINED: Lead = Lead {
    cause: "Threads that have ended but were never joined or detached, and so keep their stacks",
    check: "Stacks pile up while the number of threads stays. Look for a pthread_create with no pthread_join.",
};
const DESCRIPTORS: Lead = Lead {
    cause: "Files, sockets or pipes that are never closed",
    check: "ls -l /proc/PID/fd shows what they are. At the limit of ulimit -n, opening anything fails.",
};
const FILES: Lead = Lead {
    cause: "Files that are mapped again and again, or one large file that is being read through",
    check: "If the number of mappings stays, it is one file, whose clean pages the kernel takes back when it needs them. \
            Otherwise /proc/PID/maps names the files.",
};
const SHARED: Lead = Lead {
    cause: "Shared or pinned buffers that are kept, such as batches from a data loader's workers",
    check: "Look in /dev/shm and /proc/PID/maps. Copy what you keep from a batch, so that its buffer can go.",
};
const RESERVED: Lead = Lead {
    cause: "Mappings that are made, hardly touched and never unmapped",
    check: "Compare two copies of /proc/PID/maps. They cost little until vm.max_map_count or ulimit -v is reached.",
};
const WARM_UP: Lead = Lead {
    cause: "A warm-up: libraries, weights, pools and caches that fill once",
    check: "A longer run then ends at the same level. If the level is too high, start with the largest kind.",
};
const CYCLES: Lead = Lead {
    cause: "Batches, child processes, or a garbage collector that frees in bursts",
    check: "The floor stays, so this is no leak. The peak is what must fit: lower it with smaller batches or earlier \
            collection.",
};

/// Returns the likely causes, the likeliest first. `main` is the finding that decides the verdict.
pub fn leads(findings: &[Finding], main: Finding, kinds: &[KindFinding], uses_torch: bool) -> Vec<Lead> {
    let grows = |measure| findings.iter().any(|finding| finding.measure == measure && finding.growth().is_some());
    let mut leads = Vec::new();
    if grows(Measure::Gpu) {
        leads.extend([GRADIENTS, CONTEXTS, GPU_CACHE]);
    }
    if grows(Measure::Threads) {
        leads.push(LIVE_THREADS);
    } else if grows(Measure::Stacks) {
        leads.push(UNJOINED);
    }
    let mut growing: Vec<_> = kinds.iter().filter_map(|found| Some((found.kind, found.per_second?))).collect();
    growing.sort_by(|a, b| b.1.total_cmp(&a.1));
    for (kind, _) in growing {
        if uses_torch && matches!(kind, Kind::MainHeap | Kind::ThreadArenas | Kind::Anonymous) {
            leads.push(GRADIENTS);
        }
        leads.extend_from_slice(match kind {
            Kind::MainHeap => &[NEVER_FREED, RETAINED],
            Kind::ThreadArenas => &[NEVER_FREED, ARENAS],
            Kind::Anonymous => &[LARGE_BLOCKS, NEVER_FREED],
            Kind::Libraries | Kind::MappedFiles => &[FILES],
            Kind::Shared => &[SHARED],
            Kind::Unreadable => &[NEVER_FREED, RETAINED, LARGE_BLOCKS],
            Kind::Stacks => &[],
        });
    }
    if grows(Measure::Descriptors) {
        leads.push(DESCRIPTORS);
    }
    if leads.is_empty() {
        leads.extend(match (main.measure, main.trend.pattern) {
            (Measure::Mappings | Measure::AddressSpace, _) => Some(RESERVED),
            (_, Pattern::Grows { .. }) => Some(NEVER_FREED),
            (_, Pattern::LevelsOff { .. }) => Some(WARM_UP),
            (_, Pattern::Sawtooth { .. }) => Some(CYCLES),
            (_, Pattern::Flat | Pattern::Surges { .. } | Pattern::TooShort) => None,
        });
    }
    let is_first = |&(at, lead): &(usize, &Lead)| !leads[..at].contains(lead);
    leads.iter().enumerate().filter(is_first).map(|(_, lead)| *lead).collect()
}

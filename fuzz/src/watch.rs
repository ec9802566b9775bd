//! Keeps the inputs that panic or take long, and lets the search go on past them.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::panic::{AssertUnwindSafe, catch_unwind, set_hook};
use std::path::PathBuf;
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use libfuzzer_sys::Corpus;

/// Inputs that take longer are not bred from, or the search would do little else.
const MAX_KEPT: Duration = Duration::from_millis(100);
/// The time in which a refusal is promised, times what the instrumentation costs in a tight loop.
const TOO_SLOW: Duration = Duration::from_secs(2 * 6);

/// Where the last panic happened, and its message.
static PANIC: Mutex<(String, String)> = Mutex::new((String::new(), String::new()));

/// Without this folder, the first panic ends the process, as `cargo fuzz run` expects.
static FINDINGS: LazyLock<Option<PathBuf>> = LazyLock::new(|| {
    let folder = std::env::var_os("LOWTIDE_FUZZ_FINDINGS")?;
    set_hook(Box::new(|panic| {
        let place = panic.location().map(ToString::to_string).unwrap_or_default();
        *PANIC.lock().unwrap() = (place, panic.payload_as_str().unwrap_or_default().to_owned());
    }));
    Some(folder.into())
});

pub fn watch(input: &[u8], exercise: impl FnOnce()) -> Corpus {
    let Some(findings) = &*FINDINGS else {
        exercise();
        return Corpus::Keep;
    };
    let start = processor_time();
    let outcome = catch_unwind(AssertUnwindSafe(exercise));
    let took = processor_time() - start;
    let (name, message) = match outcome {
        Ok(()) if took < MAX_KEPT => return Corpus::Keep,
        Ok(()) if took < TOO_SLOW => return Corpus::Reject,
        Ok(()) => (format!("slow-{:x}", hash(input)), format!("it took {took:?}")),
        Err(_) => {
            // One input for each place, and for each of the internal errors that share a place.
            let (place, message) = PANIC.lock().unwrap().clone();
            let words: String =
                message.rsplit(": ").take(1).flat_map(str::chars).filter(|c| c.is_alphabetic()).collect();
            (format!("panic-{:x}", hash((&place, words.get(..24)))), format!("{place}: {message}"))
        }
    };
    if !findings.join(&name).exists() {
        eprintln!("finding {name}: {message}");
        std::fs::write(findings.join(name), input).expect("the folder of findings can be written");
    }
    Corpus::Reject
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// A clock on the wall would blame the input for a busy machine.
fn processor_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is valid for the call, which only writes to it.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

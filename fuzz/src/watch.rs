//! Saves the inputs that panic or take too long, and lets the search continue past them.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::panic::{AssertUnwindSafe, catch_unwind, set_hook};
use std::path::PathBuf;
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use libfuzzer_sys::Corpus;

/// An input that takes longer than this is not added to the corpus, or the search would spend most of its time on it.
const MAX_KEPT: Duration = Duration::from_millis(100);
/// An input that takes longer than this is a finding. It is the 2 s in which a refusal is promised, times the slowdown
/// that instrumentation causes in a tight loop.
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
            // Keep one input for each source location, and for each of the internal errors that share a location.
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

/// Wall-clock time would blame the input for a busy machine.
fn processor_time() -> Duration {
    Duration::from_secs_f64(lowtide_os::thread_time())
}

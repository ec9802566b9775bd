//! Stands between lowtide and the CUDA driver, to fail its calls and to count what they make.
//!
//! Without a GPU it also stands in for the driver. That one computes nothing, so it shows only lifetimes and errors.

mod guest;
mod pretended;

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::{Mutex, OnceLock};

/// Every argument of the driver's is an integer or a pointer, and a function ignores those beyond its own.
type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize, usize, usize) -> c_int;

const OUT_OF_MEMORY: c_int = 2;

/// The starts of the names of the functions that make something, and of those that undo them.
const PAIRS: [[&str; 2]; 12] = [
    ["cuDevicePrimaryCtxRetain", "cuDevicePrimaryCtxRelease"],
    ["cuCtxPushCurrent", "cuCtxPopCurrent"],
    ["cuMemAlloc_", "cuMemFree_"],
    ["cuMemHostAlloc", "cuMemFreeHost"],
    ["cuMemAddressReserve", "cuMemAddressFree"],
    ["cuMemCreate", "cuMemRelease"],
    ["cuMemMap", "cuMemUnmap"],
    ["cuStreamCreate", "cuStreamDestroy"],
    ["cuEventCreate", "cuEventDestroy"],
    ["cuModuleLoadData", "cuModuleUnload"],
    ["cuGraphCreate", "cuGraphDestroy"],
    ["cuGraphInstantiate", "cuGraphExecDestroy"],
];

#[derive(Clone, Copy, PartialEq)]
pub enum Behind {
    Gpu,
    Nothing,
}

static BEHIND: OnceLock<Behind> = OnceLock::new();
static STATE: Mutex<State> =
    Mutex::new(State { functions: Vec::new(), calls_until_failure: -1, failed: None, alive: BTreeMap::new() });

struct State {
    functions: Vec<(&'static str, Option<Function>)>,
    calls_until_failure: isize,
    failed: Option<&'static str>,
    alive: BTreeMap<&'static str, isize>,
}

/// Comes before the process first opens a GPU.
pub fn step_in(behind: Behind) {
    BEHIND.get_or_init(|| behind);
}

/// Gives the process an empty kernel cache.
pub fn new_cache() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    // SAFETY: a scenario has its process to itself, and has started no thread yet.
    unsafe { std::env::set_var("LOWTIDE_CACHE_DIR", folder.path()) };
    folder
}

/// Runs `work` with its driver call number `index` failing, and names that call if it made so many.
pub fn with_failing_call(index: usize, work: impl FnOnce()) -> Option<&'static str> {
    STATE.lock().unwrap().calls_until_failure = index as isize;
    work();
    let mut state = STATE.lock().unwrap();
    state.calls_until_failure = -1;
    state.failed.take()
}

/// For each function that makes something, how many of them have not been undone.
pub fn alive() -> Vec<(&'static str, isize)> {
    STATE.lock().unwrap().alive.clone().into_iter().filter(|&(_, count)| count != 0).collect()
}

fn call(slot: usize, arguments @ [a, b, c, d, e, f, g, h]: [usize; 8]) -> c_int {
    let mut state = STATE.lock().unwrap();
    let (name, real) = state.functions[slot];
    let [makes, undoes] = [0, 1].map(|side| PAIRS.iter().find(|pair| name.starts_with(pair[side])));
    let fails = state.calls_until_failure == 0;
    state.calls_until_failure -= 1;
    if fails {
        state.failed = Some(name);
        // What gives something back does so even when it reports a failure, which is that of earlier work.
        if undoes.is_none() {
            return OUT_OF_MEMORY;
        }
    }
    // SAFETY: these are the arguments that lowtide gave for this function.
    let status =
        unsafe { real.map_or_else(|| pretended::gpu().answer(name, arguments), |real| real(a, b, c, d, e, f, g, h)) };
    if let (0, Some([maker, _])) = (status, makes.or(undoes)) {
        *state.alive.entry(maker).or_default() += if makes.is_some() { 1 } else { -1 };
    }
    if fails { OUT_OF_MEMORY } else { status }
}

unsafe extern "C" fn entry<const HIGH: usize, const LOW: usize>(
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
    g: usize,
    h: usize,
) -> c_int {
    call(8 * HIGH + LOW, [a, b, c, d, e, f, g, h])
}

macro_rules! entries {
    ($($high:literal)*) => { [$(entries!($high; 0 1 2 3 4 5 6 7)),*] };
    ($high:literal; $($low:literal)*) => { [$(entry::<$high, $low>),*] };
}

/// A function has no way to carry data, so each of the driver's gets one of its own.
const ENTRIES: [[Function; 8]; 12] = entries!(0 1 2 3 4 5 6 7 8 9 10 11);

/// The C library's function that one below takes the place of.
fn original(name: &CStr) -> *mut c_void {
    // SAFETY: both are C strings.
    let find = |version: &CStr| unsafe { libc::dlvsym(libc::RTLD_NEXT, name.as_ptr(), version.as_ptr()) };
    [c"GLIBC_2.34", c"GLIBC_2.17", c"GLIBC_2.2.5"].into_iter().map(find).find(|found| !found.is_null()).unwrap()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn dlopen(name: *const c_char, flags: c_int) -> *mut c_void {
    // SAFETY: this is the function's type, and the caller's name is null or a C string.
    unsafe {
        let open: unsafe extern "C" fn(*const c_char, c_int) -> *mut c_void = std::mem::transmute(original(c"dlopen"));
        let is_driver = !name.is_null() && CStr::from_ptr(name) == c"libcuda.so.1";
        open(if is_driver && BEHIND.get() == Some(&Behind::Nothing) { c"libc.so.6".as_ptr() } else { name }, flags)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: this is the function's type, and the caller's name is a C string.
    let (found, name) = unsafe {
        let find: unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void =
            std::mem::transmute(original(c"dlsym"));
        (find(library, name), CStr::from_ptr(name).to_string_lossy())
    };
    let is_drivers = name.strip_prefix("cu").is_some_and(|rest| rest.starts_with(char::is_uppercase));
    let Some(&behind) = BEHIND.get().filter(|_| is_drivers && name != "cuGetErrorString") else { return found };
    // The lock is held during a call, so this leaves out what the driver looks up for itself.
    let Some(mut state) = STATE.try_lock().ok().filter(|_| behind == Behind::Nothing || !found.is_null()) else {
        return found;
    };
    let slot = state.functions.iter().position(|(known, _)| *known == name).unwrap_or_else(|| {
        // SAFETY: see `Function`. A null pointer becomes `None`.
        let real = unsafe { std::mem::transmute::<*mut c_void, Option<Function>>(found) };
        state.functions.push((name.into_owned().leak(), real));
        state.functions.len() - 1
    });
    ENTRIES[slot / 8][slot % 8] as *mut c_void
}

//! Models, inputs and measurements for the scenarios.

use std::path::{Path, PathBuf};
use std::process::Command;

use lowtide::{
    DType, Device, ErrorKind, Model, ModelOptions, Precision, ProcessMemory, Result, RuntimeOptions, Tensor,
};

pub const MIB: usize = 1 << 20;

pub struct Setup {
    pub device: Device,
    /// Where `scripts/compare` has exported full-size models.
    stress: Option<PathBuf>,
}

/// Runs the test `path` alone in a new process, where nothing else moves the figures.
pub fn isolated(path: &str, device: Device, scenario: fn(&Setup)) {
    const MARK: &str = "LOWTIDE_ISOLATED";
    if std::env::var_os(MARK).is_some() {
        return scenario(&Setup { device, stress: std::env::var_os("LOWTIDE_STRESS").map(PathBuf::from) });
    }
    let name = path.split_once("::").unwrap().1;
    let arguments = [name, "--exact", "--include-ignored", "--nocapture", "--test-threads=1"];
    let child = Command::new(std::env::current_exe().unwrap()).args(arguments).env(MARK, "1").output().unwrap();
    print!("{}", String::from_utf8_lossy(&child.stderr));
    assert!(child.status.success() && String::from_utf8_lossy(&child.stdout).contains("1 passed"), "{}", child.status);
}

pub fn fixture(name: &str) -> PathBuf {
    // Cargo runs tests in their crate's folder, and the stress script runs a prebuilt one in the repository's root.
    let roots = [Path::new("."), Path::new("crates/lowtide")];
    roots.iter().map(|root| root.join("tests/fixtures/runtime").join(name)).find(|path| path.exists()).expect(name)
}

/// As `scripts/fixtures/runtime.py` makes it.
pub fn picture(height: usize, width: usize) -> Tensor<'static> {
    let elements = (0..3 * height * width).map(|at| (at * 37 % 101) as f32 / 50.0 - 1.0).collect();
    Tensor::from_vec(elements, &[1, 3, height, width]).unwrap()
}

pub fn tokens(len: usize) -> Tensor<'static> {
    Tensor::from_vec((0..len as i64).map(|at| at * 37 % 100).collect(), &[1, len]).unwrap()
}

pub fn floats(tensor: &Tensor) -> Vec<f32> {
    tensor.to_host().unwrap().as_slice().unwrap().to_vec()
}

#[track_caller]
pub fn assert_matches_pytorch(tensor: &Tensor, answer: &str) {
    let bytes = std::fs::read(fixture(answer)).unwrap();
    let expected = floats(&Tensor::copy_from_bytes(&bytes, DType::F32, tensor.shape()).unwrap());
    let error: f32 = floats(tensor).iter().zip(&expected).map(|(got, expected)| (got - expected).powi(2)).sum();
    let relative = (error / expected.iter().map(|value| value * value).sum::<f32>()).sqrt();
    assert!(relative < 1e-5, "the relative error is {relative}");
}

/// The segmenter gives PyTorch's answer.
#[track_caller]
pub fn assert_works(segmenter: &Model) {
    assert_matches_pytorch(&segmenter.run_one(&picture(20, 26)).unwrap(), "segmenter-20x26.f32");
}

#[track_caller]
pub fn assert_fails<T>(result: Result<T>, kind: ErrorKind, words: &[&str]) {
    let Err(error) = result else { panic!("it succeeded, but should have failed with {words:?}") };
    assert!(error.kind() == kind && words.iter().all(|word| error.message().contains(word)), "{error:?}");
}

/// Prints a growth beside its bound, and checks it.
#[track_caller]
pub fn assert_grew_at_most(what: &str, before: usize, after: usize, bound: usize) {
    let [growth, most] = [after as f64 - before as f64, bound as f64].map(|bytes| bytes / MIB as f64);
    eprintln!("{what}: {growth:.1} MiB (at most {most:.1})");
    assert!(growth <= most, "{what} is over its bound");
}

pub fn process() -> ProcessMemory {
    ProcessMemory::read().unwrap()
}

/// Threads, descriptors and mappings.
pub fn handles() -> [usize; 3] {
    let mappings = std::fs::read_to_string("/proc/self/maps").unwrap().lines().count();
    [process().threads, std::fs::read_dir("/proc/self/fd").unwrap().count(), mappings]
}

impl Setup {
    pub fn options(&self) -> RuntimeOptions {
        RuntimeOptions::default().with_device(self.device).with_threads(2)
    }

    /// In f32, so that every device meets one bound.
    pub fn exact(&self) -> ModelOptions {
        ModelOptions::default().with_precision(Precision::F32)
    }

    pub fn load(&self, name: &str) -> Model {
        lowtide::load(fixture(name), &self.options(), &self.exact()).unwrap()
    }

    pub fn is_stress(&self) -> bool {
        self.stress.is_some()
    }

    pub fn count(&self, short: usize, full: usize) -> usize {
        if self.is_stress() { full } else { short }
    }

    /// The full-size model `name` under stress, and otherwise the fixture `small`.
    pub fn model(&self, name: &str, small: &str) -> PathBuf {
        self.stress.as_ref().map_or_else(|| fixture(small), |folder| folder.join(name).join("traced.pt"))
    }

    /// What the operating system counts for this process, or the driver for the whole GPU.
    pub fn used(&self) -> usize {
        if self.device == Device::Cpu {
            return process().resident_bytes;
        }
        let query = ["--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"];
        let answer = Command::new("nvidia-smi").args(query).output().unwrap().stdout;
        String::from_utf8_lossy(&answer).trim().parse::<usize>().unwrap() * MIB
    }

    /// The most that [`Setup::used`] has been. The driver keeps no such figure, so on a GPU this is the present one.
    pub fn peak(&self) -> usize {
        if self.device == Device::Cpu { process().peak_resident_bytes } else { self.used() }
    }

    /// Runs a small model once, so that program code is resident and the driver loaded before anything is measured.
    pub fn baseline(&self) -> usize {
        assert_works(&self.load("segmenter.pt"));
        self.used()
    }
}

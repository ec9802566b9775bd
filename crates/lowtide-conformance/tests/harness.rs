//! Tests the harness itself, which must pass a correct back end and catch each way in which one can be wrong.

use std::any::Any;
use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use lowtide_compile::{Action, Backend, Call, Executable, FilterShape, Kernel, Lane, Memory, Operand, Place, Plan};
use lowtide_compile::{Method, Precision, ReadRows, Target, WriteBytes};
use lowtide_conformance::{Case, HostMemory, Report, Settings, cases, run_cases};
use lowtide_error::Result;
use lowtide_ir::{UnaryOp, evaluate};

/// A minimal back end that runs one unary operator on f32. Each variant except `Sound` has one deliberate flaw.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Toy {
    Sound,
    Inaccurate,
    SkipsAnElement,
    WritesPastItsOutput,
    WritesToTheArena,
    ChangesItsInput,
    RemembersAddresses,
    Panics,
}

struct ToyLane(Toy, HostMemory);

struct Prepared {
    plan: Arc<Plan>,
    first_output: Option<usize>,
}

impl Executable for Prepared {}

impl Method for Toy {
    fn name(&self) -> String {
        format!("{self:?}")
    }
    fn scratch_bytes(&self) -> usize {
        0
    }
}

impl Target for Toy {
    fn precision(&self) -> Precision {
        Precision::F32
    }
    fn page_bytes(&self) -> usize {
        4096
    }
    fn packed_filter_bytes(&self, _: &FilterShape) -> usize {
        unreachable!("the case has no filter")
    }
    fn pack_filter(&self, _: &FilterShape, _: &mut ReadRows, _: &mut WriteBytes) -> Result<()> {
        unreachable!("the case has no filter")
    }
    fn choose(&self, _: &Kernel) -> Arc<dyn Method> {
        Arc::new(*self)
    }
    fn executable_bytes(&self, _: &Plan) -> usize {
        0
    }
    fn device_bytes(&self) -> usize {
        0
    }
    fn lane_bytes(&self) -> usize {
        0
    }
}

impl Backend for Toy {
    fn name(&self) -> String {
        format!("{self:?}")
    }
    fn target(&self, _: Option<Precision>) -> Result<Arc<dyn Target>> {
        Ok(Arc::new(*self))
    }
    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(HostMemory::new(bytes)))
    }
    fn open_lane(&self) -> Result<Box<dyn Lane>> {
        Ok(Box::new(ToyLane(*self, HostMemory::new(0))))
    }
}

impl Lane for ToyLane {
    fn resize_arena(&mut self, bytes: usize) -> Result<()> {
        self.1 = HostMemory::new(bytes);
        Ok(())
    }

    fn arena(&mut self) -> &mut dyn Memory {
        &mut self.1
    }

    fn prepare(&mut self, plan: &Arc<Plan>, _: &[usize]) -> Result<Box<dyn Executable>> {
        Ok(Box::new(Prepared { plan: plan.clone(), first_output: None }))
    }

    unsafe fn run(&mut self, prepared: &mut dyn Executable, call: Call, times: Option<&mut [Duration]>) -> Result<()> {
        let (toy, prepared) = (self.0, (prepared as &mut dyn Any).downcast_mut::<Prepared>().unwrap());
        assert!(toy != Toy::Panics, "out of order");
        let first_output = *prepared.first_output.get_or_insert(call.outputs[0]);
        let base = |operand: &Operand| match prepared.plan.buffer(operand.buffer).place {
            Place::Input(index) => call.inputs[index] as *mut f32,
            Place::Output(_) if toy == Toy::RemembersAddresses => first_output as *mut f32,
            Place::Output(index) => call.outputs[index] as *mut f32,
            _ => unreachable!("the case is one kernel"),
        };
        let Kernel::Map(map) = &prepared.plan.steps[0].kernel else { unreachable!("the case is elementwise") };
        let Action::Unary(op, _) = map.code[1].action else { unreachable!("the case is unary") };
        let (input, output) = (base(&map.inputs[0]), base(&map.output));
        let positions = map.inputs[0].layout.positions().zip(map.output.layout.positions());
        let factor = if toy == Toy::Inaccurate { 1.00003 } else { 1.0 };
        // SAFETY: the caller of `run` guarantees that the ports have the plan's sizes, and the plan's checker has kept
        // the layouts inside them. The deliberate stray writes land in an input or in guard bytes, which the harness
        // allocated.
        unsafe {
            for (from, to) in positions.skip(usize::from(toy == Toy::SkipsAnElement)) {
                *output.add(to) = (evaluate::unary(op, f64::from(*input.add(from)).into()).to_f64() * factor) as f32;
            }
            match toy {
                Toy::WritesPastItsOutput => *output.add(map.output.layout.elements()) = 0.0,
                Toy::WritesToTheArena => *(self.1.address() as *mut f32) = 0.0,
                Toy::ChangesItsInput => *input = 0.0,
                _ => {}
            }
        }
        times.into_iter().for_each(|times| times.fill(Duration::ZERO));
        Ok(())
    }
}

fn run(toy: Toy, filter: &str) -> Report {
    let case = |name| {
        Case::new(name, |net| {
            let x = net.floats(&[5, 9]);
            Ok(vec![net.unary(UnaryOp::Tanh, x)?])
        })
    };
    let settings = Settings { threads: 2, filter: filter.to_owned(), ..Settings::default() };
    run_cases(&toy, &settings, &["toy/first", "toy/second", "other"].map(case))
}

#[test]
fn passes_a_sound_back_end() {
    run(Toy::Sound, "").assert_passed();
}

#[test]
fn catches_each_flaw_in_every_case() {
    let flaws = [
        (Toy::Inaccurate, "relative L2 error is 3.0e-5"),
        (Toy::SkipsAnElement, "1 of 45 elements are wrong; the first, at [0, 0], is Float(NaN)"),
        (Toy::WritesPastItsOutput, "outside output 0, which has 180 bytes, to byte 180"),
        (Toy::WritesToTheArena, "memory that the plan does not use"),
        (Toy::ChangesItsInput, "input 0 was changed"),
        (Toy::RemembersAddresses, "with moved, misaligned ports"),
        (Toy::Panics, "panicked: out of order"),
    ];
    for (toy, message) in flaws {
        let report = run(toy, "");
        assert_eq!(report.failures.iter().filter(|failure| failure.message.contains(message)).count(), 3, "{report}");
    }
}

#[test]
fn a_filter_selects_cases_and_selecting_none_is_no_success() {
    let report = run(Toy::Sound, "toy, -second");
    assert_eq!((report.passed, report.skipped), (1, 2));
    assert!(!run(Toy::Sound, "misspelt").is_success());
}

#[test]
fn every_case_builds_and_has_its_own_name() {
    let mut names = HashSet::new();
    for case in cases() {
        assert!(names.insert(case.name()), "{} is there twice", case.name());
        case.graph().unwrap_or_else(|error| panic!("{}: {error}", case.name()));
    }
}

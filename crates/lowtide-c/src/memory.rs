//! Memory: what a model will need, and what a runtime holds
//!
//! This copies `MemoryPlan` and `MemoryReport` into structs for C, where -1 stands for a figure that is not known.

use std::ffi::c_char;

use lowtide::Runtime;

use crate::arguments::{lowtide_argument, with_arguments};
use crate::device::{lowtide_device, lowtide_precision, precision_code};
use crate::error::{Status, with_result};
use crate::handle::{Lent, Record};
use crate::model::{lowtide_model, placeholders};
use crate::options::{lowtide_model_options, lowtide_runtime_options, read_model_options, read_runtime_options};
use crate::pointer::{Items, Out, Text, Versioned};
use crate::runtime::lowtide_runtime;
use crate::value::lowtide_value;

/// What a runtime with one model holds on its device, at one set of input shapes.
#[repr(C)]
pub struct lowtide_memory_plan {
    pub struct_size: usize,
    /// The figures, formatted as a table.
    pub text: *const c_char,
    pub device: lowtide_device,
    /// A memory limit of this size is enough.
    pub total_bytes: i64,
    /// The packed weights. On the CPU this includes the parsed program.
    pub weights_bytes: i64,
    /// Intermediate tensors and scratch, for all concurrent calls together.
    pub arena_bytes: i64,
    /// The compiled steps.
    pub plan_bytes: i64,
    /// The stacks of the CPU's threads, or an estimate of a GPU's context and code.
    pub device_bytes: i64,
    /// The results of one call. They are the caller's, and are not in the total.
    pub output_bytes: i64,
    /// The types of the results, as `lowtide_model_output_types` gives them.
    pub outputs: *const lowtide_value,
    pub steps: usize,
    pub precision: lowtide_precision,
    reserved: i32,
    /// For a GPU, the most that lowtide takes on the host, apart from the driver and NVRTC. It is 0 for the CPU.
    pub host_bytes: i64,
}

/// Works out the memory that a model needs for these arguments, which may be placeholders. It reads no weights, and
/// needs no GPU to plan for one. The memory limit in the options is not applied.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_plan(
    path: Text,
    runtime_options: Versioned<lowtide_runtime_options>,
    model_options: Versioned<lowtide_model_options>,
    arguments: Items<lowtide_argument>,
    argument_count: usize,
    plan: Out<Record<lowtide_memory_plan>>,
) -> Status {
    with_result(plan, || {
        let (runtime, options) = (read_runtime_options(&runtime_options)?, read_model_options(&model_options)?);
        let path = path.path("the path")?;
        let plan = with_arguments(&arguments, argument_count, |given| lowtide::plan(path, &runtime, &options, given))?;
        let outputs = lowtide_value::new(placeholders(&plan.outputs)?);
        Ok(Record::new(|parts| lowtide_memory_plan {
            struct_size: size_of::<lowtide_memory_plan>(),
            text: parts.text(&plan.to_string()),
            device: plan.device.into(),
            total_bytes: figure(plan.total_bytes),
            weights_bytes: figure(plan.weights_bytes),
            arena_bytes: figure(plan.arena_bytes),
            plan_bytes: figure(plan.plan_bytes),
            device_bytes: figure(plan.device_bytes),
            output_bytes: figure(plan.output_bytes),
            outputs: parts.shared(outputs),
            steps: plan.steps,
            precision: precision_code(plan.precision),
            reserved: 0,
            host_bytes: figure(plan.host_bytes),
        }))
    })
}

/// Frees a plan and all that it points to.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_memory_plan_free(plan: Record<lowtide_memory_plan>) {
    plan.free();
}

/// The bytes that one owner holds for one purpose.
#[repr(C)]
pub struct lowtide_memory_entry {
    pub struct_size: usize,
    /// The name of a model or a feed, or "runtime".
    pub owner: *const c_char,
    /// "device", "weights", "program", "plans", "arena", "workspace" or "feed". Later releases may add others.
    pub purpose: *const c_char,
    pub bytes: i64,
}

/// Every byte that a runtime holds on its device, beside the figures of the operating system and the driver.
#[repr(C)]
pub struct lowtide_memory_report {
    pub struct_size: usize,
    /// The figures, formatted as a table.
    pub text: *const c_char,
    pub device: lowtide_device,
    pub entries: *const *const lowtide_memory_entry,
    pub entry_count: usize,
    pub total_bytes: i64,
    /// The highest total so far.
    pub peak_bytes: i64,
    /// The runtime's limit, or -1 if it has none.
    pub limit_bytes: i64,
    /// These three are for the whole process. They are -1 if the operating system does not report them.
    pub resident_bytes: i64,
    pub peak_resident_bytes: i64,
    pub threads: i64,
    /// What the whole process holds on the GPU, or -1 if the driver does not report it. Containers often hide it.
    pub driver_bytes: i64,
    /// The memory that is not lowtide's: `resident_bytes` on the CPU or `driver_bytes` on a GPU, minus `total_bytes`.
    /// It is negative while reserved memory is still untouched, and 0 if the process's figure is unknown.
    pub other_bytes: i64,
    /// The part of `resident_bytes` that is program code and other mapped files, or -1.
    pub file_bytes: i64,
    /// What all programs together hold on the GPU, or -1. The driver reports this in containers too.
    pub card_bytes: i64,
    /// What a GPU's runtime holds on the host, apart from the driver and NVRTC. `text` lists it by owner.
    pub host_bytes: i64,
}

/// Reports the memory that a runtime holds. It works on a closed runtime too.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_runtime_memory(
    runtime: Lent<lowtide_runtime>,
    report: Out<Record<lowtide_memory_report>>,
) -> Status {
    with_result(report, || Ok(report_on(&runtime.get("the runtime")?.runtime)))
}

/// Reports the memory of the whole runtime that a model is in.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_model_memory(
    model: Lent<lowtide_model>,
    report: Out<Record<lowtide_memory_report>>,
) -> Status {
    with_result(report, || Ok(report_on(model.get("the model")?.model.runtime())))
}

/// Frees a memory report and all that it points to.
#[unsafe(no_mangle)]
pub extern "C" fn lowtide_memory_report_free(report: Record<lowtide_memory_report>) {
    report.free();
}

fn report_on(runtime: &Runtime) -> Record<lowtide_memory_report> {
    let report = runtime.memory();
    Record::new(|parts| lowtide_memory_report {
        struct_size: size_of::<lowtide_memory_report>(),
        text: parts.text(&report.to_string()),
        device: report.device.into(),
        entries: parts.list(&report.entries, |entry, parts| lowtide_memory_entry {
            struct_size: size_of::<lowtide_memory_entry>(),
            owner: parts.text(&entry.owner),
            purpose: parts.text(entry.purpose.name()),
            bytes: figure(entry.bytes),
        }),
        entry_count: report.entries.len(),
        total_bytes: figure(report.total_bytes),
        peak_bytes: figure(report.peak_bytes),
        limit_bytes: report.limit_bytes.map_or(-1, figure),
        resident_bytes: report.process.map_or(-1, |process| figure(process.resident_bytes)),
        peak_resident_bytes: report.process.map_or(-1, |process| figure(process.peak_resident_bytes)),
        threads: report.process.map_or(-1, |process| figure(process.threads)),
        driver_bytes: report.driver_bytes.map_or(-1, figure),
        other_bytes: report.other_bytes().unwrap_or(0),
        file_bytes: report.file_bytes.map_or(-1, figure),
        card_bytes: report.card_bytes.map_or(-1, figure),
        host_bytes: figure(report.host_bytes),
    })
}

fn figure(count: usize) -> i64 {
    count.try_into().unwrap_or(i64::MAX)
}

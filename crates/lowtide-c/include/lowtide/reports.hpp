// Descriptions, plans and memory reports, as plain structs. Include <lowtide.hpp>, not this file.
#pragma once

#include <iosfwd>

#include "value.hpp"

namespace lowtide {

/// One input or output, as far as the file declares it.
struct Parameter {
    std::string name;
    /// The type as the model's framework writes it, such as "int". It is empty for a plain tensor.
    std::string annotation;
    DType dtype = DType::Unknown;
    /// -1 stands for a size that the caller chooses, whose name may be in `axis_names`.
    std::optional<std::vector<int64_t>> shape;
    std::vector<std::string> axis_names;
    bool optional = false;
};

struct OperatorUse {
    std::string name, location;
    bool supported = false;
};

struct Description {
    std::string format;
    std::vector<Parameter> inputs, outputs;
    int64_t stored_bytes = 0;
    std::vector<std::string> notes;
    /// Every operator that the model may reach. Only `inspect` lists them.
    std::vector<OperatorUse> operators;
};

/// What a runtime with one model holds on its device, at one set of input shapes. It prints as a table.
struct MemoryPlan {
    std::string text;
    Device device;
    Precision precision = Precision::Default;
    /// A memory limit of this size is enough.
    int64_t total_bytes = 0;
    int64_t weights_bytes = 0, arena_bytes = 0, plan_bytes = 0, device_bytes = 0;
    /// The results of one call, which are not in the total.
    int64_t output_bytes = 0;
    /// The types of the results, with placeholders for their tensors.
    Value outputs;
    size_t steps = 0;
    /// For a GPU, the most that lowtide takes on the host, apart from the driver and NVRTC.
    int64_t host_bytes = 0;
};

struct MemoryEntry {
    std::string owner, purpose;
    int64_t bytes = 0;
};

/// Every byte that a runtime holds on its device. It prints as a table.
struct MemoryReport {
    std::string text;
    Device device;
    std::vector<MemoryEntry> entries;
    int64_t total_bytes = 0, peak_bytes = 0;
    std::optional<int64_t> limit_bytes;
    /// These are for the whole process. Each is empty if the operating system or the driver does not report it.
    std::optional<int64_t> resident_bytes, peak_resident_bytes, threads, driver_bytes;
    /// The memory that is not lowtide's: `resident_bytes` on the CPU or `driver_bytes` on a GPU, minus `total_bytes`.
    std::optional<int64_t> other_bytes{};
    /// The resident program code and mapped files, and what all programs together hold on the GPU.
    std::optional<int64_t> file_bytes{}, card_bytes{};
    /// What a GPU's runtime holds on the host, apart from the driver and NVRTC.
    int64_t host_bytes = 0;
};

template <typename Traits>
std::basic_ostream<char, Traits> &operator<<(std::basic_ostream<char, Traits> &stream, const MemoryPlan &plan) {
    return stream << plan.text;
}

template <typename Traits>
std::basic_ostream<char, Traits> &operator<<(std::basic_ostream<char, Traits> &stream, const MemoryReport &report) {
    return stream << report.text;
}

namespace detail {

inline std::vector<Parameter> parameters(const lowtide_parameter *const *list, size_t count) {
    std::vector<Parameter> copies;
    for (const lowtide_parameter *it : ArrayRef(list, count)) {
        Parameter copy{it->name, string(it->annotation), static_cast<DType>(it->dtype), {}, {}, it->optional != 0};
        if (it->rank >= 0) {
            copy.shape.emplace(it->shape, it->shape + it->rank);
            copy.axis_names.assign(it->axis_names, it->axis_names + it->rank);
        }
        copies.push_back(std::move(copy));
    }
    return copies;
}

inline Description take(lowtide_description *given) {
    const Owned<lowtide_description> it(given, lowtide_description_free);
    Description copy;
    copy.format = it->format;
    copy.inputs = parameters(it->inputs, it->input_count);
    copy.outputs = parameters(it->outputs, it->output_count);
    copy.stored_bytes = it->stored_bytes;
    copy.notes.assign(it->notes, it->notes + it->note_count);
    for (const lowtide_operator_use *use : ArrayRef(it->operators, it->operator_count)) {
        copy.operators.push_back({use->name, use->location, use->supported != 0});
    }
    return copy;
}

inline MemoryPlan take(lowtide_memory_plan *given) {
    const Owned<lowtide_memory_plan> it(given, lowtide_memory_plan_free);
    MemoryPlan copy;
    copy.text = it->text;
    copy.device = Device(it->device);
    copy.precision = static_cast<Precision>(it->precision);
    copy.total_bytes = it->total_bytes;
    copy.weights_bytes = it->weights_bytes;
    copy.arena_bytes = it->arena_bytes;
    copy.plan_bytes = it->plan_bytes;
    copy.device_bytes = it->device_bytes;
    copy.output_bytes = it->output_bytes;
    copy.outputs = Value(Reference(lowtide_value_retain(it->outputs)));
    copy.steps = it->steps;
    copy.host_bytes = it->host_bytes;
    return copy;
}

inline MemoryReport take(lowtide_memory_report *given) {
    const Owned<lowtide_memory_report> it(given, lowtide_memory_report_free);
    const auto known = [](int64_t figure) { return figure < 0 ? std::nullopt : std::optional(figure); };
    MemoryReport copy;
    copy.text = it->text;
    copy.device = Device(it->device);
    for (const lowtide_memory_entry *entry : ArrayRef(it->entries, it->entry_count)) {
        copy.entries.push_back({entry->owner, entry->purpose, entry->bytes});
    }
    copy.total_bytes = it->total_bytes;
    copy.peak_bytes = it->peak_bytes;
    copy.limit_bytes = known(it->limit_bytes);
    copy.resident_bytes = known(it->resident_bytes);
    copy.peak_resident_bytes = known(it->peak_resident_bytes);
    copy.threads = known(it->threads);
    copy.driver_bytes = known(it->driver_bytes);
    const int64_t measured = it->device.kind == LOWTIDE_DEVICE_CPU ? it->resident_bytes : it->driver_bytes;
    if (measured >= 0) copy.other_bytes = it->other_bytes;
    copy.file_bytes = known(it->file_bytes);
    copy.card_bytes = known(it->card_bytes);
    copy.host_bytes = it->host_bytes;
    return copy;
}

} // namespace detail
} // namespace lowtide

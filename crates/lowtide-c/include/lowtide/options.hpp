// Devices and options, with setters that chain. Include <lowtide.hpp>, not this file.
#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "error.hpp"

/// Defines a setter that chains. On a temporary it returns by value, since a reference would dangle in
/// `const auto &options = RuntimeOptions().threads(2);`.
#define LOWTIDE_SETTER(Self, name, parameters, ...)                                                                    \
    Self &name parameters & {                                                                                          \
        __VA_ARGS__;                                                                                                   \
        return *this;                                                                                                  \
    }                                                                                                                  \
    Self name parameters && {                                                                                          \
        __VA_ARGS__;                                                                                                   \
        return static_cast<Self &&>(*this);                                                                            \
    }

namespace lowtide {

enum class Precision : lowtide_precision {
    Default = LOWTIDE_PRECISION_DEFAULT,
    F32 = LOWTIDE_PRECISION_F32,
    Tf32 = LOWTIDE_PRECISION_TF32,
    F16 = LOWTIDE_PRECISION_F16,
};

enum class Interpolation : lowtide_interpolation {
    Linear = LOWTIDE_INTERPOLATION_LINEAR,
    Nearest = LOWTIDE_INTERPOLATION_NEAREST,
    Cubic = LOWTIDE_INTERPOLATION_CUBIC,
};

enum class ChannelOrder : lowtide_channel_order {
    Rgb = LOWTIDE_CHANNELS_RGB,
    Bgr = LOWTIDE_CHANNELS_BGR,
    Gray = LOWTIDE_CHANNELS_GRAY,
};

enum class ImageLayout : lowtide_image_layout {
    Nchw = LOWTIDE_LAYOUT_NCHW,
    Nhwc = LOWTIDE_LAYOUT_NHWC,
};

/// The CPU or one GPU. It converts from "cpu", "cuda" or "cuda:1".
class Device {
public:
    Device() = default;
    Device(const char *name) : device_(detail::call<lowtide_device>(lowtide_device_parse, name)) {}
    Device(const std::string &name) : Device(detail::c_string(name)) {}
    explicit Device(lowtide_device device) : device_(device) {}

    static Device cpu() { return {}; }
    static Device cuda(int index = 0) { return Device(lowtide_device{LOWTIDE_DEVICE_CUDA, index}); }

    bool is_cpu() const { return device_.kind == LOWTIDE_DEVICE_CPU; }
    bool is_cuda() const { return device_.kind == LOWTIDE_DEVICE_CUDA; }
    int index() const { return device_.index; }
    lowtide_device get() const { return device_; }

    friend bool operator==(Device a, Device b) { return a.device_.kind == b.device_.kind && a.index() == b.index(); }
    friend bool operator!=(Device a, Device b) { return !(a == b); }

private:
    lowtide_device device_{};
};

namespace detail {

template <typename C> C zeroed() {
    C fields{};
    fields.struct_size = sizeof fields;
    return fields;
}

inline std::vector<const char *> c_strings(const std::vector<std::string> &texts) {
    std::vector<const char *> pointers;
    for (const std::string &text : texts) pointers.push_back(c_string(text));
    return pointers;
}

/// Stores an enumerator as its C code.
template <typename Field, typename Given> void set(Field &field, Given value) {
    field = static_cast<Field>(value);
}

/// The C structs take 0 for the default. A setter refuses it where the default would be far from what was asked.
template <typename T> T nonzero(T value, const char *refusal) {
    if (value == 0) throw InputError(refusal);
    return value;
}

} // namespace detail

/// How a picture of H x W x C pixels becomes a model's input: resized, cropped, then (pixel * scale - mean) / std.
class Image {
public:
    LOWTIDE_SETTER(Image, size, (int height, int width), fields_.height = height; fields_.width = width)
    LOWTIDE_SETTER(Image, shorter_side, (int pixels), fields_.shorter_side = pixels)
    LOWTIDE_SETTER(Image, interpolation, (Interpolation method), detail::set(fields_.interpolation, method))
    LOWTIDE_SETTER(Image, antialias, (bool on), fields_.no_antialias = !on)
    LOWTIDE_SETTER(Image, scale, (float factor),
                   fields_.scale = detail::nonzero(factor, "an image's scale must not be 0"))
    LOWTIDE_SETTER(Image, mean, (float all), mean(all, all, all))
    LOWTIDE_SETTER(Image, mean, (float first, float second, float third),
                   per_channel(fields_.mean, first, second, third))
    LOWTIDE_SETTER(Image, std, (float all), std(all, all, all))
    LOWTIDE_SETTER(Image, std, (float first, float second, float third),
                   per_channel(fields_.std, divisor(first), divisor(second), divisor(third)))
    LOWTIDE_SETTER(Image, channels, (ChannelOrder order), detail::set(fields_.channels, order))
    LOWTIDE_SETTER(Image, layout, (ImageLayout axes), detail::set(fields_.layout, axes))

    const lowtide_image *get() const & { return &fields_; }
    const lowtide_image *get() && = delete; // It would dangle. Keep this object in a variable.

private:
    static float divisor(float value) { return detail::nonzero(value, "an image's std must not be 0"); }

    static void per_channel(float *field, float first, float second, float third) {
        field[0] = first;
        field[1] = second;
        field[2] = third;
    }

    lowtide_image fields_ = detail::zeroed<lowtide_image>();
};

class RuntimeOptions {
public:
    LOWTIDE_SETTER(RuntimeOptions, device, (Device where), fields_.device = where.get())
    LOWTIDE_SETTER(RuntimeOptions, memory_limit, (int64_t bytes),
                   fields_.memory_limit = detail::nonzero(bytes, "nothing fits a memory_limit of 0. Raise it"))
    LOWTIDE_SETTER(RuntimeOptions, threads, (int count), fields_.threads = count)
    LOWTIDE_SETTER(RuntimeOptions, concurrency, (int calls), fields_.concurrency = calls)
    LOWTIDE_SETTER(RuntimeOptions, idle_timeout, (std::chrono::duration<double> time),
                   fields_.idle_timeout = time.count())
    /// Runs in this `CUcontext`, which must outlive the runtime and its results on the GPU. This also sets the device.
    LOWTIDE_SETTER(RuntimeOptions, cuda_context, (void *context),
                   fields_.device.kind = LOWTIDE_DEVICE_CUDA; fields_.cuda_context = context)
    /// This is on by default. Turning it off saves memory, but crashes other code's kernels if they use recursion or
    /// indirect calls.
    LOWTIDE_SETTER(RuntimeOptions, keep_cuda_stack_limit, (bool on), fields_.keep_cuda_stack_limit = on ? 1 : -1)
    /// The GPU that `plan` is for, such as "T4".
    LOWTIDE_SETTER(RuntimeOptions, card, (std::string name), card_ = std::move(name))
    LOWTIDE_SETTER(RuntimeOptions, nvrtc_folders, (std::vector<std::string> paths), nvrtc_folders_ = std::move(paths))

    /// Calls `body` with the C form of these options, which lasts until it returns.
    template <typename Body> auto lend(Body body) const {
        const auto folders = detail::c_strings(nvrtc_folders_);
        lowtide_runtime_options fields = fields_;
        fields.nvrtc_folders = folders.data();
        fields.nvrtc_folder_count = folders.size();
        fields.card = card_.empty() ? nullptr : detail::c_string(card_);
        return body(&fields);
    }

private:
    lowtide_runtime_options fields_ = detail::zeroed<lowtide_runtime_options>();
    std::vector<std::string> nvrtc_folders_;
    std::string card_;
};

class ModelOptions {
public:
    LOWTIDE_SETTER(ModelOptions, precision, (Precision arithmetic), detail::set(precision_, arithmetic))
    /// Makes the named inputs take pictures, or with no names the first input.
    LOWTIDE_SETTER(ModelOptions, image, (const Image &how, std::vector<std::string> names = {}),
                   image_ = how; image_inputs_ = std::move(names))
    LOWTIDE_SETTER(ModelOptions, entry, (std::string name), entry_ = std::move(name))
    LOWTIDE_SETTER(ModelOptions, inputs, (std::vector<std::string> names), inputs_ = std::move(names))
    LOWTIDE_SETTER(ModelOptions, outputs, (std::vector<std::string> names), outputs_ = std::move(names))

    /// Calls `body` with the C form of these options, which lasts until it returns.
    template <typename Body> auto lend(Body body) const {
        const auto pictures = detail::c_strings(image_inputs_);
        const auto input_names = detail::c_strings(inputs_), output_names = detail::c_strings(outputs_);
        auto fields = detail::zeroed<lowtide_model_options>();
        fields.precision = precision_;
        fields.image = image_ ? image_->get() : nullptr;
        fields.image_inputs = pictures.data();
        fields.image_input_count = pictures.size();
        fields.entry = entry_ ? detail::c_string(*entry_) : nullptr;
        fields.inputs = input_names.data();
        fields.input_count = input_names.size();
        fields.outputs = output_names.data();
        fields.output_count = output_names.size();
        return body(&fields);
    }

private:
    lowtide_precision precision_ = LOWTIDE_PRECISION_DEFAULT;
    std::optional<Image> image_;
    std::optional<std::string> entry_;
    std::vector<std::string> image_inputs_, inputs_, outputs_;
};

} // namespace lowtide

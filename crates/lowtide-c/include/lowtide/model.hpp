// Runtimes and models. Include <lowtide.hpp>, not this file.
#pragma once

#include "feed.hpp"
#include "reports.hpp"

namespace lowtide {

class Runtime;

namespace detail {
using Arguments = CArray<lowtide_argument>;
}

/// A loaded model, which any number of threads may call. It closes when its last copy is gone, or at `close`.
class Model {
public:
    Model() = default;
    /// Takes ownership of a C handle.
    explicit Model(lowtide_model *handle) : handle_(handle, lowtide_model_free) {}

    /// Calls the model. The result is nested as in the original framework. Its tensors are on the GPU if an argument
    /// is, and otherwise on the host.
    Value run(ArrayRef<Argument> arguments) const {
        return Value(detail::make(lowtide_model_run, get(), detail::Arguments(arguments).data(), arguments.size()));
    }

    /// Calls the model, as in `model(image, 0.5, lowtide::named("mask", mask))`.
    template <typename... Arguments> Value operator()(const Arguments &...arguments) const {
        return run({Argument(arguments)...});
    }

    /// Writes the result's tensors, depth first, into `outputs`. At a planned shape it allocates nothing.
    void run_into(ArrayRef<Argument> arguments, ArrayRef<Tensor> outputs) const {
        const detail::Arguments given(arguments);
        const detail::CArray<lowtide_tensor *> places(outputs);
        detail::check(lowtide_model_run_into(get(), given.data(), arguments.size(), places.data(), outputs.size()));
    }

    /// Returns what `run` would, with placeholders for its tensors. It makes a plan as a call does, and the arguments
    /// may be placeholders.
    Value output_types(ArrayRef<Argument> arguments) const {
        const detail::Arguments given(arguments);
        return Value(detail::make(lowtide_model_output_types, get(), given.data(), arguments.size()));
    }

    /// Allocates the memory for calls with such arguments now, or throws `MemoryLimitError`. They may be placeholders.
    void reserve(ArrayRef<Argument> arguments) const {
        detail::check(lowtide_model_reserve(get(), detail::Arguments(arguments).data(), arguments.size()));
    }

    std::string name() const { return detail::string(lowtide_model_name(get())); }
    Precision precision() const { return static_cast<Precision>(lowtide_model_precision(get())); }
    Description description() const {
        return detail::take(detail::call<lowtide_description *>(lowtide_model_description, get()));
    }
    Runtime runtime() const;
    /// Reports the memory of the model's whole runtime.
    MemoryReport memory() const {
        return detail::take(detail::call<lowtide_memory_report *>(lowtide_model_memory, get()));
    }

    /// Waits for calls in progress, and gives back the model's memory. Results stay valid.
    void close() const { detail::check(lowtide_model_close(get())); }
    bool is_closed() const { return lowtide_model_is_closed(get()); }

    /// Returns the C handle, which this object still owns.
    lowtide_model *get() const & { return handle_.get(); }
    lowtide_model *get() && = delete; // It would dangle. Keep this object in a variable.

private:
    std::shared_ptr<lowtide_model> handle_;
};

/// Runs models on one device, within one memory limit. It closes when its copies, models and feeds are all gone, or at
/// `close`.
class Runtime {
public:
    explicit Runtime(const RuntimeOptions &options = {})
        : Runtime(
              options.lend([](auto fields) { return detail::call<lowtide_runtime *>(lowtide_runtime_new, fields); })) {}
    /// Takes ownership of a C handle.
    explicit Runtime(lowtide_runtime *handle) : handle_(handle, lowtide_runtime_free) {}

    Model load(const std::string &path, const ModelOptions &options = {}) const {
        return options.lend([&](auto fields) {
            return Model(detail::call<lowtide_model *>(lowtide_runtime_load, get(), detail::c_string(path), fields));
        });
    }

    /// Opens an rtsp:// camera, or an MP4, Matroska or raw file, with H.264 or H.265 video. It is decoded on this
    /// runtime's device.
    Feed open_feed(const std::string &source, const FeedOptions &options = {}) const {
        return options.lend([&](auto fields) {
            const char *text = detail::c_string(source);
            return Feed(detail::call<lowtide_feed *>(lowtide_runtime_open_feed, get(), text, fields));
        });
    }

    Device device() const { return Device(lowtide_runtime_device(get())); }
    /// Returns a description such as "CPU (AVX-512, 2 threads)".
    std::string device_description() const { return detail::string(lowtide_runtime_device_description(get())); }
    /// Makes a contiguous copy on this runtime's device. Like a result, the copy belongs to the caller.
    Tensor copy_to_device(const Tensor &tensor) const {
        return Tensor(detail::make(lowtide_runtime_copy_to_device, get(), tensor.get()));
    }
    MemoryReport memory() const {
        return detail::take(detail::call<lowtide_memory_report *>(lowtide_runtime_memory, get()));
    }

    /// Gives back the arenas and plans. Models keep their weights, and plan again when they are next called.
    void trim() const { detail::check(lowtide_runtime_trim(get())); }
    /// Waits for calls in progress, closes every model and feed, joins the threads and lets go of the device.
    void close() const { detail::check(lowtide_runtime_close(get())); }
    bool is_closed() const { return lowtide_runtime_is_closed(get()); }

    /// Returns the C handle, which this object still owns.
    lowtide_runtime *get() const & { return handle_.get(); }
    lowtide_runtime *get() && = delete; // It would dangle. Keep this object in a variable.

private:
    std::shared_ptr<lowtide_runtime> handle_;
};

inline Runtime Model::runtime() const {
    return Runtime(detail::call<lowtide_runtime *>(lowtide_model_runtime, get()));
}

namespace detail {

/// Calls a C function that starts with a path and both kinds of options.
template <typename Result, typename Function, typename... Rest>
Result open(Function function, const std::string &path, const RuntimeOptions &runtime, const ModelOptions &model,
            const Rest &...rest) {
    return runtime.lend([&](auto runtime_fields) {
        return model.lend([&](auto model_fields) {
            return call<Result>(function, c_string(path), runtime_fields, model_fields, rest...);
        });
    });
}

} // namespace detail

/// Opens a model file, whatever its format, in a runtime of its own that closes with it.
inline Model load(const std::string &path, const RuntimeOptions &runtime = {}, const ModelOptions &model = {}) {
    return Model(detail::open<lowtide_model *>(lowtide_load, path, runtime, model));
}

/// Works out the memory that a model needs for these arguments, which may be placeholders. It reads no weights and
/// needs no GPU.
inline MemoryPlan plan(const std::string &path, ArrayRef<Argument> arguments, const RuntimeOptions &runtime = {},
                       const ModelOptions &model = {}) {
    const detail::Arguments given(arguments);
    return detail::take(
        detail::open<lowtide_memory_plan *>(lowtide_plan, path, runtime, model, given.data(), arguments.size()));
}

/// Reads a model file's description and operators, without its weights.
inline Description inspect(const std::string &path, const ModelOptions &options = {}) {
    return options.lend([&](auto fields) {
        return detail::take(detail::call<lowtide_description *>(lowtide_inspect, detail::c_string(path), fields));
    });
}

/// The version of the library that is running.
inline std::string version() {
    return lowtide_version();
}

} // namespace lowtide

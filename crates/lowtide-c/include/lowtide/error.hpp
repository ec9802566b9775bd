// Exceptions. Include <lowtide.hpp>, not this file.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>

#include "../lowtide.h"

namespace lowtide {

/// The base of all of lowtide's exceptions. `what()` gives the cause and, where there is one, the remedy.
struct Error : std::runtime_error {
    using std::runtime_error::runtime_error;
};

/// The file cannot be read, is damaged, or holds no runnable model.
struct ModelError : Error {
    using Error::Error;
};

/// The model is sound, but needs something that lowtide cannot compute exactly.
struct UnsupportedError : Error {
    using Error::Error;
};

/// An argument or option is malformed, or does not suit the model.
struct InputError : Error {
    using Error::Error;
};

/// The request does not fit the runtime's limit, or the machine. What worked before still works.
struct MemoryLimitError : Error {
    using Error::Error;

    explicit MemoryLimitError(const lowtide_error &error)
        : Error(error.message), needed_bytes(error.needed_bytes), available_bytes(error.available_bytes),
          limit_bytes(error.limit_bytes) {}

    /// The bytes that the refused step asked for, the bytes that were left, and the limit of the runtime or the cgroup.
    /// They are -1 when the system or the GPU's driver refused the memory.
    int64_t needed_bytes = -1, available_bytes = -1, limit_bytes = -1;
};

/// The device, its driver or its compiler is missing or failed.
struct DeviceError : Error {
    using Error::Error;
};

/// The model, the feed or their runtime was closed.
struct ClosedError : Error {
    using Error::Error;
};

/// A camera or video cannot be reached or read, or the caller holds all of its frames.
struct FeedError : Error {
    using Error::Error;
};

/// No frame came in time. The feed is still open.
struct FeedTimeoutError : FeedError {
    using FeedError::FeedError;
};

namespace detail {

template <typename T> using Owned = std::unique_ptr<T, void (*)(T *)>;

/// Throws the exception for a C function's error, if it returned one.
inline void check(lowtide_error *status) {
    const Owned<lowtide_error> error(status, lowtide_error_free);
    if (!error) return;
    switch (error->kind) {
    case LOWTIDE_ERROR_MODEL: throw ModelError(error->message);
    case LOWTIDE_ERROR_UNSUPPORTED: throw UnsupportedError(error->message);
    case LOWTIDE_ERROR_INPUT: throw InputError(error->message);
    case LOWTIDE_ERROR_MEMORY_LIMIT: throw MemoryLimitError(*error);
    case LOWTIDE_ERROR_DEVICE: throw DeviceError(error->message);
    case LOWTIDE_ERROR_CLOSED: throw ClosedError(error->message);
    case LOWTIDE_ERROR_FEED: throw FeedError(error->message);
    case LOWTIDE_ERROR_TIMEOUT: throw FeedTimeoutError(error->message);
    default: throw Error(error->message);
    }
}

/// Calls a C function whose last parameter is the place for its result.
template <typename Result, typename Function, typename... Arguments>
Result call(Function function, const Arguments &...arguments) {
    Result result{};
    check(function(arguments..., &result));
    return result;
}

/// Refuses text with a zero byte, where C would stop reading and so see a different name.
inline const char *c_string(const std::string &text) {
    if (text.find('\0') != std::string::npos) throw InputError("a name, path or string holds a zero byte");
    return text.c_str();
}

inline std::string string(const char *text) {
    return text ? text : "";
}

} // namespace detail
} // namespace lowtide

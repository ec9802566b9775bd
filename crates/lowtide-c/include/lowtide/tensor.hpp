// Tensors. Include <lowtide.hpp>, not this file.
#pragma once

#include <type_traits>
#include <utility>

#include "options.hpp"
#include "sizes.hpp"

namespace lowtide {

enum class DType : lowtide_dtype {
    Unknown = LOWTIDE_DTYPE_UNKNOWN,
    Bool = LOWTIDE_DTYPE_BOOL,
    U8 = LOWTIDE_DTYPE_U8,
    I8 = LOWTIDE_DTYPE_I8,
    U16 = LOWTIDE_DTYPE_U16,
    I16 = LOWTIDE_DTYPE_I16,
    U32 = LOWTIDE_DTYPE_U32,
    I32 = LOWTIDE_DTYPE_I32,
    I64 = LOWTIDE_DTYPE_I64,
    F16 = LOWTIDE_DTYPE_F16,
    BF16 = LOWTIDE_DTYPE_BF16,
    F32 = LOWTIDE_DTYPE_F32,
    F64 = LOWTIDE_DTYPE_F64,
};

/// Returns the `DType` of a C++ type. It is `Unknown` for `void`, and for any other type that lowtide has no name for.
template <typename Element> constexpr DType dtype_of() {
    using T = std::remove_cv_t<Element>;
    if (std::is_same_v<T, bool>) return DType::Bool;
    if (std::is_same_v<T, uint8_t>) return DType::U8;
    if (std::is_same_v<T, int8_t>) return DType::I8;
    if (std::is_same_v<T, uint16_t>) return DType::U16;
    if (std::is_same_v<T, int16_t>) return DType::I16;
    if (std::is_same_v<T, uint32_t>) return DType::U32;
    if (std::is_same_v<T, int32_t>) return DType::I32;
    if (std::is_same_v<T, int64_t> || std::is_same_v<T, long long>) return DType::I64;
    if (std::is_same_v<T, float>) return DType::F32;
    if (std::is_same_v<T, double>) return DType::F64;
    return DType::Unknown;
}

namespace detail {

/// One reference to a C value. Copying it allocates nothing.
class Reference {
public:
    Reference() = default;
    explicit Reference(lowtide_value *handle) : handle_(handle) {}
    Reference(const Reference &other) : handle_(other.handle_ ? lowtide_value_retain(other.handle_) : nullptr) {}
    Reference(Reference &&other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
    ~Reference() { lowtide_value_free(handle_); }

    Reference &operator=(Reference other) noexcept {
        std::swap(handle_, other.handle_);
        return *this;
    }

    lowtide_value *get() const { return handle_; }

private:
    lowtide_value *handle_ = nullptr;
};

template <typename Function, typename... Arguments> Reference make(Function function, const Arguments &...arguments) {
    return Reference(call<lowtide_value *>(function, arguments...));
}

} // namespace detail

/// A strided array on some device. A result owns its elements, and outlives its model and runtime.
class Tensor {
public:
    Tensor() = default;
    explicit Tensor(detail::Reference reference) : reference_(std::move(reference)) {}

    /// Returns false for a tensor that was default-constructed or moved from.
    bool defined() const { return get() != nullptr; }
    DType dtype() const { return static_cast<DType>(lowtide_tensor_dtype(get())); }
    Device device() const { return Device(lowtide_tensor_device(get())); }
    size_t rank() const { return lowtide_tensor_rank(get()); }
    const Sizes shape() const & { return Sizes(lowtide_tensor_shape(get()), rank()); }
    Sizes shape() && { return shape(); }
    /// The strides count elements, not bytes.
    const Sizes strides() const & { return Sizes(lowtide_tensor_strides(get()), rank()); }
    Sizes strides() && { return strides(); }
    size_t elements() const { return lowtide_tensor_elements(get()); }
    size_t bytes() const { return lowtide_tensor_bytes(get()); }
    bool is_contiguous() const { return lowtide_tensor_is_contiguous(get()); }
    bool is_writable() const { return lowtide_tensor_is_writable(get()); }

    /// Returns the address of the first element, on the tensor's device. `T` is the elements' type or `void`, and must
    /// be `const` for a read-only tensor.
    ///
    /// A pointer or handle is given out only if a variable keeps it alive. So `result.tensor().data()` compiles, and
    /// `model(x).tensor().data()` does not. To tell the two apart, the accessors of a variable return `const` values,
    /// and the deleted overloads match only temporaries that are not `const`.
    template <typename T = void> T *data() const & {
        if constexpr (!std::is_void_v<T>) check_element<T>();
        if (!std::is_const_v<T> && !is_writable()) throw InputError("the tensor is read-only. Ask for data<const T>()");
        return static_cast<T *>(lowtide_tensor_data(get()));
    }
    template <typename T = void> T *data() && = delete; // It would dangle. Keep the tensor in a variable.

    /// Makes a contiguous copy on the host, from any device and layout.
    Tensor to_host() const { return Tensor(detail::make(lowtide_tensor_to_host, get())); }

    /// Copies the elements to the host in row-major order.
    template <typename T> std::vector<T> to_vector() const {
        check_element<T>();
        std::vector<T> copy(elements());
        detail::check(lowtide_tensor_copy_to_host(get(), copy.data(), bytes()));
        return copy;
    }

    /// Returns the C handle, which this object still owns.
    lowtide_tensor *get() const & { return reference_.get(); }
    lowtide_tensor *get() && = delete; // It would dangle. Keep this object in a variable.

private:
    template <typename T> void check_element() const {
        static_assert(dtype_of<T>() != DType::Unknown, "no tensor holds this type. Use data<void>()");
        if (dtype_of<T>() != dtype()) throw InputError("the tensor holds another type of element. See its dtype()");
    }

    detail::Reference reference_;
};

/// What `from_blob` cannot tell from a pointer.
class TensorOptions {
public:
    TensorOptions() = default;
    TensorOptions(DType type) { dtype(type); }

    /// The element type must be given for a `void *` and for 16-bit floats.
    LOWTIDE_SETTER(TensorOptions, dtype, (DType type), detail::set(fields_.dtype, type))
    /// Only its kind matters: the driver is asked which GPU holds the pointer.
    LOWTIDE_SETTER(TensorOptions, device, (Device where), fields_.device_kind = where.get().kind)
    /// The `cudaStream_t` or `CUstream` that fills the memory. Each use of the tensor waits for its work so far.
    LOWTIDE_SETTER(TensorOptions, stream, (void *producer), fields_.stream = producer)

    lowtide_blob get() const { return fields_; }

private:
    lowtide_blob fields_ = detail::zeroed<lowtide_blob>();
};

/// Wraps host or GPU memory, which must last while the tensor is used, without copying it. Strides are in elements.
/// The pointer's type gives the default dtype, and the tensor may serve as an output unless it is `const`.
template <typename T>
Tensor from_blob(T *data, detail::SizesRef shape, detail::SizesRef strides, const TensorOptions &options = {}) {
    if (!strides.empty() && strides.size() != shape.size()) throw InputError("a tensor needs one stride for each axis");
    lowtide_blob blob = options.get();
    if (blob.dtype == LOWTIDE_DTYPE_UNKNOWN) blob.dtype = static_cast<lowtide_dtype>(dtype_of<T>());
    if (blob.dtype == LOWTIDE_DTYPE_UNKNOWN) throw InputError("the pointer's type names no element. Give a DType");
    blob.data = data;
    blob.rank = shape.size();
    blob.shape = shape.data();
    blob.strides = strides.empty() ? nullptr : strides.data();
    blob.writable = !std::is_const_v<T>;
    return Tensor(detail::make(lowtide_tensor_from_blob, &blob));
}

/// Wraps memory that is row-major with no gaps.
template <typename T> Tensor from_blob(T *data, detail::SizesRef shape, const TensorOptions &options = {}) {
    return from_blob(data, shape, ArrayRef<int64_t>(), options);
}

/// Makes a tensor of zeros on the host.
inline Tensor zeros(detail::SizesRef shape, DType dtype = DType::F32) {
    return Tensor(detail::make(lowtide_tensor_zeros, static_cast<lowtide_dtype>(dtype), shape.data(), shape.size()));
}

/// Makes a tensor that has a type and a shape but no elements, for `plan`, `Model::reserve` and `Model::output_types`.
inline Tensor placeholder(detail::SizesRef shape, DType dtype = DType::F32) {
    const auto code = static_cast<lowtide_dtype>(dtype);
    return Tensor(detail::make(lowtide_tensor_placeholder, code, shape.data(), shape.size()));
}

} // namespace lowtide

// Shapes and strides. Include <lowtide.hpp>, not this file.
#pragma once

#include <algorithm>

#include "array_ref.hpp"
#include "error.hpp"

namespace lowtide {

class Sizes;

namespace detail {

/// A parameter that takes whatever an `ArrayRef` takes, and the `Sizes` of a temporary too.
struct SizesRef : ArrayRef<int64_t> {
    using ArrayRef::ArrayRef;
    SizesRef(ArrayRef<int64_t> items) : ArrayRef(items) {}
    SizesRef(const Sizes &sizes);
};

} // namespace detail

/// A copy of a tensor's shape or strides. It allocates nothing, and outlives the tensor.
///
/// Its pointers follow the rule at `Tensor::data`. A `Sizes` in a variable points to its own items. One that comes
/// straight from a tensor in a variable points to the tensor's, so `t.shape().begin()` and `t.shape().end()` form a
/// valid range.
class Sizes {
public:
    Sizes() = default;

    size_t size() const { return size_; }
    bool empty() const { return size_ == 0; }
    int64_t operator[](size_t axis) const { return items_[axis]; }
    std::vector<int64_t> to_vector() const { return std::vector<int64_t>(begin(), end()); }

    const int64_t *data() const & { return items_.data(); }
    const int64_t *begin() const & { return data(); }
    const int64_t *end() const & { return data() + size_; }
    operator ArrayRef<int64_t>() const & { return {data(), size_}; }

    const int64_t *data() const && { return source_; }
    const int64_t *begin() const && { return source_; }
    const int64_t *end() const && { return source_ + size_; }
    operator ArrayRef<int64_t>() const && { return {source_, size_}; }

    const int64_t *data() && = delete;        // It would dangle. Keep the sizes in a variable.
    const int64_t *begin() && = delete;       // It would dangle. Keep the sizes in a variable.
    const int64_t *end() && = delete;         // It would dangle. Keep the sizes in a variable.
    operator ArrayRef<int64_t>() && = delete; // It would dangle. Keep the sizes in a variable.

    friend bool operator==(const Sizes &left, const Sizes &right) { return left.equals(right); }
    friend bool operator==(const Sizes &left, ArrayRef<int64_t> right) { return left.equals(right); }
    friend bool operator==(ArrayRef<int64_t> left, const Sizes &right) { return right.equals(left); }
    friend bool operator!=(const Sizes &left, const Sizes &right) { return !left.equals(right); }
    friend bool operator!=(const Sizes &left, ArrayRef<int64_t> right) { return !left.equals(right); }
    friend bool operator!=(ArrayRef<int64_t> left, const Sizes &right) { return !right.equals(left); }

private:
    friend class Tensor;

    Sizes(const int64_t *source, size_t size) : source_(source), size_(size) {
        // A later library could have a higher limit than the header that this program was built with.
        if (size > items_.size()) throw UnsupportedError("a tensor has too many axes. Use a later lowtide.hpp");
        std::copy_n(source, size, items_.begin());
    }

    bool equals(ArrayRef<int64_t> other) const { return std::equal(begin(), end(), other.begin(), other.end()); }

    std::array<int64_t, LOWTIDE_MAX_RANK> items_{};
    const int64_t *source_ = nullptr;
    size_t size_ = 0;
};

inline detail::SizesRef::SizesRef(const Sizes &sizes) : ArrayRef(sizes.data(), sizes.size()) {}

} // namespace lowtide

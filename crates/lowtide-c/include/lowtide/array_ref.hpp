// Lists that are passed without allocating. Include <lowtide.hpp>, not this file.
#pragma once

#include <array>
#include <cstddef>
#include <initializer_list>
#include <vector>

namespace lowtide {

/// Borrows a braced list, a vector or an array. It is for parameters, and must not outlive what it borrows.
template <typename T> class ArrayRef {
public:
    ArrayRef() = default;
    ArrayRef(const T *data, size_t size) : data_(data), size_(size) {}
    ArrayRef(const std::initializer_list<T> &items) : ArrayRef(items.begin(), items.size()) {}
    ArrayRef(const std::vector<T> &items) : ArrayRef(items.data(), items.size()) {}
    template <size_t N> ArrayRef(const std::array<T, N> &items) : ArrayRef(items.data(), N) {}

    const T *data() const { return data_; }
    size_t size() const { return size_; }
    bool empty() const { return size_ == 0; }
    const T *begin() const { return data_; }
    const T *end() const { return data_ + size_; }
    const T &operator[](size_t index) const { return data_[index]; }
    std::vector<T> to_vector() const { return std::vector<T>(begin(), end()); }

    friend bool operator==(ArrayRef left, ArrayRef right) {
        if (left.size() != right.size()) return false;
        for (size_t index = 0; index < left.size(); ++index) {
            if (!(left[index] == right[index])) return false;
        }
        return true;
    }

    friend bool operator!=(ArrayRef left, ArrayRef right) { return !(left == right); }

private:
    const T *data_ = nullptr;
    size_t size_ = 0;
};

namespace detail {

/// Holds the C form of each item of a list, on the stack unless there are many.
template <typename C> class CArray {
public:
    template <typename T> explicit CArray(ArrayRef<T> items) : heap_(items.size() > on_stack ? items.size() : 0) {
        C *place = heap_.empty() ? stack_ : heap_.data();
        for (const T &item : items) *place++ = item.get();
    }

    const C *data() const { return heap_.empty() ? stack_ : heap_.data(); }

private:
    enum { on_stack = 64 };
    C stack_[on_stack] = {};
    std::vector<C> heap_;
};

} // namespace detail
} // namespace lowtide

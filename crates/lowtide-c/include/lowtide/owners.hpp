// Standard containers that give out no view of a temporary. Include <lowtide.hpp>, not this file.
//
// An item of a temporary `std::vector` or `std::optional` looks like a variable to the compiler, which defeats the rule
// at `Tensor::data`. These two behave as their bases do, except on a temporary: there they return items by value, and
// the accessors that must return a pointer are deleted.
#pragma once

#include <optional>
#include <utility>
#include <vector>

namespace lowtide::detail {

/// A `std::optional` for which `feed.read()->tensor.data()` does not compile.
template <typename T> class Optional : public std::optional<T> {
    using Base = std::optional<T>;

public:
    using Base::Base;
    Optional(Base item) : Base(std::move(item)) {}

    T *operator->() & { return Base::operator->(); }
    const T *operator->() const & { return Base::operator->(); }
    T *operator->() && = delete; // It would dangle. Keep the result in a variable, or use value().

    T &operator*() & { return Base::operator*(); }
    const T &operator*() const & { return Base::operator*(); }
    T operator*() && { return std::move(**this); }

    T &value() & { return Base::value(); }
    const T &value() const & { return Base::value(); }
    T value() && { return std::move(value()); }
};

/// A `std::vector` for which `model(x).tensors()[0].data()` does not compile. As with `Value`, a `const` temporary
/// comes from a variable that keeps the tensors alive, so its items are `const` and do give out pointers.
template <typename T> class List : public std::vector<T> {
    using Base = std::vector<T>;

public:
    using Base::Base;
    List(Base items) : Base(std::move(items)) {}

#define LOWTIDE_ITEM(name, parameters, arguments)                                                                      \
    T &name parameters & { return Base::name arguments; }                                                              \
    const T &name parameters const & { return Base::name arguments; }                                                  \
    T name parameters && { return std::move(Base::name arguments); }                                                   \
    const T name parameters const && { return Base::name arguments; }

    LOWTIDE_ITEM(operator[], (typename Base::size_type index), (index))
    LOWTIDE_ITEM(at, (typename Base::size_type index), (index))
    LOWTIDE_ITEM(front, (), ())
    LOWTIDE_ITEM(back, (), ())
#undef LOWTIDE_ITEM

// On a temporary these would dangle. Keep the list in a variable, as a range-based `for` does.
#define LOWTIDE_VIEW(name)                                                                                             \
    auto name() & { return Base::name(); }                                                                             \
    auto name() const & { return Base::name(); }                                                                       \
    void name() const && = delete;

    LOWTIDE_VIEW(data)
    LOWTIDE_VIEW(begin)
    LOWTIDE_VIEW(end)
    LOWTIDE_VIEW(cbegin)
    LOWTIDE_VIEW(cend)
    LOWTIDE_VIEW(rbegin)
    LOWTIDE_VIEW(rend)
    LOWTIDE_VIEW(crbegin)
    LOWTIDE_VIEW(crend)
#undef LOWTIDE_VIEW
};

} // namespace lowtide::detail

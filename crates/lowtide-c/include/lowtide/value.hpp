// What models take and give. Include <lowtide.hpp>, not this file.
#pragma once

#include "owners.hpp"
#include "tensor.hpp"

namespace lowtide {

enum class Kind : lowtide_kind {
    None = LOWTIDE_KIND_NONE,
    Tensor = LOWTIDE_KIND_TENSOR,
    Bool = LOWTIDE_KIND_BOOL,
    Int = LOWTIDE_KIND_INT,
    Float = LOWTIDE_KIND_FLOAT,
    String = LOWTIDE_KIND_STRING,
    Tuple = LOWTIDE_KIND_TUPLE,
    List = LOWTIDE_KIND_LIST,
    Dict = LOWTIDE_KIND_DICT,
};

/// A tensor, a plain value, or a tuple, list or dict of values. Asking for another kind throws `InputError`.
class Value {
public:
    /// Makes Python's `None`.
    Value() : reference_(detail::make(lowtide_value_new_none)) {}
    Value(const Tensor &tensor) : reference_(lowtide_value_retain(tensor.get())) {}
    Value(const char *text) : reference_(detail::make(lowtide_value_new_string, text)) {}
    Value(const std::string &text) : Value(detail::c_string(text)) {}
    template <typename T, std::enable_if_t<std::is_arithmetic_v<T>, int> = 0>
    Value(T number) : reference_(from_number(number)) {}
    explicit Value(detail::Reference reference) : reference_(std::move(reference)) {}

    static Value tuple(ArrayRef<Value> items) {
        return Value(detail::make(lowtide_value_new_tuple, Handles(items).data(), items.size()));
    }

    static Value list(ArrayRef<Value> items) {
        return Value(detail::make(lowtide_value_new_list, Handles(items).data(), items.size()));
    }

    static Value dict(ArrayRef<std::pair<Value, Value>> entries) {
        std::vector<lowtide_value *> keys, items;
        for (const auto &entry : entries) {
            keys.push_back(entry.first.get());
            items.push_back(entry.second.get());
        }
        return Value(detail::make(lowtide_value_new_dict, keys.data(), items.data(), entries.size()));
    }

    Kind kind() const { return static_cast<Kind>(lowtide_value_kind(get())); }

    /// `Tensor::data` says why the accessors of a named value return `const`.
    const Tensor tensor() const & {
        if (kind() != Kind::Tensor) throw InputError("the value is not a tensor. Take an item from it, or see kind()");
        return Tensor(reference_);
    }
    Tensor tensor() && { return tensor(); }

    bool as_bool() const { return detail::call<bool>(lowtide_value_as_bool, get()); }
    int64_t as_int() const { return detail::call<int64_t>(lowtide_value_as_int, get()); }
    double as_float() const { return detail::call<double>(lowtide_value_as_float, get()); }
    std::string as_string() const { return {detail::call<const char *>(lowtide_value_as_string, get()), size()}; }

    /// The number of items in a tuple, list or dict.
    size_t size() const { return lowtide_value_size(get()); }
    /// Returns an item of a tuple, list or dict, by position. It keeps none of the other items' memory alive.
    const Value operator[](size_t index) const & { return Value(detail::make(lowtide_value_item, get(), index)); }
    Value operator[](size_t index) && { return (*this)[index]; }
    /// An item of a dict, by its key.
    const Value operator[](const std::string &name) const & {
        return Value(detail::make(lowtide_value_get, get(), detail::c_string(name)));
    }
    Value operator[](const std::string &name) && { return (*this)[name]; }
    /// A key of a dict, by position.
    const Value key(size_t index) const & { return Value(detail::make(lowtide_value_key, get(), index)); }
    Value key(size_t index) && { return key(index); }

    /// Returns every tensor, depth first, which is the order of `Model::run_into`'s outputs.
    const detail::List<Tensor> tensors() const & {
        detail::List<Tensor> found;
        collect(found);
        return found;
    }
    detail::List<Tensor> tensors() && { return tensors(); }

    /// Returns the C handle, which this object still owns.
    lowtide_value *get() const & { return reference_.get(); }
    lowtide_value *get() && = delete; // It would dangle. Keep this object in a variable.

private:
    using Handles = detail::CArray<lowtide_value *>;

    template <typename T> static detail::Reference from_number(T number) {
        if constexpr (std::is_same_v<T, bool>) {
            return detail::make(lowtide_value_new_bool, number);
        } else if constexpr (std::is_floating_point_v<T>) {
            return detail::make(lowtide_value_new_float, static_cast<double>(number));
        } else {
            const auto wide = static_cast<int64_t>(number);
            if (std::is_unsigned_v<T> && wide < 0) throw InputError("an integer does not fit in 64 signed bits");
            return detail::make(lowtide_value_new_int, wide);
        }
    }

    void collect(std::vector<Tensor> &found) const {
        if (kind() == Kind::Tensor) found.push_back(tensor());
        if (kind() == Kind::String) return;
        for (size_t index = 0; index < size(); ++index) (*this)[index].collect(found);
    }

    detail::Reference reference_;
};

/// Anything that makes a `Value` is an argument by position. `named` makes one by name.
class Argument {
public:
    template <typename T, std::enable_if_t<std::is_convertible_v<const T &, Value>, int> = 0>
    Argument(const T &value) : value_(value) {}

    friend Argument named(std::string name, const Value &value);

    /// The C form, which lasts as long as this object.
    lowtide_argument get() const & { return {name_ ? detail::c_string(*name_) : nullptr, value_.get()}; }
    lowtide_argument get() && = delete; // It would dangle. Keep this object in a variable.

private:
    std::optional<std::string> name_;
    Value value_;
};

inline Argument named(std::string name, const Value &value) {
    Argument argument(value);
    argument.name_ = std::move(name);
    return argument;
}

} // namespace lowtide

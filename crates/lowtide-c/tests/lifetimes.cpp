// Nothing in the C++ wrapper hands out a view of a temporary. This is built with AddressSanitizer.

#include <lowtide.hpp>

#include <type_traits>

#include "check.hpp"

using namespace lowtide;
using Shape = std::vector<int64_t>;

/// Asserts that these accessors compile on a variable of this type, and not on a temporary.
#define NEEDS_A_VARIABLE(Type, ...)                                                                                    \
    {                                                                                                                  \
        const auto probe = [](auto &&it) -> decltype(void(static_cast<decltype(it)>(it) __VA_ARGS__)) {};              \
        static_assert(std::is_invocable_v<decltype(probe), Type &>, #Type #__VA_ARGS__);                               \
        static_assert(!std::is_invocable_v<decltype(probe), Type>, #Type #__VA_ARGS__);                                \
    }

[[maybe_unused]] static void pointers_into_temporaries_do_not_compile() {
    NEEDS_A_VARIABLE(Tensor, .template data<float>());
    NEEDS_A_VARIABLE(Tensor, .get());
    NEEDS_A_VARIABLE(Tensor, .shape().data());
    NEEDS_A_VARIABLE(Tensor, .shape().begin());
    NEEDS_A_VARIABLE(Tensor, .strides().end());
    NEEDS_A_VARIABLE(Value, .get());
    NEEDS_A_VARIABLE(Value, .tensor().data());
    NEEDS_A_VARIABLE(Value, .tensor().shape().data());
    NEEDS_A_VARIABLE(Value, [1]["name"].tensor().data());
    NEEDS_A_VARIABLE(Value, .key(0).get());
    NEEDS_A_VARIABLE(Frame, .tensor.data());
    NEEDS_A_VARIABLE(Value, .tensors()[0].data());
    NEEDS_A_VARIABLE(Value, .tensors().at(0).get());
    NEEDS_A_VARIABLE(Value, .tensors().front().shape().data());
    NEEDS_A_VARIABLE(decltype(Feed().read()), ->tensor.data());
    NEEDS_A_VARIABLE(decltype(Feed().read()), .value().tensor.data());
    NEEDS_A_VARIABLE(decltype(Feed().begin()), ->tensor.data());
    NEEDS_A_VARIABLE(decltype(std::declval<FeedGroup>().read()), ->tensor.data());
    NEEDS_A_VARIABLE(decltype(std::declval<FeedGroup>().read_frames()), [0].tensor.data());
    NEEDS_A_VARIABLE(decltype(std::declval<FeedGroup>().read_frames()), .begin());
    NEEDS_A_VARIABLE(MemoryPlan, .outputs.tensor().get());
    NEEDS_A_VARIABLE(Argument, .get());
    NEEDS_A_VARIABLE(Model, .get());
    NEEDS_A_VARIABLE(Runtime, .get());
    NEEDS_A_VARIABLE(Feed, .get());
    NEEDS_A_VARIABLE(FeedGroup, .get());
    NEEDS_A_VARIABLE(Image, .mean(1).get());
    NEEDS_A_VARIABLE(FeedGroupOptions, .padded(true).get());
    static_assert(std::is_convertible_v<decltype(std::declval<Tensor &>().shape()), ArrayRef<int64_t>>);
    static_assert(!std::is_convertible_v<decltype(Tensor().shape()), ArrayRef<int64_t>>);
}

static const float six[] = {1, -2, 3, -4, 5, -6};

static void sizes_outlive_their_tensor() {
    const Model model = load(NESTED, {}, ModelOptions().entry("echo"));
    const Tensor x = from_blob(six, {2, 3});
    const auto shape = model(x).tensor().shape();
    const auto &strides = model(x).tensor().strides();
    Value result = model(x);
    const auto of_result = result.tensor().shape();
    result = Value();
    Shape looped;
    for (const int64_t size : model(x).tensor().shape()) looped.push_back(size);
    CHECK(shape == Shape{2, 3} && Shape{3, 1} == strides && of_result == shape && shape != strides);
    CHECK(looped == shape.to_vector() && zeros(model(x).tensor().shape()).shape() == shape);
    CHECK(from_blob(six, model(x).tensor().shape(), model(x).tensor().strides()).is_contiguous());
}

static void a_variable_lends_through_any_chain() {
    const Value result = load(NESTED)(from_blob(six, {2, 3}));
    const float *negated = result[2]["negated"].tensor().data<float>();
    const ArrayRef<int64_t> shape = result[0].tensor().shape();
    const Shape copied(result[0].tensor().shape().begin(), result[0].tensor().shape().end());
    CHECK(negated[1] == 2 && shape == Shape{2, 3} && shape == copied);
    CHECK(result[0].tensor().shape() == shape && shape == result[0].tensor().shape());
}

static void options_outlive_their_chain() {
    const auto &runtime = RuntimeOptions().threads(1).memory_limit(64 << 20);
    auto &&model = ModelOptions().entry("echo").image(Image().size(1, 1).std(2));
    CHECK(load(NESTED, runtime, model).memory().limit_bytes == 64 << 20);
    Image image;
    CHECK(&image.size(1, 1).mean(2) == &image && image.get()->mean[2] == 2);
}

static void an_iterator_keeps_its_feed() {
    const Runtime runtime(RuntimeOptions().threads(1));
    auto frames = runtime.open_feed(VIDEO).begin();
    auto batches = FeedGroup({runtime.open_feed(VIDEO)}).begin();
    const Frame &first = *runtime.open_feed(VIDEO).begin();
    CHECK((++frames)->number == 1 && (++batches)->frames.at(0).number == 1 && first.tensor.rank() == 3);
}

static void items_outlive_their_container() {
    const Runtime runtime(RuntimeOptions().threads(1));
    const Feed feed = runtime.open_feed(VIDEO);
    const Frame &first = *feed.read(), &second = feed.read().value();
    const std::optional<Frame> third = runtime.open_feed(VIDEO).read();
    CHECK(first.number == 0 && second.number == 1 && second.tensor.rank() == 3 && third->tensor.data() != nullptr);

    const Model model = load(NESTED, {}, ModelOptions().entry("echo"));
    const Value result = model(from_blob(six, {2, 3}));
    const Tensor &of_variable = result.tensors()[0], &of_temporary = model(from_blob(six, {2, 3})).tensors()[0];
    const std::vector<Tensor> all = model(from_blob(six, {2, 3})).tensors();
    CHECK(of_variable.data<float>()[1] == -2 && of_temporary.data<float>()[2] == 3 && all[0].data<float>()[3] == -4);
}

int main() {
    RUN(items_outlive_their_container);
    RUN(sizes_outlive_their_tensor);
    RUN(a_variable_lends_through_any_chain);
    RUN(options_outlive_their_chain);
    RUN(an_iterator_keeps_its_feed);
}

// The C++ wrapper, and through it most of the C interface.

#include <lowtide.hpp>

#include <atomic>
#include <sstream>
#include <thread>

#include "check.hpp"

using namespace lowtide;
using Floats = std::vector<float>;
using Shape = std::vector<int64_t>;

static const float six[] = {1, -2, 3, -4, 5, -6};

static Floats floats(const Value &value) {
    return value.tensor().to_vector<float>();
}

static Model method(const char *name, ModelOptions options = {}) {
    return load(NESTED, {}, options.entry(name));
}

static void arguments_go_by_position_or_name() {
    const Model model = load(NESTED);
    const Tensor x = from_blob(six, {2});
    CHECK(floats(model(x)[0]) == Floats{2, -4});
    CHECK(floats(model(x, 0.5)[0]) == Floats{0.5, -1});
    CHECK(floats(model(named("scale", 3.0f), named("x", x))[0]) == Floats{3, -6});
    CHECK(floats(model.run(std::vector<Argument>{x, named("scale", -1.0)})[0]) == Floats{-1, 2});
    THROWS(InputError, "zero byte", model(named(std::string("x\0y", 3), x)));
    THROWS(InputError, "64 signed bits", model(x, UINT64_MAX));
}

static void results_nest_as_the_sources_do() {
    const Value result = load(NESTED)(from_blob(six, {2, 3}));
    CHECK(result.kind() == Kind::Tuple && result[1].kind() == Kind::List && result[2].kind() == Kind::Dict);
    CHECK(floats(result[1][1]) == Floats{-3} && result[1][1].tensor().rank() == 0);
    CHECK(result[2].key(0).as_string() == "negated" && floats(result[2]["negated"]) == floats(result[2][0]));
    CHECK(result[3].as_int() == 2 && result.tensors().size() == 4);
    THROWS(InputError, "not a tensor", result.tensor());
    THROWS(InputError, "no item 4", result[4]);
    THROWS(InputError, "negated", result[2]["other"]);
    THROWS(InputError, "not a dict", result["negated"]);
    THROWS(InputError, "an int, not a float", result[3].as_float());
}

static void arguments_nest_too() {
    const Tensor a = from_blob(six, {2}), b = from_blob(six + 2, {2});
    const Value table = Value::dict({{"a", a}, {"é", b}});
    // There are more items than fit on the stack.
    const Value items = Value::list(std::vector<Value>(70, a));
    const Value result = method("gather")(Value::tuple({a, 3}), items, table, "é", true);
    CHECK(floats(result[0]) == Floats{-76, 150});
    CHECK(result[1].as_string() == "é" && result[2].as_bool() && result[3].as_float() == 1.5);
    THROWS(InputError, "twice", Value::dict({{1, a}, {1, b}}));
    THROWS(InputError, "key", Value::dict({{a, a}}));
}

static void any_number_of_outputs_can_be_supplied() {
    const Model model = method("spread");
    for (const int64_t count : {1, 64, 65}) {
        Floats given;
        while (given.size() < static_cast<size_t>(count)) given.push_back(static_cast<float>(given.size() + 1));
        std::vector<Tensor> outputs;
        for (const Tensor &type : model.output_types({placeholder({count, 1})}).tensors()) {
            outputs.push_back(zeros(type.shape(), type.dtype()));
        }
        model.run_into({from_blob(given.data(), {count, 1})}, outputs);
        Floats got;
        for (const Tensor &output : outputs) got.push_back(*output.data<float>());
        CHECK(got == given);
    }
}

static void blobs_are_wrapped_in_any_layout() {
    const Model model = method("echo");
    const Tensor turned = from_blob(six, {3, 2}, {1, 3});
    CHECK(turned.data<const float>() == six && turned.strides() == Shape{1, 3} && !turned.is_contiguous());
    CHECK(floats(model(turned)) == Floats{1, -4, -2, 5, 3, -6} && floats(turned) == floats(model(turned)));
    CHECK(turned.to_host().is_contiguous() && turned.to_host().shape() == Shape{3, 2});
    CHECK(floats(model(from_blob(six + 5, {2, 2}, {0, -2}))) == Floats{-6, -4, -6, -4});
    CHECK(model(from_blob(static_cast<float *>(nullptr), {0, 3})).tensor().shape() == Shape{0, 3});
    THROWS(InputError, "read-only", turned.data<float>());
    THROWS(InputError, "another type", turned.to_vector<int32_t>());
    THROWS(InputError, "one stride", from_blob(six, {2, 3}, {1}));
    THROWS(InputError, "DType", from_blob(static_cast<const void *>(six), {6}));
}

static void every_dtype_goes_through() {
    const Model model = method("echo");
    const size_t sizes[] = {1, 1, 1, 2, 2, 4, 4, 8, 2, 2, 4, 8};
    for (int code = LOWTIDE_DTYPE_BOOL; code <= LOWTIDE_DTYPE_F64; ++code) {
        const Tensor echoed = model(zeros({3}, static_cast<DType>(code))).tensor();
        CHECK(echoed.dtype() == static_cast<DType>(code) && echoed.bytes() == 3 * sizes[code - 1]);
    }
    const int16_t shorts[] = {-7, 300};
    CHECK(model(from_blob(shorts, {2})).tensor().to_vector<int16_t>() == std::vector<int16_t>{-7, 300});
}

static void image_options_reach_the_model() {
    const uint8_t pixels[] = {10, 20, 30, 20, 30, 40, 30, 40, 50, 80, 90, 100};
    const auto gives = [&](const Image &image, const Shape &shape, const Floats &expected) {
        const Tensor got = method("echo", ModelOptions().image(image, {"x"}))(from_blob(pixels, {1, 4, 3})).tensor();
        return got.shape() == shape && are_close(got.data<float>(), expected.data(), expected.size(), 1e-4f);
    };
    // Each expectation is the first few elements.
    const Image plain = Image().scale(1);
    CHECK(gives(Image(), {1, 3, 1, 4}, {10 / 255.f, 20 / 255.f}));
    CHECK(gives(Image(plain).layout(ImageLayout::Nhwc).channels(ChannelOrder::Bgr).mean(1, 2, 3).std(1, 2, 7),
                {1, 1, 4, 3}, {29, 9, 1}));
    CHECK(gives(Image(plain).channels(ChannelOrder::Gray), {1, 1, 1, 4}, {18.15f}));
    CHECK(gives(Image(plain).size(1, 2).antialias(false), {1, 3, 1, 2}, {15, 55}));
    CHECK(gives(Image(plain).size(1, 2), {1, 3, 1, 2}, {120 / 7.f, 50}));
    CHECK(gives(Image(plain).size(1, 2).shorter_side(1), {1, 3, 1, 2}, {20, 30}));
    CHECK(gives(Image(plain).size(1, 2).interpolation(Interpolation::Nearest), {1, 3, 1, 2}, {20, 80}));
    CHECK(
        gives(Image(plain).size(1, 2).interpolation(Interpolation::Cubic).antialias(false), {1, 3, 1, 2}, {14.0625f}));
}

static void a_graph_is_cut_at_named_tensors() {
    const Tensor x = from_blob(six, {1, 3});
    const Value both = load(CHAIN, {}, ModelOptions().outputs({"hidden", "y"}))(x);
    CHECK(floats(both["hidden"]) == Floats{1, 0, 3} && floats(both["y"]) == Floats{-1, 0, -3});
    CHECK(floats(load(CHAIN, {}, ModelOptions().inputs({"hidden"}))(named("hidden", x))) == Floats{-1, 2, -3});
}

static void models_describe_themselves() {
    const Model model = load(NESTED);
    const Parameter scale = model.description().inputs.at(1), x = inspect(CHAIN).inputs.at(0);
    CHECK(model.name() == "nested.pt" && model.precision() == Precision::F32);
    CHECK(model.runtime().device() == "cpu" && Device("cuda:1") == Device::cuda(1));
    CHECK(scale.name == "scale" && scale.annotation == "float" && scale.optional && !scale.shape);
    CHECK(x.dtype == DType::F32 && x.shape == Shape{-1, 3} && x.axis_names.at(0) == "batch" && !x.optional);
    const Description search = inspect(NESTED, ModelOptions().entry("search"));
    CHECK(search.format.find("TorchScript") == 0 && !search.operators.at(0).supported);
    CHECK(inspect(DIGITS).stored_bytes > 100000 && !version().empty());
}

static void the_plan_is_a_limit_that_is_enough() {
    const auto options = RuntimeOptions().threads(2).concurrency(2);
    const MemoryPlan needed = plan(DIGITS, {placeholder({8, 3, 32, 32})}, options);
    CHECK(needed.weights_bytes + needed.arena_bytes + needed.plan_bytes + needed.device_bytes == needed.total_bytes);
    CHECK(needed.outputs.tensor().shape() == Shape{8, 10} && needed.output_bytes == 320 && needed.steps > 0);

    const Model model = load(DIGITS, RuntimeOptions(options).memory_limit(needed.total_bytes));
    model.reserve({placeholder({8, 3, 32, 32})});
    CHECK(model.memory().total_bytes == needed.total_bytes && model.memory().limit_bytes == needed.total_bytes);
    const auto report = model.memory();
    CHECK(report.total_bytes + report.other_bytes.value() == report.resident_bytes && !report.card_bytes);
    THROWS(MemoryLimitError, "no room", model(zeros({512, 3, 32, 32})));
    CHECK(model(zeros({8, 3, 32, 32})).tensor().elements() == 80);

    std::ostringstream text;
    text << needed << model.memory();
    CHECK(text.str().find("memory needed on cpu") == 0 && text.str().find("digits.pt weights") != std::string::npos);
    const auto half = ModelOptions().precision(Precision::F16);
    const MemoryPlan on_gpu = plan(DIGITS, {placeholder({1, 3, 32, 32})}, RuntimeOptions().device("cuda"), half);
    CHECK(on_gpu.device.is_cuda() && on_gpu.precision == Precision::F16);

    const auto fixed_bytes = [](RuntimeOptions given) {
        return plan(DIGITS, {placeholder({1, 3, 32, 32})}, given.card("T4")).device_bytes;
    };
    const int64_t by_default = fixed_bytes(RuntimeOptions()), stacks = 40 << 20;
    CHECK(fixed_bytes(RuntimeOptions().keep_cuda_stack_limit(true)) == by_default);
    CHECK(fixed_bytes(RuntimeOptions().keep_cuda_stack_limit(false)) == by_default - stacks);
}

static void trim_and_close_give_memory_back_and_leave_results() {
    const Runtime runtime(RuntimeOptions().threads(2));
    const Model digits = runtime.load(DIGITS), chain = runtime.load(CHAIN);
    const Tensor picture = runtime.copy_to_device(zeros({4, 3, 32, 32})), result = digits(picture).tensor();
    const Floats before = floats(result);
    const int64_t running = runtime.memory().total_bytes;
    runtime.trim();
    CHECK(runtime.memory().total_bytes < running && runtime.memory().peak_bytes >= running);
    chain.close();
    CHECK(chain.is_closed() && !runtime.is_closed() && floats(digits(picture)) == before);
    runtime.close();
    CHECK(digits.is_closed() && runtime.memory().total_bytes == 0 && floats(result) == before);
    THROWS(ClosedError, "closed", digits(picture));
    THROWS(ClosedError, "closed", runtime.load(DIGITS));
}

static void an_idle_runtime_gives_all_back_and_wakes() {
    using namespace std::chrono_literals;
    const Model model = load(DIGITS, RuntimeOptions().idle_timeout(20ms));
    const Floats before = floats(model(zeros({1, 3, 16, 16})));
    for (int wait = 0; wait < 3000 && model.memory().total_bytes > 0; ++wait) std::this_thread::sleep_for(10ms);
    CHECK(model.memory().total_bytes == 0 && floats(model(zeros({1, 3, 16, 16}))) == before);
}

static void threads_share_a_model_while_it_closes() {
    const Model model = load(CHAIN, RuntimeOptions().concurrency(2));
    const Tensor x = from_blob(six, {1, 3});
    std::atomic<int> right{0}, wrong{0};
    const auto work = [&] {
        try {
            for (;;) ++(floats(model(x)) == Floats{-1, 0, -3} ? right : wrong);
        } catch (const ClosedError &) {
        }
    };
    std::thread threads[] = {std::thread(work), std::thread(work), std::thread(work)};
    while (right + wrong < 300) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    model.close();
    for (std::thread &thread : threads) thread.join();
    CHECK(wrong == 0);
}

static void each_kind_of_error_has_its_class() {
    THROWS(ModelError, "known format", load("examples/digits/labels.txt"));
    THROWS(UnsupportedError, "linalg_eigvals", method("search")(zeros({2, 2})));
    THROWS(MemoryLimitError, "no room", load(DIGITS, RuntimeOptions().memory_limit(1000)));
    THROWS(InputError, "not a device", Device("tpu"));
    THROWS(InputError, "null pointer", Model()(zeros({1})));
    THROWS(InputError, "null pointer", load(CHAIN)(Tensor()));
}

static void a_zero_is_not_taken_for_the_default() {
    THROWS(InputError, "memory_limit of 0", RuntimeOptions().memory_limit(0));
    THROWS(InputError, "scale must not be 0", Image().scale(0));
    THROWS(InputError, "std must not be 0", Image().std(0));
    THROWS(InputError, "std must not be 0", Image().std(1, 0, 1));
    const FeedGroupOptions impatient = FeedGroupOptions().patience(std::chrono::seconds(0));
    CHECK(impatient.get()->patience > 0 && impatient.get()->patience < 1e-9);
}

int main() {
    RUN(a_zero_is_not_taken_for_the_default);
    RUN(arguments_go_by_position_or_name);
    RUN(results_nest_as_the_sources_do);
    RUN(arguments_nest_too);
    RUN(any_number_of_outputs_can_be_supplied);
    RUN(blobs_are_wrapped_in_any_layout);
    RUN(every_dtype_goes_through);
    RUN(image_options_reach_the_model);
    RUN(a_graph_is_cut_at_named_tensors);
    RUN(models_describe_themselves);
    RUN(the_plan_is_a_limit_that_is_enough);
    RUN(trim_and_close_give_memory_back_and_leave_results);
    RUN(an_idle_runtime_gives_all_back_and_wakes);
    RUN(threads_share_a_model_while_it_closes);
    RUN(each_kind_of_error_has_its_class);
}

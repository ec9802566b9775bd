/* The C interface, used wrongly. */

#include "check_c.h"

#define IS_NULL(call) FAILS(INPUT, "null pointer", call)

/* Tries the default options, or a good blob, with some fields set. */
#define BAD_RUNTIME(words, ...)                                                                                        \
    FAILS(INPUT, words,                                                                                                \
          lowtide_runtime_new(&(lowtide_runtime_options){sizeof(lowtide_runtime_options), __VA_ARGS__}, &runtime))
#define BAD_MODEL(words, ...)                                                                                          \
    FAILS(INPUT, words,                                                                                                \
          lowtide_load(CHAIN, NULL, &(lowtide_model_options){sizeof(lowtide_model_options), __VA_ARGS__}, &model))
#define BAD_IMAGE(words, ...) BAD_MODEL(words, .image = &(lowtide_image){sizeof(lowtide_image), __VA_ARGS__})
#define BAD_BLOB(words, change)                                                                                        \
    (blob = floats(data, shape, 2), change, FAILS(INPUT, words, lowtide_tensor_from_blob(&blob, &value)))

static float data[6];
static const int64_t shape[] = {2, 3};
static lowtide_runtime *runtime;
static lowtide_model *model;
static lowtide_value *value;

static void null_handles_are_errors(void) {
    lowtide_description *description;
    lowtide_memory_report *report;
    lowtide_memory_plan *plan;
    lowtide_device device;
    const char *text;
    bool truth;
    int64_t integer;
    double real;

    IS_NULL(lowtide_device_parse(NULL, &device));
    IS_NULL(lowtide_load(NULL, NULL, NULL, &model));
    IS_NULL(lowtide_inspect(NULL, NULL, &description));
    IS_NULL(lowtide_plan(NULL, NULL, NULL, NULL, 0, &plan));
    IS_NULL(lowtide_runtime_load(NULL, DIGITS, NULL, &model));
    IS_NULL(lowtide_runtime_copy_to_device(NULL, NULL, &value));
    IS_NULL(lowtide_runtime_memory(NULL, &report));
    IS_NULL(lowtide_runtime_trim(NULL));
    IS_NULL(lowtide_runtime_close(NULL));
    IS_NULL(lowtide_model_run(NULL, NULL, 0, &value));
    IS_NULL(lowtide_model_run_into(NULL, NULL, 0, NULL, 0));
    IS_NULL(lowtide_model_output_types(NULL, NULL, 0, &value));
    IS_NULL(lowtide_model_reserve(NULL, NULL, 0));
    IS_NULL(lowtide_model_runtime(NULL, &runtime));
    IS_NULL(lowtide_model_description(NULL, &description));
    IS_NULL(lowtide_model_memory(NULL, &report));
    IS_NULL(lowtide_model_close(NULL));
    IS_NULL(lowtide_tensor_from_blob(NULL, &value));
    IS_NULL(lowtide_tensor_zeros(LOWTIDE_DTYPE_F32, NULL, 1, &value));
    IS_NULL(lowtide_tensor_placeholder(LOWTIDE_DTYPE_F32, NULL, 1, &value));
    IS_NULL(lowtide_tensor_to_host(NULL, &value));
    IS_NULL(lowtide_tensor_copy_to_host(NULL, data, sizeof data));
    IS_NULL(lowtide_value_new_string(NULL, &value));
    IS_NULL(lowtide_value_new_tuple(NULL, 1, &value));
    IS_NULL(lowtide_value_new_list((lowtide_value *[]){NULL}, 1, &value));
    IS_NULL(lowtide_value_new_dict(NULL, NULL, 1, &value));
    IS_NULL(lowtide_value_item(NULL, 0, &value));
    IS_NULL(lowtide_value_key(NULL, 0, &value));
    IS_NULL(lowtide_value_get(NULL, "key", &value));
    IS_NULL(lowtide_value_as_bool(NULL, &truth));
    IS_NULL(lowtide_value_as_int(NULL, &integer));
    IS_NULL(lowtide_value_as_float(NULL, &real));
    IS_NULL(lowtide_value_as_string(NULL, &text));
}

static void null_handles_read_as_zero_and_may_be_freed(void) {
    CHECK(!lowtide_value_retain(NULL) && !lowtide_value_kind(NULL) && !lowtide_value_size(NULL));
    CHECK(!lowtide_tensor_data(NULL) && !lowtide_tensor_dtype(NULL) && !lowtide_tensor_device(NULL).kind);
    CHECK(!lowtide_tensor_rank(NULL) && !lowtide_tensor_shape(NULL) && !lowtide_tensor_strides(NULL));
    CHECK(!lowtide_tensor_elements(NULL) && !lowtide_tensor_bytes(NULL));
    CHECK(!lowtide_tensor_is_contiguous(NULL) && !lowtide_tensor_is_writable(NULL));
    CHECK(!lowtide_model_name(NULL) && !lowtide_model_precision(NULL) && !lowtide_model_is_closed(NULL));
    CHECK(!lowtide_runtime_device(NULL).kind && !lowtide_runtime_device_description(NULL));
    CHECK(!lowtide_runtime_is_closed(NULL));
    lowtide_error_free(NULL);
    lowtide_value_free(NULL);
    lowtide_model_free(NULL);
    lowtide_runtime_free(NULL);
    lowtide_description_free(NULL);
    lowtide_memory_plan_free(NULL);
    lowtide_memory_report_free(NULL);
}

static void a_result_needs_a_place_which_a_failure_clears(void) {
    IS_NULL(lowtide_runtime_new(NULL, NULL));
    IS_NULL(lowtide_load(DIGITS, NULL, NULL, NULL));
    IS_NULL(lowtide_value_new_int(1, NULL));
    model = (lowtide_model *)(void *)data;
    FAILS(MODEL, "no-such", lowtide_load("no-such-\xFF.pt", NULL, NULL, &model));
    CHECK(model == NULL);
}

static void bad_runtime_options_are_errors(void) {
    FAILS(INPUT, "struct_size", lowtide_runtime_new(&(lowtide_runtime_options){0}, &runtime));
    FAILS(INPUT, "struct_size", lowtide_runtime_new(&(lowtide_runtime_options){.struct_size = SIZE_MAX}, &runtime));
    BAD_RUNTIME("lowtide_device_kind", .device = {7, 0});
    BAD_RUNTIME("negative", .device = {LOWTIDE_DEVICE_CUDA, -1});
    BAD_RUNTIME("index is 0", .device = {LOWTIDE_DEVICE_CPU, 1});
    BAD_RUNTIME("negative", .memory_limit = -1);
    BAD_RUNTIME("negative", .threads = -1);
    BAD_RUNTIME("threads", .threads = INT32_MAX);
    BAD_RUNTIME("negative", .concurrency = INT32_MIN);
    BAD_RUNTIME("idle_timeout", .idle_timeout = -1);
    BAD_RUNTIME("idle_timeout", .idle_timeout = NAN);
    BAD_RUNTIME("idle_timeout", .idle_timeout = 1e300);
    BAD_RUNTIME("device is cpu", .cuda_context = data);
    BAD_RUNTIME("null pointer", .nvrtc_folder_count = 1);
    BAD_RUNTIME("reserved", .reserved = 1);
}

static void bad_model_options_are_errors(void) {
    BAD_MODEL("lowtide_precision", .precision = 4);
    BAD_MODEL("UTF-8", .entry = "\xC3(");
    BAD_MODEL("UTF-8", .inputs = (const char *[]){"\xFF"}, .input_count = 1);
    BAD_MODEL("null pointer", .outputs = (const char *[]){NULL}, .output_count = 1);
    BAD_MODEL("-1 items", .image_inputs = (const char *[]){"x"}, .image_input_count = SIZE_MAX);
    BAD_MODEL("struct_size", .image = &(lowtide_image){0});
    BAD_IMAGE("negative", .height = -8, .width = 8);
    BAD_IMAGE("both", .height = 8);
    BAD_IMAGE("too large", .shorter_side = INT32_MAX);
    BAD_IMAGE("std", .std = {1, 0, 1});
    BAD_IMAGE("finite", .scale = INFINITY);
    BAD_IMAGE("lowtide_interpolation", .interpolation = -1);
    BAD_IMAGE("lowtide_channel_order", .channels = 3);
    BAD_IMAGE("lowtide_image_layout", .layout = 2);
}

static void bad_blobs_are_errors(void) {
    const int64_t negative[] = {2, -3}, huge[] = {INT64_MAX, INT64_MAX}, lowest[] = {INT64_MIN, 1}, back[] = {-9, 1};
    lowtide_blob blob;

    BAD_BLOB("null pointer", blob.data = NULL);
    BAD_BLOB("null pointer", blob.shape = NULL);
    BAD_BLOB("not aligned", blob.data = (char *)data + 1);
    BAD_BLOB("lowtide_dtype", blob.dtype = LOWTIDE_DTYPE_UNKNOWN);
    BAD_BLOB("lowtide_dtype", blob.dtype = 13);
    BAD_BLOB("lowtide_device_kind", blob.device_kind = -1);
    BAD_BLOB("13 axes", blob.rank = 13);
    BAD_BLOB("-1 axes", blob.rank = SIZE_MAX);
    BAD_BLOB("negative", blob.shape = negative);
    BAD_BLOB("larger than any memory", blob.shape = huge);
    BAD_BLOB("larger than any memory", blob.strides = huge);
    BAD_BLOB("larger than any memory", blob.strides = lowest);
    BAD_BLOB("address space", (blob.data = (void *)4, blob.strides = back));
    BAD_BLOB("stream", blob.stream = data);
    BAD_BLOB("struct_size", blob.struct_size = 8);
    FAILS(INPUT, "larger than any memory", lowtide_tensor_zeros(LOWTIDE_DTYPE_F64, huge, 2, &value));
}

static void bad_calls_are_errors_and_the_model_still_works(void) {
    lowtide_tensor *input = wrap(floats(data, shape, 2)), *hollow, *number, *output;
    const lowtide_argument good = {NULL, input};

    OK(lowtide_load(CHAIN, NULL, NULL, &model));
    OK(lowtide_tensor_placeholder(LOWTIDE_DTYPE_F32, shape, 2, &hollow));
    OK(lowtide_tensor_zeros(LOWTIDE_DTYPE_F32, shape, 2, &output));
    OK(lowtide_value_new_int(1, &number));
    IS_NULL(lowtide_model_run(model, NULL, 1, &value));
    IS_NULL(lowtide_model_run(model, &(lowtide_argument){NULL, NULL}, 1, &value));
    IS_NULL(lowtide_model_run_into(model, &good, 1, NULL, 1));
    IS_NULL(lowtide_model_run_into(model, &good, 1, (lowtide_tensor *[]){NULL}, 1));
    IS_NULL(lowtide_tensor_copy_to_host(input, NULL, sizeof data));
    FAILS(INPUT, "-1 items", lowtide_model_run(model, &good, SIZE_MAX, &value));
    FAILS(INPUT, "missing", lowtide_model_run(model, NULL, 0, &value));
    FAILS(INPUT, "UTF-8", lowtide_model_run(model, &(lowtide_argument){"\x80", input}, 1, &value));
    FAILS(INPUT, "no input named", lowtide_model_run(model, &(lowtide_argument){"z", input}, 1, &value));
    FAILS(INPUT, "placeholder", lowtide_model_run(model, &(lowtide_argument){NULL, hollow}, 1, &value));
    FAILS(INPUT, "0 were supplied", lowtide_model_run_into(model, &good, 1, NULL, 0));
    FAILS(INPUT, "writable", lowtide_model_run_into(model, &good, 1, &input, 1));
    FAILS(INPUT, "not a tensor", lowtide_model_run_into(model, &good, 1, &number, 1));
    FAILS(INPUT, "shares memory", lowtide_model_run_into(model, &(lowtide_argument){NULL, output}, 1, &output, 1));
    FAILS(INPUT, "24 bytes", lowtide_tensor_copy_to_host(input, data, 20));
    FAILS(INPUT, "placeholder", lowtide_tensor_copy_to_host(hollow, data, sizeof data));
    OK(lowtide_model_run_into(model, &good, 1, &output, 1));
    OK(lowtide_model_close(model));
    OK(lowtide_model_close(model));
    FAILS(CLOSED, "closed", lowtide_model_run(model, &good, 1, &value));

    lowtide_value *made[] = {input, hollow, number, output};
    for (size_t index = 0; index < 4; ++index) lowtide_value_free(made[index]);
    lowtide_model_free(model);
}

/* Wraps a value in `copies` of itself until that is refused. */
static lowtide_error *nest(size_t copies) {
    lowtide_value *inner;
    lowtide_error *error = lowtide_value_new_none(&inner);
    for (int level = 0; !error && level < 100; ++level) {
        lowtide_value *const items[] = {inner, inner};
        error = lowtide_value_new_list(items, copies, &inner);
        lowtide_value_free(items[0]);
    }
    return error;
}

static void values_are_bounded_in_depth_and_size(void) {
    FAILS(INPUT, "nested more than", nest(1));
    FAILS(INPUT, "parts", nest(2));
}

int main(void) {
    RUN(null_handles_are_errors);
    RUN(null_handles_read_as_zero_and_may_be_freed);
    RUN(a_result_needs_a_place_which_a_failure_clears);
    RUN(bad_runtime_options_are_errors);
    RUN(bad_model_options_are_errors);
    RUN(bad_blobs_are_errors);
    RUN(bad_calls_are_errors_and_the_model_still_works);
    RUN(values_are_bounded_in_depth_and_size);
    return 0;
}

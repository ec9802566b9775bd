/* The C interface, used rightly. cpp_api.cpp reaches the rest of it through the wrapper. */

#define _GNU_SOURCE

#include <errno.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "check_c.h"

static void a_pitched_frame_gives_pytorchs_answers_which_outlive_the_runtime(void) {
    uint8_t pixels[PICTURE_BYTES];
    const int64_t shape[] = {PICTURE_HEIGHT, PICTURE_WIDTH, 3}, strides[] = {PICTURE_PITCH, 3, 1};
    const lowtide_blob blob = {sizeof blob, .data = pixels, .dtype = LOWTIDE_DTYPE_U8,
                               .rank = 3,   .shape = shape, .strides = strides};
    const lowtide_image image = {.struct_size = sizeof image};
    const lowtide_runtime_options runtime_options = {sizeof runtime_options, .memory_limit = 64 << 20, .threads = 2};
    const lowtide_model_options options = {sizeof options, .image = &image};
    lowtide_runtime *runtime;
    lowtide_model *model;
    lowtide_tensor *frame = wrap(blob), *result;
    const lowtide_argument argument = {NULL, frame};

    CHECK(lowtide_tensor_data(frame) == pixels && !lowtide_tensor_is_contiguous(frame));
    draw_picture(pixels);
    OK(lowtide_runtime_new(&runtime_options, &runtime));
    OK(lowtide_runtime_load(runtime, DIGITS, &options, &model));
    lowtide_runtime_free(runtime);
    OK(lowtide_model_run(model, &argument, 1, &result));
    lowtide_model_free(model);
    lowtide_value_free(frame);

    CHECK(lowtide_tensor_rank(result) == 2 && lowtide_tensor_shape(result)[1] == 10);
    CHECK(lowtide_tensor_dtype(result) == LOWTIDE_DTYPE_F32 && lowtide_tensor_bytes(result) == 40);
    CHECK(are_answers(lowtide_tensor_data(result)));
    lowtide_value_free(result);
}

static void an_item_outlives_its_tuple(void) {
    const float data[] = {1, 2, 3}, negated[] = {-1, -2, -3};
    const int64_t shape[] = {3};
    lowtide_model *model = load_method(NULL);
    lowtide_value *x = wrap(floats(data, shape, 1)), *tuple, *dict, *item;
    const lowtide_argument argument = {"x", x};
    float copy[3];

    OK(lowtide_model_run(model, &argument, 1, &tuple));
    CHECK(lowtide_value_kind(tuple) == LOWTIDE_KIND_TUPLE && lowtide_value_size(tuple) == 4);
    OK(lowtide_value_item(tuple, 2, &dict));
    lowtide_value_free(tuple);
    OK(lowtide_value_get(dict, "negated", &item));
    lowtide_value_free(dict);
    OK(lowtide_tensor_copy_to_host(item, copy, sizeof copy));
    CHECK(are_close(copy, negated, 3, 0));

    tuple = item;
    OK(lowtide_value_new_tuple(&tuple, 1, &tuple));
    lowtide_value_free(item);
    OK(lowtide_value_item(tuple, 0, &item));
    CHECK(are_close(lowtide_tensor_data(item), negated, 3, 0));
    lowtide_value_free(item);
    lowtide_value_free(tuple);
    lowtide_value_free(x);
    lowtide_model_free(model);
}

static void reports_are_read_in_place(void) {
    lowtide_model *model;
    lowtide_memory_report *report;
    lowtide_description *description;
    int64_t sum = 0;
    /* The second thread's stack puts an entry in the report, on a machine with one core too. */
    const lowtide_runtime_options options = {sizeof options, .threads = 2};

    OK(lowtide_load(CHAIN, &options, NULL, &model));
    if (!OK(lowtide_model_memory(model, &report)) || !OK(lowtide_model_description(model, &description))) return;
    lowtide_model_free(model);
    for (size_t index = 0; index < report->entry_count; ++index) sum += report->entries[index]->bytes;
    CHECK(report->struct_size == sizeof *report && sum > 0 && sum == report->total_bytes);
    CHECK(report->total_bytes + report->other_bytes == report->resident_bytes && report->card_bytes == -1);
    CHECK(report->file_bytes > 0 && report->file_bytes < report->resident_bytes);
    CHECK(report->limit_bytes == -1 && report->driver_bytes == -1 && strstr(report->text, "lowtide total"));
    CHECK(description->struct_size == sizeof *description && description->input_count == 1);
    CHECK(description->inputs[0]->rank == 2 && strcmp(description->inputs[0]->axis_names[0], "batch") == 0);
    lowtide_description_free(description);
    lowtide_memory_report_free(report);
}

/* These are the sizes of the first release, which programs built with it will always pass. */
static void structs_of_the_first_release_are_accepted(void) {
    const lowtide_runtime_options runtime = {.struct_size = 72};
    const lowtide_image image = {.struct_size = 64};
    const lowtide_model_options options = {80, .image = &image};
    const float one = 1;
    lowtide_blob blob = floats(&one, NULL, 0);
    lowtide_model *model;

    OK(lowtide_load(DIGITS, &runtime, &options, &model));
    lowtide_model_free(model);
    blob.struct_size = 64;
    lowtide_value_free(wrap(blob));
}

static void a_newer_struct_is_accepted_unless_it_sets_a_newer_field(void) {
    struct {
        lowtide_runtime_options known;
        int64_t newer;
    } options = {{.struct_size = sizeof options}, 0};
    lowtide_runtime *runtime;

    OK(lowtide_runtime_new(&options.known, &runtime));
    lowtide_runtime_free(runtime);
    options.newer = 1;
    FAILS(UNSUPPORTED, "sets a field", lowtide_runtime_new(&options.known, &runtime));
}

static __thread bool clock_fails_next;

int clock_gettime(clockid_t clock, struct timespec *time) {
    if (!clock_fails_next) return (int)syscall(SYS_clock_gettime, clock, time);
    clock_fails_next = false;
    errno = EINVAL;
    return -1;
}

/* No input is known to cause one, but Rust panics if the clock fails. Its message on standard error is expected. */
static void a_panic_becomes_an_error(void) {
    const lowtide_runtime_options options = {sizeof options, .idle_timeout = 60};
    lowtide_model *model;

    clock_fails_next = true;
    FAILS(INTERNAL, "Please report this", lowtide_load(CHAIN, &options, NULL, &model));
    clock_fails_next = false;
    lowtide_model_free(model);
    OK(lowtide_load(CHAIN, &options, NULL, &model));
    lowtide_model_free(model);
}

int main(void) {
    RUN(a_pitched_frame_gives_pytorchs_answers_which_outlive_the_runtime);
    RUN(an_item_outlives_its_tuple);
    RUN(reports_are_read_in_place);
    RUN(structs_of_the_first_release_are_accepted);
    RUN(a_newer_struct_is_accepted_unless_it_sets_a_newer_field);
    RUN(a_panic_becomes_an_error);
    return 0;
}

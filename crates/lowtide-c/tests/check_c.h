/* For the tests of the C interface. */
#pragma once

#include "check.h"

#define OK(call) check(ends_with(call, 0, ""), #call, __FILE__, __LINE__)
#define FAILS(kind, words, call) check(ends_with(call, LOWTIDE_ERROR_##kind, words), #call, __FILE__, __LINE__)

static inline bool ends_with(lowtide_error *error, lowtide_error_kind kind, const char *words) {
    const bool is_expected = error ? error->kind == kind && strstr(error->message, words) : kind == 0;
    if (!is_expected) printf("  %s\n", error ? error->message : "there was no error");
    lowtide_error_free(error);
    return is_expected;
}

static inline lowtide_blob floats(const float *data, const int64_t *shape, size_t rank) {
    return (lowtide_blob){sizeof(lowtide_blob), .data = data, .dtype = LOWTIDE_DTYPE_F32, .rank = rank, .shape = shape};
}

static inline lowtide_tensor *wrap(lowtide_blob blob) {
    lowtide_tensor *tensor = NULL;
    OK(lowtide_tensor_from_blob(&blob, &tensor));
    return tensor;
}

static inline lowtide_model *load_method(const char *entry) {
    const lowtide_model_options options = {sizeof options, .entry = entry};
    lowtide_model *model = NULL;
    OK(lowtide_load(NESTED, NULL, &options, &model));
    return model;
}

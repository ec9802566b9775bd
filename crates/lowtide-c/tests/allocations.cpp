// Counts the whole process's allocations, by standing in front of glibc's functions.

#include <lowtide.hpp>

#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>

#include "check.hpp"

static std::atomic<int> allocations;

extern "C" {
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t);

void *malloc(size_t bytes) noexcept {
    return ++allocations, __libc_malloc(bytes);
}

void *calloc(size_t count, size_t bytes) noexcept {
    return ++allocations, __libc_calloc(count, bytes);
}

void *realloc(void *old, size_t bytes) noexcept {
    return ++allocations, __libc_realloc(old, bytes);
}

int posix_memalign(void **place, size_t alignment, size_t bytes) noexcept {
    return ++allocations, (*place = __libc_memalign(alignment, bytes)) ? 0 : ENOMEM;
}

long mmap(void *address, size_t bytes, int protection, int flags, int file, off_t offset) noexcept {
    return ++allocations, syscall(SYS_mmap, address, bytes, protection, flags, file, offset);
}
}

/// The first call shows that the count works, since it makes a plan.
template <typename Call> static void check_only_the_first_allocates(Call call) {
    allocations = 0;
    call();
    CHECK(allocations.exchange(0) > 100);
    for (int round = 0; round < 100; ++round) call();
    CHECK(allocations == 0);
}

static void running_a_frame_into_an_output_allocates_nothing() {
    uint8_t pixels[PICTURE_BYTES];
    float scores[10];
    draw_picture(pixels);
    const auto model = lowtide::load(DIGITS, lowtide::RuntimeOptions().threads(2), lowtide::ModelOptions().image({}));
    const auto frame = lowtide::from_blob(pixels, {PICTURE_HEIGHT, PICTURE_WIDTH, 3}, {PICTURE_PITCH, 3, 1});
    const auto output = lowtide::from_blob(scores, {1, 10});
    check_only_the_first_allocates([&] { model.run_into({frame}, {output}); });
    CHECK(are_answers(scores));
}

static void named_and_nested_arguments_allocate_nothing() {
    using lowtide::Value;
    const float one = 1;
    const auto model = lowtide::load(NESTED, {}, lowtide::ModelOptions().entry("gather"));
    const auto x = lowtide::from_blob(&one, {1}), output = lowtide::zeros({1});
    const std::vector<lowtide::Argument> arguments = {Value::tuple({x, 3}), Value::list({x, x}),
                                                      Value::dict({{"x", x}}), "x", lowtide::named("negate", true)};
    check_only_the_first_allocates([&] { model.run_into(arguments, {output}); });
    CHECK(*output.data<float>() == -6);
}

int main() {
    RUN(running_a_frame_into_an_output_allocates_nothing);
    RUN(named_and_nested_arguments_allocate_nothing);
}

// Rounds of dlopen, run, close and dlclose, in a program that is not linked to lowtide.
//
//     unload LIBRARY cpu|cuda ROUNDS

#include <dirent.h>
#include <unistd.h>

#include <cstdlib>

#include "check.hpp"
#include "cuda_driver.hpp"

#define FUNCTION(name) reinterpret_cast<decltype(&name)>(dlsym(library, #name))
#define CALL(name, ...) require(FUNCTION(name)(__VA_ARGS__))

static void require(lowtide_error *error) {
    if (error) throw std::runtime_error(error->message);
}

/// The number after `label` in /proc/self/status.
static long status(const char *label) {
    char text[8192] = {};
    FILE *file = fopen("/proc/self/status", "r");
    const bool is_read = file && fread(text, 1, sizeof text - 1, file) > 0;
    if (file) fclose(file);
    if (!is_read || !strstr(text, label)) throw std::runtime_error(std::string("the kernel gives no ") + label);
    return atol(strstr(text, label) + strlen(label));
}

/// The kernel may count a thread for a moment after it has been joined.
static long threads_once_down_to(long expected) {
    for (int wait = 0; wait < 200 && status("Threads:") > expected; ++wait) usleep(10000);
    return status("Threads:");
}

static int open_files() {
    DIR *folder = opendir("/proc/self/fd");
    int count = 0;
    while (readdir(folder)) ++count;
    closedir(folder);
    return count;
}

/// Runs once and checks the answers. Says whether the library then left the process.
static bool one_round(const char *path, const lowtide_runtime_options &runtime) {
    void *library = dlopen(path, RTLD_NOW);
    if (!library) throw std::runtime_error(dlerror());
    uint8_t pixels[PICTURE_BYTES];
    draw_picture(pixels);
    const int64_t shape[] = {PICTURE_HEIGHT, PICTURE_WIDTH, 3}, strides[] = {PICTURE_PITCH, 3, 1};
    lowtide_blob blob{};
    blob.struct_size = sizeof blob;
    blob.data = pixels;
    blob.dtype = LOWTIDE_DTYPE_U8;
    blob.rank = 3;
    blob.shape = shape;
    blob.strides = strides;
    lowtide_image image{};
    image.struct_size = sizeof image;
    lowtide_model_options options{};
    options.struct_size = sizeof options;
    options.precision = LOWTIDE_PRECISION_F32;
    options.image = &image;

    lowtide_model *model;
    lowtide_tensor *frame, *result;
    lowtide_memory_report *report;
    CALL(lowtide_load, DIGITS, &runtime, &options, &model);
    CALL(lowtide_tensor_from_blob, &blob, &frame);
    const lowtide_argument argument{nullptr, frame};
    CALL(lowtide_model_run, model, &argument, 1, &result);
    CALL(lowtide_model_memory, model, &report);
    lowtide_error *error = FUNCTION(lowtide_model_run_into)(model, nullptr, 0, nullptr, 0);
    CALL(lowtide_model_close, model);
    CHECK(error && report->threads > 1 && are_answers(static_cast<float *>(FUNCTION(lowtide_tensor_data)(result))));
    FUNCTION(lowtide_error_free)(error);
    FUNCTION(lowtide_memory_report_free)(report);
    FUNCTION(lowtide_model_free)(model);
    FUNCTION(lowtide_value_free)(frame);
    FUNCTION(lowtide_value_free)(result);

    dlclose(library);
    library = dlopen(path, RTLD_NOW | RTLD_NOLOAD);
    if (library) dlclose(library);
    return !library;
}

struct Usage {
    long resident_kib = status("VmRSS:"), threads = status("Threads:"), files = open_files();
};

/// `after_round` takes the round's number. The first few let `malloc`, the loader and the driver settle.
constexpr int settling_rounds = 3;

template <typename After>
static void check_rounds(const char *path, lowtide_runtime_options runtime, int rounds, long slack_kib,
                         After after_round) {
    runtime.struct_size = sizeof runtime;
    runtime.threads = 3;
    Usage settled;
    int unloaded = 0;
    for (int round = 1; round <= rounds && !is_failing; ++round) {
        unloaded += one_round(path, runtime);
        after_round(round);
        if (round == settling_rounds) settled = Usage();
    }
    const long threads = threads_once_down_to(settled.threads);
    const Usage last;
    printf("  unloaded in %d of %d rounds. From round %d to the last: %ld to %ld KiB resident, %ld to %ld threads\n",
           unloaded, rounds, settling_rounds, settled.resident_kib, last.resident_kib, settled.threads, threads);
    CHECK(unloaded == rounds);
    CHECK(last.resident_kib - settled.resident_kib <= slack_kib);
    CHECK(threads <= settled.threads);
    if (!CHECK(last.files <= settled.files)) printf("  %ld to %ld open files\n", settled.files, last.files);
}

static void check_cpu(const char *path, int rounds, double idle_timeout) {
    lowtide_runtime_options runtime{};
    runtime.idle_timeout = idle_timeout;
    check_rounds(path, runtime, rounds, 256, [](int) {});
    CHECK(threads_once_down_to(1) == 1);
}

static void check_gpu(const CudaDriver &cuda, const char *path, int rounds) {
    // Free memory can be asked for only in a context. This one leaves the primary context to lowtide alone.
    void *observer = nullptr;
    size_t before = 0, settled = 0, last = 0, total = 0;
    cuda("cuCtxCreate_v2", &observer, 0u, cuda.device());
    cuda("cuMemGetInfo_v2", &before, &total);
    lowtide_runtime_options runtime{};
    runtime.device.kind = LOWTIDE_DEVICE_CUDA;
    int released = 0;
    // The driver's own host memory varies as contexts come and go.
    check_rounds(path, runtime, rounds, 16 << 10, [&](int round) {
        unsigned flags = 0;
        int is_active = 0;
        cuda("cuDevicePrimaryCtxGetState", cuda.device(), &flags, &is_active);
        released += !is_active;
        cuda("cuMemGetInfo_v2", &last, &total);
        if (round == settling_rounds) settled = last;
    });
    printf("  the context went in %d rounds. GPU MiB in use: %zu before, %zu after round %d, %zu after the last\n",
           released, (total - before) >> 20, (total - settled) >> 20, settling_rounds, (total - last) >> 20);
    CHECK(released == rounds);
    CHECK(last + (2 << 20) >= settled && last + (16 << 20) >= before);
    cuda("cuCtxDestroy_v2", observer);
}

int main(int count, char **arguments) {
    if (count != 4) return 2;
    const char *path = arguments[1];
    const int rounds = atoi(arguments[3]);
    if (strcmp(arguments[2], "cpu") == 0) {
        run("unloading_leaves_memory_and_threads_flat", [&] { check_cpu(path, rounds, 0); });
        run("unloading_works_with_an_idle_timeout", [&] { check_cpu(path, 10, 60); });
    } else if (const CudaDriver cuda; cuda.has_gpu()) {
        run("unloading_leaves_gpu_memory_flat", [&] { check_gpu(cuda, path, rounds); });
    } else {
        puts("skipped unloading_leaves_gpu_memory_flat: there is no GPU");
    }
}

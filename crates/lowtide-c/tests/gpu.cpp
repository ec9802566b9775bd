// Device blobs, streams and adopted contexts.

#include <lowtide.hpp>

#include <unistd.h>

#include "check.hpp"
#include "cuda_driver.hpp"

using namespace lowtide;

static const CudaDriver cuda;

/// In the current context.
class GpuBytes {
public:
    explicit GpuBytes(size_t bytes) { cuda("cuMemAlloc_v2", &data, bytes); }
    GpuBytes(const GpuBytes &) = delete;
    ~GpuBytes() { cuda.status("cuMemFree_v2", data); }

    uint8_t *data = nullptr;
};

/// The picture whose answers are known.
struct GpuPicture : GpuBytes {
    GpuPicture() : GpuBytes(PICTURE_BYTES) {
        uint8_t pixels[PICTURE_BYTES];
        draw_picture(pixels);
        cuda("cuMemcpyHtoD_v2", data, pixels, sizeof pixels);
        cuda("cuCtxSynchronize");
    }

    Tensor tensor() const {
        return from_blob(data, {PICTURE_HEIGHT, PICTURE_WIDTH, 3}, {PICTURE_PITCH, 3, 1},
                         TensorOptions().device("cuda"));
    }
};

static Model load_digits(const RuntimeOptions &options = RuntimeOptions().device("cuda")) {
    return load(DIGITS, options, ModelOptions().precision(Precision::F32).image(Image()));
}

static bool has_answers(const Tensor &result) {
    return result.elements() == 10 && are_answers(result.to_vector<float>().data());
}

static void *current_context() {
    void *context = nullptr;
    cuda("cuCtxGetCurrent", &context);
    return context;
}

static bool primary_context_is_active() {
    unsigned flags = 0;
    int is_active = 0;
    cuda("cuDevicePrimaryCtxGetState", cuda.device(), &flags, &is_active);
    return is_active;
}

static void a_pitched_device_blob_gives_pytorchs_answers() {
    const PrimaryContext context(cuda);
    const GpuPicture picture;
    const GpuBytes scores(40);
    const Model model = load_digits();
    const Tensor frame = picture.tensor(), result = model(frame).tensor();
    CHECK(frame.data() == picture.data && frame.device() == "cuda:0" && result.device() == "cuda:0");

    const Tensor output = from_blob(scores.data, {1, 10}, TensorOptions(DType::F32).device("cuda")),
                 host = zeros({1, 10});
    model.run_into({frame}, {output});
    model.run_into({frame}, {host});
    CHECK(has_answers(output));
    CHECK(has_answers(host));
    const Tensor from_host = model(frame.to_host()).tensor();
    CHECK(from_host.device().is_cpu() && has_answers(from_host));
    CHECK(has_answers(model(model.runtime().copy_to_device(frame)).tensor()));
    model.close();
    CHECK(has_answers(result));
}

static void calls_and_copies_wait_for_a_busy_stream() {
    const PrimaryContext context(cuda);
    const GpuPicture picture;
    const GpuBytes late(PICTURE_BYTES);
    void *stream = nullptr;
    const unsigned non_blocking = 1;
    cuda("cuStreamCreate", &stream, non_blocking);
    const Tensor frame = from_blob(late.data, {PICTURE_HEIGHT, PICTURE_WIDTH, 3}, {PICTURE_PITCH, 3, 1},
                                   TensorOptions().device("cuda").stream(stream));
    const Model model = load_digits();
    const Tensor output = zeros({1, 10});

    // Leaves the frame black, with the picture due to arrive in 0.3 s.
    const auto stall = [&] {
        const int not_ready = 600;
        void (*const pause)(void *) = [](void *) { usleep(300000); };
        cuda("cuMemsetD8_v2", late.data, 0u, size_t{PICTURE_BYTES});
        cuda("cuCtxSynchronize");
        cuda("cuLaunchHostFunc", stream, pause, static_cast<void *>(nullptr));
        cuda("cuMemcpyDtoDAsync_v2", late.data, picture.data, size_t{PICTURE_BYTES}, stream);
        CHECK(cuda.status("cuStreamQuery", stream) == not_ready);
    };
    // Planning and allocating wait for the GPU in their own ways, so they are got out of the way.
    for (int round = 0; round < 2; ++round) {
        stall();
        model.run_into({frame}, {output});
        CHECK(has_answers(output));
    }
    const auto pixels = picture.tensor().to_vector<uint8_t>();
    stall();
    CHECK(frame.to_vector<uint8_t>() == pixels);
    cuda("cuStreamDestroy_v2", stream);
}

static void an_adopted_context_stays_the_callers() {
    void *context = nullptr;
    size_t stack_before = 0, stack_after = 0;
    const int stack_limit = 0;
    CHECK(!primary_context_is_active());
    cuda("cuCtxCreate_v2", &context, 0u, cuda.device());
    cuda("cuCtxGetLimit", &stack_before, stack_limit);
    {
        const GpuPicture picture;
        const Model model = load_digits(RuntimeOptions().cuda_context(context));
        const Tensor result = model(picture.tensor()).tensor();
        CHECK(current_context() == context);
        CHECK(!primary_context_is_active());
        model.close();
        CHECK(has_answers(result));

        uint8_t before[PICTURE_BYTES], after[PICTURE_BYTES];
        draw_picture(before);
        before[0] = 99;
        cuda("cuMemsetD8_v2", picture.data, 99u, size_t{1});
        cuda("cuMemcpyDtoH_v2", after, picture.data, sizeof after);
        CHECK(memcmp(before, after, sizeof after) == 0);
    }
    cuda("cuCtxGetLimit", &stack_after, stack_limit);
    CHECK(current_context() == context && stack_after >= stack_before);
    cuda("cuCtxDestroy_v2", context);
}

static void pointers_that_are_not_what_they_claim_are_errors() {
    const PrimaryContext context(cuda);
    const auto on_gpu = TensorOptions().device("cuda");
    const std::vector<uint8_t> host(64);
    const GpuBytes small(4096);
    THROWS(InputError, "not GPU memory", from_blob(host.data(), {64}, on_gpu));
    THROWS(InputError, "allocation ends", from_blob(small.data, {1 << 30}, on_gpu));
    THROWS(InputError, "allocation ends", from_blob(small.data, {2, 8}, {1 << 30, 1}, on_gpu));
    THROWS(InputError, "", from_blob(small.data, {2, 8}, {-(1LL << 40), 1}, on_gpu));
    CHECK(from_blob(small.data + 4095, {4096}, {-1}, on_gpu).device().is_cuda());
    THROWS(InputError, "model is on cpu",
           load(CHAIN)(from_blob(small.data, {1, 3}, TensorOptions(on_gpu).dtype(DType::F32))));
}

static void a_gpu_that_is_not_there_is_a_device_error() {
    THROWS(DeviceError, "", Runtime{RuntimeOptions().device("cuda:999")});
    const float host = 0;
    if (!cuda.has_gpu()) THROWS(DeviceError, "driver", from_blob(&host, {1}, TensorOptions().device("cuda")));
}

#define RUN_ON_GPU(test) (cuda.has_gpu() ? RUN(test) : (void)puts("skipped " #test ": there is no GPU"))

int main() {
    RUN(a_gpu_that_is_not_there_is_a_device_error);
    RUN_ON_GPU(an_adopted_context_stays_the_callers);
    RUN_ON_GPU(a_pitched_device_blob_gives_pytorchs_answers);
    RUN_ON_GPU(calls_and_copies_wait_for_a_busy_stream);
    RUN_ON_GPU(pointers_that_are_not_what_they_claim_are_errors);
}

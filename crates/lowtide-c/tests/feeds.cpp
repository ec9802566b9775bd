// Feeds through the C++ interface, on the device that the argument names.

#include <lowtide.hpp>

#include <algorithm>
#include <thread>

#include <netinet/in.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.hpp"

using namespace lowtide;
using namespace std::chrono_literals;

static std::string device;

/// It takes connections, and never answers.
class SilentCamera {
public:
    SilentCamera() {
        sockaddr_in place{};
        socklen_t size = sizeof place;
        place.sin_family = AF_INET;
        place.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
        const auto generic = reinterpret_cast<sockaddr *>(&place);
        if (bind(socket_, generic, size) || listen(socket_, 8) || getsockname(socket_, generic, &size)) {
            throw std::runtime_error("cannot listen on loopback");
        }
        address = "rtsp://admin:hunter2@127.0.0.1:" + std::to_string(ntohs(place.sin_port)) + "/stream";
    }
    SilentCamera(const SilentCamera &) = delete;
    ~SilentCamera() { close(socket_); }

    std::string address;

private:
    int socket_ = socket(AF_INET, SOCK_STREAM, 0);
};

static Runtime new_runtime() {
    return Runtime(RuntimeOptions().device(device).threads(1));
}

static int64_t seen(const Model &digits, const Tensor &pixels, size_t row = 0) {
    const std::vector<float> scores = digits(pixels).tensor().to_vector<float>();
    const float *first = &scores.at(10 * row);
    return std::max_element(first, first + 10) - first;
}

static void frames_go_into_a_model_in_order() {
    const Runtime runtime = new_runtime();
    const Model digits = runtime.load(DIGITS, ModelOptions().image(Image().size(32, 32)));
    // With one place in the ring, the loop must let go of a frame before it reads the next.
    const Feed feed = runtime.open_feed(VIDEO, FeedOptions().frames(1).name("door"));
    int64_t count = 0;
    for (const Frame &frame : feed) {
        CHECK(frame.number == count && frame.tensor.device() == runtime.device());
        CHECK(seen(digits, frame.tensor) == count++ / 3);
    }
    CHECK(count == 30 && !feed.read() && feed.name() == "door");
    CHECK(feed.stats().state == FeedState::Ended && feed.stats().delivered == 30 && feed.stats().width == 162);
}

static void a_frame_outlives_its_runtime() {
    const Runtime runtime = new_runtime();
    const Feed feed = runtime.open_feed(VIDEO, FeedOptions().crop(0, 0, 12, 8).size(2, 3).pixels(Pixels::Bgr));
    const Tensor kept = feed.read().value().tensor;
    runtime.close();
    const std::vector<uint8_t> pixels = kept.to_vector<uint8_t>();
    CHECK(feed.is_closed() && pixels.size() == 18 && pixels[0] < 204 && pixels[2] > 246);
}

static void a_group_gives_batches_and_frames() {
    const Runtime runtime = new_runtime();
    const Model digits = runtime.load(DIGITS, ModelOptions().image(Image().size(32, 32)));
    const FeedGroup group({runtime.open_feed(VIDEO), runtime.open_feed(VIDEO)});
    int64_t next[2] = {};
    for (const Frame &frame : group.read_frames()) {
        CHECK(frame.tensor.rank() == 3 && frame.number == next[frame.feed]++);
    }
    for (const Batch &batch : group) {
        CHECK(batch.tensor.shape()[0] == static_cast<int64_t>(batch.frames.size()));
        for (size_t row = 0; row < batch.frames.size(); ++row) {
            const Frame &frame = batch.frames[row];
            CHECK(frame.number == next[frame.feed]++ && seen(digits, batch.tensor, row) == frame.number / 3);
        }
    }
    CHECK(next[0] == 30 && next[1] == 30 && group.read_frames().empty());
}

static void a_read_times_out_and_another_thread_can_end_it() {
    const SilentCamera camera;
    const Feed feed = new_runtime().open_feed(camera.address, FeedOptions().wait(false).timeout(10min));
    THROWS(FeedTimeoutError, "127.0.0.1", feed.read(20ms));
    CHECK(feed.is_live() && feed.name().find("hunter2") == std::string::npos);
    std::thread closer([&] { std::this_thread::sleep_for(50ms), feed.close(); });
    THROWS(ClosedError, "closed", feed.read());
    closer.join();
    THROWS(FeedError, "absent.mp4", new_runtime().open_feed("absent.mp4"));
}

/// It runs first, since CUDA does not survive a fork.
static void frames_and_batches_know_their_pixels() {
    const Runtime runtime = new_runtime();
    const Model echo = runtime.load(NESTED, ModelOptions().entry("echo").image(Image().channels(ChannelOrder::Bgr)));
    const auto given = [&](const Tensor &pixels) { return echo(pixels).tensor().to_vector<float>(); };
    const auto open_in = [&](Pixels order) { return runtime.open_feed(VIDEO, FeedOptions().pixels(order)); };
    const std::vector<float> expected = given(open_in(Pixels::Rgb).read().value().tensor);
    const Tensor frame = open_in(Pixels::Bgr).read().value().tensor;
    CHECK(given(frame) == expected && given(frame.to_host()) == expected);
    CHECK(given(runtime.copy_to_device(frame)) == expected);
    CHECK(given(FeedGroup({open_in(Pixels::Bgr)}).read().value().tensor) == expected);
}

static void a_program_may_exit_with_feeds_open() {
    const pid_t child = fork();
    if (child == 0) {
        const auto feeds = new std::vector<Feed>;
        const Runtime runtime = new_runtime();
        for (int count = 0; count < 8; ++count) {
            feeds->push_back(runtime.open_feed(VIDEO, FeedOptions().repeat(true).frames(500)));
        }
        exit(feeds->back().read() ? 0 : 1);
    }
    int status = -1;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

int main(int count, char **arguments) {
    device = count > 1 ? arguments[1] : "cpu";
    if (device != "cpu") {
        if (access("/dev/nvidiactl", F_OK) != 0) return puts("skipped feeds on a GPU: there is no GPU") < 0;
        run("a_program_may_exit_with_feeds_open on " + device, a_program_may_exit_with_feeds_open);
    }
#define RUN_HERE(test) run(#test " on " + device, test)
    RUN_HERE(frames_go_into_a_model_in_order);
    RUN_HERE(frames_and_batches_know_their_pixels);
    RUN_HERE(a_frame_outlives_its_runtime);
    RUN_HERE(a_group_gives_batches_and_frames);
    RUN_HERE(a_read_times_out_and_another_thread_can_end_it);
}

// Computes face features for several cameras or videos at once. On a GPU they share one context with the model.
//
//     cameras cuda face.pt rtsp://door/stream rtsp://hall/stream rtsp://yard/stream

#include <algorithm>
#include <csignal>
#include <iostream>

#include <lowtide.hpp>

static volatile std::sig_atomic_t is_interrupted = 0;

int main(int count, char **arguments) try {
    if (count < 4) throw std::invalid_argument("usage: cameras DEVICE MODEL SOURCE...");
    std::signal(SIGINT, [](int) { is_interrupted = 1; });

    const lowtide::Runtime runtime(lowtide::RuntimeOptions().device(arguments[1]).memory_limit(1 << 30));
    const auto model = runtime.load(arguments[2], lowtide::ModelOptions().image(lowtide::Image().mean(0.5f).std(0.5f)));

    // Frames are scaled as they are decoded, so cameras of any size make one batch. A lost camera is tried again.
    std::vector<lowtide::Feed> feeds;
    for (int index = 3; index < count; ++index) {
        feeds.push_back(runtime.open_feed(arguments[index], lowtide::FeedOptions().size(112, 112).wait(false)));
    }
    const lowtide::FeedGroup group(feeds, lowtide::FeedGroupOptions().padded(true));

    // Every batch has this shape, so the results can have one place on the host.
    const auto input = lowtide::placeholder({static_cast<int64_t>(feeds.size()), 112, 112, 3}, lowtide::DType::U8);
    const auto features = lowtide::zeros(model.output_types({input}).tensor().shape());
    const size_t length = features.elements() / feeds.size();

    std::string last_timeout;
    while (!is_interrupted) {
        try {
            const auto batch = group.read(std::chrono::milliseconds(200));
            if (!batch) break;
            model.run_into({batch->tensor}, {features});
            const float *row = features.data<float>();
            for (const lowtide::Frame &frame : batch->frames) {
                std::cout << "camera " << frame.feed << " frame " << frame.number << ": feature "
                          << std::max_element(row, row + length) - row << " is the largest\n";
                row += length;
            }
        } catch (const lowtide::FeedTimeoutError &error) {
            // The timeout lets the loop notice Ctrl-C. Its message says why cameras are down, so print it once.
            if (error.what() != last_timeout) std::cerr << (last_timeout = error.what()) << '\n';
        } catch (const lowtide::FeedError &error) {
            std::cerr << error.what() << '\n'; // The other feeds go on.
        }
    }

    for (const lowtide::Feed &feed : feeds) {
        const lowtide::FeedStats stats = feed.stats();
        std::cout << feed.name() << ": " << stats.delivered << " frames, " << stats.dropped << " dropped, "
                  << stats.reconnects << " reconnects\n";
        if (!stats.last_error.empty()) std::cout << "  last error: " << stats.last_error << '\n';
    }
    std::cout << runtime.memory() << '\n';
} catch (const std::exception &error) {
    std::cerr << error.what() << '\n';
    return 1;
}

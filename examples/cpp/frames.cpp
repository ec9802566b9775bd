// Runs a classifier on frames from the program's own decoder: in GPU memory where there is a GPU. To have lowtide
// decode, see cameras.cpp.
//
//     frames examples/digits/digits.pt

#include <algorithm>
#include <array>
#include <iostream>

#include <lowtide.hpp>

#include "own_decoder.hpp"

int main(int count, char **arguments) try {
    if (count != 2) throw std::invalid_argument("usage: frames MODEL");

    // Stands in for your decoder, which has a pitched H x W x 3 buffer and, on a GPU, a stream that fills it.
    const CudaDriver cuda;
    const PrimaryContext context(cuda);
    OwnDecoder decoder(cuda);
    const lowtide::Device device = cuda.has_gpu() ? "cuda" : "cpu";

    // Resizing and scaling become part of the model, so the pixels never leave their device.
    const auto model = lowtide::load(arguments[1], lowtide::RuntimeOptions().device(device),
                                     lowtide::ModelOptions().image(lowtide::Image().size(32, 32)));
    std::cout << "running on " << model.runtime().device_description() << '\n';

    // Wrapping copies nothing. Each call waits for what is in the stream, and reads the pixels of that moment.
    const auto frame = lowtide::from_blob(decoder.pixels(), {decoder.height, decoder.width, 3},
                                          {decoder.pitch(), 3, 1},
                                          lowtide::TensorOptions().device(device).stream(decoder.stream()));
    std::array<float, 10> scores{};
    const auto output = lowtide::from_blob(scores.data(), {1, 10});

    for (int digit = 0; digit < 10; ++digit) {
        decoder.show(digit);
        model.run_into({frame}, {output}); // After the first call, this allocates nothing.
        const auto best = std::max_element(scores.begin(), scores.end());
        std::cout << "shown " << digit << ", seen " << best - scores.begin() << " (" << *best << ")\n";
    }
    std::cout << model.memory() << '\n';
} catch (const std::exception &error) {
    std::cerr << error.what() << '\n';
    return 1;
}

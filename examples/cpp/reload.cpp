// Loads, runs and closes a model in a loop, and prints the resident memory that each close leaves.
//
//     reload examples/digits/digits.pt [ROUNDS [SIDE [DEVICE]]]

#include <cstdio>
#include <string>
#include <vector>

#include <lowtide.hpp>

static double resident_mib(const lowtide::Model &model) {
    return static_cast<double>(model.memory().resident_bytes.value()) / (1 << 20);
}

int main(int count, char **arguments) try {
    if (count < 2 || count > 5) throw std::invalid_argument("usage: reload MODEL [ROUNDS [SIDE [DEVICE]]]");
    const int rounds = count > 2 ? std::stoi(arguments[2]) : 10;
    const int side = count > 3 ? std::stoi(arguments[3]) : 112;
    const auto options = lowtide::RuntimeOptions().device(count > 4 ? arguments[4] : "cpu");
    const auto picture = lowtide::zeros({1, 3, side, side});

    std::vector<lowtide::Tensor> results;
    for (int round = 1; round <= rounds; ++round) {
        const auto model = lowtide::load(arguments[1], options);
        results.push_back(model(picture).tensor());
        const double running = resident_mib(model);
        model.close(); // Leaving the scope would do the same.
        std::printf("round %3d: %6.1f MiB resident while open, %6.1f after close\n", round, running,
                    resident_mib(model));
    }

    // A result holds its own bytes and nothing else, so it outlives its model.
    const bool same = results.at(0).to_vector<float>() == results.back().to_vector<float>();
    std::printf("the first and last results are %s\n", same ? "the same" : "different");
    return same ? 0 : 1;
} catch (const std::exception &error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
}

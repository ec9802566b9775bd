// A pretend decoder. It draws digits into one pitched RGB frame, which is in the current CUDA context if there is a
// GPU, and is then filled through a stream of its own.
#pragma once

#include <cstdint>
#include <vector>

#include "cuda_driver.hpp"

class OwnDecoder {
public:
    static constexpr int64_t height = 120, width = 110;

    explicit OwnDecoder(const CudaDriver &cuda) : cuda_(cuda) {
        if (cuda.has_gpu()) {
            const unsigned non_blocking = 1, element_bytes = 4;
            cuda("cuStreamCreate", &stream_, non_blocking);
            cuda("cuMemAllocPitch_v2", &on_gpu_, &pitch_, size_t{3 * width}, size_t{height}, element_bytes);
        }
        on_host_.resize(pitch_ * height);
    }

    OwnDecoder(const OwnDecoder &) = delete;

    ~OwnDecoder() {
        if (!stream_) return;
        cuda_.status("cuStreamSynchronize", stream_);
        cuda_.status("cuMemFree_v2", on_gpu_);
        cuda_.status("cuStreamDestroy_v2", stream_);
    }

    const uint8_t *pixels() const { return on_gpu_ ? on_gpu_ : on_host_.data(); }
    // Bytes from one row to the next.
    int64_t pitch() const { return static_cast<int64_t>(pitch_); }
    void *stream() const { return stream_; }

    // On a GPU it returns without waiting for the stream.
    void show(int digit) {
        for (size_t y = 0; y < height; ++y) {
            for (size_t x = 0; x < 3 * width; ++x) {
                on_host_[y * pitch_ + x] = is_ink(digit, y * 9 / height, x / 3 * 9 / width) ? 20 : 240;
            }
        }
        if (on_gpu_) cuda_("cuMemcpyHtoDAsync_v2", on_gpu_, on_host_.data(), on_host_.size(), stream_);
    }

private:
    // On a grid of 9 x 9.
    static bool is_ink(int digit, size_t row, size_t column) {
        static const char *const glyphs[] = {
            ".###. ..#.. .###. ####. ...#. ##### ..##. ##### .###. .###.",
            "#...# .##.. #...# ....# ..#.. #.... .#... ....# #...# #...#",
            "#...# .##.. ....# ....# .#... ####. #.... ...#. #...# #...#",
            "#...# ..#.. ...#. .###. #..#. ....# ####. .#### .###. .####",
            "#...# ..#.. ..#.. ....# ##### ....# #...# ..#.. #...# ....#",
            "#...# ..#.. .#... ....# ...#. ....# #...# .#... #...# ....#",
            ".###. ..#.. ##### ####. ...#. ####. .###. .#... .###. .###.",
        };
        const bool inside = row >= 1 && row < 8 && column >= 2 && column < 7;
        return inside && glyphs[row - 1][6 * static_cast<size_t>(digit) + column - 2] == '#';
    }

    const CudaDriver &cuda_;
    size_t pitch_ = 384;
    std::vector<uint8_t> on_host_;
    uint8_t *on_gpu_ = nullptr;
    void *stream_ = nullptr;
};

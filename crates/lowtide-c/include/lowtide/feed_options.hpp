// Options of feeds, with setters that chain. Include <lowtide.hpp>, not this file.
#pragma once

#include <limits>

#include "options.hpp"

namespace lowtide {

enum class Pixels : lowtide_pixels {
    Rgb = LOWTIDE_PIXELS_RGB,
    Bgr = LOWTIDE_PIXELS_BGR,
    Nv12 = LOWTIDE_PIXELS_NV12,
};

enum class Transport : lowtide_transport {
    Tcp = LOWTIDE_TRANSPORT_TCP,
    Udp = LOWTIDE_TRANSPORT_UDP,
};

class FeedOptions {
public:
    LOWTIDE_SETTER(FeedOptions, name, (std::string text), name_ = std::move(text))
    LOWTIDE_SETTER(FeedOptions, size, (int height, int width), fields_.height = height; fields_.width = width)
    LOWTIDE_SETTER(FeedOptions, crop, (int left, int top, int width, int height),
                   fields_.crop_left = left; fields_.crop_top = top;
                   fields_.crop_width = width; fields_.crop_height = height)
    LOWTIDE_SETTER(FeedOptions, pixels, (Pixels order), detail::set(fields_.pixels, order))
    LOWTIDE_SETTER(FeedOptions, frames, (int in_ring), fields_.frames = in_ring)
    LOWTIDE_SETTER(FeedOptions, transport, (Transport protocol), detail::set(fields_.transport, protocol))
    LOWTIDE_SETTER(FeedOptions, timeout, (std::chrono::duration<double> time), fields_.timeout = time.count())
    LOWTIDE_SETTER(FeedOptions, reconnect, (bool on), fields_.no_reconnect = !on)
    LOWTIDE_SETTER(FeedOptions, reconnect_delay, (std::chrono::duration<double> time),
                   fields_.reconnect_delay = time.count())
    LOWTIDE_SETTER(FeedOptions, wait, (bool on), fields_.no_wait = !on)
    LOWTIDE_SETTER(FeedOptions, realtime, (bool on), fields_.realtime = on)
    LOWTIDE_SETTER(FeedOptions, repeat, (bool on), fields_.repeat = on)
    LOWTIDE_SETTER(FeedOptions, libavcodec_folders, (std::vector<std::string> paths),
                   libavcodec_folders_ = std::move(paths))

    /// Calls `body` with the C form of these options, which lasts until it returns.
    template <typename Body> auto lend(Body body) const {
        const auto folders = detail::c_strings(libavcodec_folders_);
        lowtide_feed_options fields = fields_;
        fields.name = name_ ? detail::c_string(*name_) : nullptr;
        fields.libavcodec_folders = folders.data();
        fields.libavcodec_folder_count = folders.size();
        return body(&fields);
    }

private:
    lowtide_feed_options fields_ = detail::zeroed<lowtide_feed_options>();
    std::optional<std::string> name_;
    std::vector<std::string> libavcodec_folders_;
};

class FeedGroupOptions {
public:
    /// Zero does not wait at all. C takes 0 for the default, so it is passed as the smallest positive number.
    LOWTIDE_SETTER(FeedGroupOptions, patience, (std::chrono::duration<double> time),
                   fields_.patience = time.count() == 0 ? std::numeric_limits<double>::min() : time.count())
    LOWTIDE_SETTER(FeedGroupOptions, padded, (bool on), fields_.padded = on)

    const lowtide_feed_group_options *get() const & { return &fields_; }
    const lowtide_feed_group_options *get() && = delete; // It would dangle. Keep this object in a variable.

private:
    lowtide_feed_group_options fields_ = detail::zeroed<lowtide_feed_group_options>();
};

} // namespace lowtide

// Options of feeds, with setters that chain. Include <lowtide.hpp>, not this file.
#pragma once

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
    FeedOptions &name(std::string text) { return detail::set(this, name_, std::move(text)); }
    FeedOptions &size(int height, int width) {
        fields_.height = height;
        return detail::set(this, fields_.width, width);
    }
    FeedOptions &crop(int left, int top, int width, int height) {
        fields_.crop_left = left;
        fields_.crop_top = top;
        fields_.crop_width = width;
        return detail::set(this, fields_.crop_height, height);
    }
    FeedOptions &pixels(Pixels order) { return detail::set(this, fields_.pixels, order); }
    FeedOptions &frames(int in_ring) { return detail::set(this, fields_.frames, in_ring); }
    FeedOptions &transport(Transport protocol) { return detail::set(this, fields_.transport, protocol); }
    FeedOptions &timeout(std::chrono::duration<double> time) {
        return detail::set(this, fields_.timeout, time.count());
    }
    FeedOptions &reconnect(bool on) { return detail::set(this, fields_.no_reconnect, !on); }
    FeedOptions &reconnect_delay(std::chrono::duration<double> time) {
        return detail::set(this, fields_.reconnect_delay, time.count());
    }
    FeedOptions &wait(bool on) { return detail::set(this, fields_.no_wait, !on); }
    FeedOptions &realtime(bool on) { return detail::set(this, fields_.realtime, on); }
    FeedOptions &repeat(bool on) { return detail::set(this, fields_.repeat, on); }
    FeedOptions &libavcodec_folders(std::vector<std::string> paths) {
        return detail::set(this, libavcodec_folders_, std::move(paths));
    }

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
    FeedGroupOptions &patience(std::chrono::duration<double> time) {
        return detail::set(this, fields_.patience, time.count());
    }
    FeedGroupOptions &padded(bool on) { return detail::set(this, fields_.padded, on); }

    const lowtide_feed_group_options *get() const { return &fields_; }

private:
    lowtide_feed_group_options fields_ = detail::zeroed<lowtide_feed_group_options>();
};

} // namespace lowtide

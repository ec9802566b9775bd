// Cameras and videos. Include <lowtide.hpp>, not this file.
#pragma once

#include <cstddef>
#include <iterator>

#include "feed_options.hpp"
#include "owners.hpp"
#include "tensor.hpp"

namespace lowtide {

/// One decoded picture. Its tensor keeps its place in the feed's ring until the last copy of the tensor is gone.
struct Frame {
    Tensor tensor;
    /// Its position in the feed, from 0. A gap means that frames were dropped.
    int64_t number = 0;
    /// Its time in seconds from the start of the feed.
    double time = 0;
    /// For a frame from a group, the position of its feed there.
    size_t feed = 0;
};

/// Frames of several feeds as one tensor of N x H x W x 3 bytes.
struct Batch {
    Tensor tensor;
    /// The number, time and feed of each row. These frames have no tensors of their own.
    std::vector<Frame> frames;
};

enum class FeedState : lowtide_feed_state {
    Connecting = LOWTIDE_FEED_CONNECTING,
    Playing = LOWTIDE_FEED_PLAYING,
    Ended = LOWTIDE_FEED_ENDED,
    Failed = LOWTIDE_FEED_FAILED,
    Closed = LOWTIDE_FEED_CLOSED,
};

/// A feed's state and counts at one moment. A field that is not known yet is empty or 0.
struct FeedStats {
    FeedState state = FeedState::Connecting;
    int64_t decoded = 0, delivered = 0, dropped = 0, damaged = 0, skipped = 0, reconnects = 0;
    std::string codec;
    int height = 0, width = 0;
    double frame_rate = 0;
    std::string last_error;
};

/// Any `std::chrono` duration converts to this. A negative one sets no limit.
using Timeout = std::chrono::duration<double>;
inline constexpr Timeout forever{-1};

namespace detail {

inline Tensor retain(const lowtide_tensor *tensor) {
    return tensor ? Tensor(Reference(lowtide_value_retain(tensor))) : Tensor();
}

inline Frame copy(const lowtide_frame &frame) {
    return {retain(frame.tensor), frame.number, frame.time, frame.feed};
}

/// An input iterator that calls a feed's or a group's `read`, so that they work in a range-based `for`.
template <typename Source, typename Item> class Reader {
public:
    using iterator_category = std::input_iterator_tag;
    using value_type = Item;
    using difference_type = std::ptrdiff_t;
    using pointer = const Item *;
    using reference = const Item &;

    Reader() = default;
    explicit Reader(const Source &source) : source_(source), item_(source.read()) {}

    const Item &operator*() const & { return *item_; }
    Item operator*() && { return *item_; }
    const Item *operator->() const & { return &*item_; }
    const Item *operator->() && = delete; // It would dangle. Keep the iterator in a variable.
    Reader &operator++() {
        item_.reset(); // This frees its place in the ring for the next frame.
        item_ = source_->read();
        return *this;
    }
    bool operator==(const Reader &other) const { return item_.has_value() == other.item_.has_value(); }
    bool operator!=(const Reader &other) const { return !(*this == other); }

private:
    /// This is a copy, so that the iterator may outlive the object that it came from.
    std::optional<Source> source_;
    std::optional<Item> item_;
};

} // namespace detail

/// A camera or video from `Runtime::open_feed`. `for (const Frame &frame : feed)` reads it to its end.
class Feed {
public:
    Feed() = default;
    /// Takes ownership of a C handle.
    explicit Feed(lowtide_feed *handle) : handle_(handle, lowtide_feed_free) {}

    /// Reads the next frame, or nothing at the end of a file. It throws `FeedTimeoutError` after `timeout`, and
    /// `ClosedError` once any thread closes the feed.
    detail::Optional<Frame> read(Timeout timeout = forever) const {
        const detail::Owned<lowtide_frame> frame(
            detail::call<lowtide_frame *>(lowtide_feed_read, get(), timeout.count()), lowtide_frame_free);
        return frame ? std::optional(detail::copy(*frame)) : std::nullopt;
    }
    detail::Reader<Feed, Frame> begin() const { return detail::Reader<Feed, Frame>(*this); }
    detail::Reader<Feed, Frame> end() const { return {}; }

    /// The name that messages and reports use. It never contains a password.
    std::string name() const { return detail::string(lowtide_feed_name(get())); }
    bool is_live() const { return lowtide_feed_is_live(get()); }
    FeedStats stats() const {
        const detail::Owned<lowtide_feed_report> report(detail::call<lowtide_feed_report *>(lowtide_feed_stats, get()),
                                                        lowtide_feed_report_free);
        FeedStats stats;
        stats.state = static_cast<FeedState>(report->state);
        stats.decoded = report->decoded;
        stats.delivered = report->delivered;
        stats.dropped = report->dropped;
        stats.damaged = report->damaged;
        stats.skipped = report->skipped;
        stats.reconnects = report->reconnects;
        stats.codec = detail::string(report->codec);
        stats.height = report->height;
        stats.width = report->width;
        stats.frame_rate = report->frame_rate;
        stats.last_error = detail::string(report->last_error);
        return stats;
    }

    /// Ends any reads in progress, joins the feed's thread and frees its memory. Frames stay valid.
    void close() const { detail::check(lowtide_feed_close(get())); }
    bool is_closed() const { return lowtide_feed_is_closed(get()); }

    /// Returns the C handle, which this object still owns.
    lowtide_feed *get() const & { return handle_.get(); }
    lowtide_feed *get() && = delete; // It would dangle. Keep this object in a variable.

private:
    std::shared_ptr<lowtide_feed> handle_;
};

/// Reads several feeds of one runtime together. `for (const Batch &batch : group)` reads until all have ended.
class FeedGroup {
public:
    explicit FeedGroup(ArrayRef<Feed> feeds, const FeedGroupOptions &options = {}) {
        const detail::CArray<lowtide_feed *> given(feeds);
        handle_.reset(
            detail::call<lowtide_feed_group *>(lowtide_feed_group_new, given.data(), feeds.size(), options.get()),
            lowtide_feed_group_free);
    }

    /// Reads at most one frame of each feed, and stacks them on the device. A feed's failure is thrown once, and the
    /// next read goes on with the others.
    detail::Optional<Batch> read(Timeout timeout = forever) const {
        return read_with(lowtide_feed_group_read, timeout);
    }
    /// Reads frames without stacking them, so their sizes may differ. The list is empty when all feeds have ended.
    detail::List<Frame> read_frames(Timeout timeout = forever) const {
        return read_with(lowtide_feed_group_read_frames, timeout).value_or(Batch()).frames;
    }
    detail::Reader<FeedGroup, Batch> begin() const { return detail::Reader<FeedGroup, Batch>(*this); }
    detail::Reader<FeedGroup, Batch> end() const { return {}; }

    /// Closes its feeds.
    void close() const { detail::check(lowtide_feed_group_close(get())); }

    /// Returns the C handle, which this object still owns.
    lowtide_feed_group *get() const & { return handle_.get(); }
    lowtide_feed_group *get() && = delete; // It would dangle. Keep this object in a variable.

private:
    template <typename Function> std::optional<Batch> read_with(Function function, Timeout timeout) const {
        const detail::Owned<lowtide_batch> given(detail::call<lowtide_batch *>(function, get(), timeout.count()),
                                                 lowtide_batch_free);
        if (!given) return std::nullopt;
        Batch batch{detail::retain(given->tensor), {}};
        for (size_t row = 0; row < given->frame_count; ++row) batch.frames.push_back(detail::copy(*given->frames[row]));
        return batch;
    }

    std::shared_ptr<lowtide_feed_group> handle_;
};

} // namespace lowtide

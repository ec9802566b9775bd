/* Feeds through the C interface. */

#include "check_c.h"

static lowtide_runtime *runtime;

static lowtide_feed *open_video(const lowtide_feed_options *options) {
    lowtide_feed *feed = NULL;
    OK(lowtide_runtime_open_feed(runtime, VIDEO, options, &feed));
    return feed;
}

static void a_file_is_read_to_its_end(void) {
    const lowtide_feed_options options = {sizeof options, .name = "door", .pixels = LOWTIDE_PIXELS_BGR};
    lowtide_feed *feed = open_video(&options);
    lowtide_frame *frame = NULL;
    lowtide_feed_report *report = NULL;
    int64_t count = 0;
    for (; OK(lowtide_feed_read(feed, -1, &frame)) && frame; ++count) {
        const uint8_t *pixel = lowtide_tensor_data(frame->tensor);
        CHECK(frame->number == count && fabs(frame->time - (double)count / 30) < 1e-3);
        CHECK(lowtide_tensor_shape(frame->tensor)[1] == 162 && fabs(pixel[0] - 200.0) < 4 && pixel[2] > 246);
        lowtide_frame_free(frame);
    }
    CHECK(count == 30 && !strcmp(lowtide_feed_name(feed), "door") && !lowtide_feed_is_live(feed));
    if (OK(lowtide_feed_stats(feed, &report))) {
        CHECK(report->state == LOWTIDE_FEED_ENDED && report->delivered == 30 && report->dropped == 0);
        CHECK(!strcmp(report->codec, "H.264") && report->height == 180 && !report->last_error);
    }
    lowtide_feed_report_free(report);
    OK(lowtide_feed_close(feed));
    FAILS(CLOSED, "closed", lowtide_feed_read(feed, 0, &frame));
    CHECK(lowtide_feed_is_closed(feed));
    lowtide_feed_free(feed);
}

static void a_retained_tensor_keeps_its_place(void) {
    const lowtide_feed_options options = {sizeof options, .frames = 1};
    lowtide_feed *feed = open_video(&options);
    lowtide_frame *frame = NULL;
    if (!OK(lowtide_feed_read(feed, -1, &frame))) return;
    lowtide_tensor *kept = lowtide_value_retain(frame->tensor);
    lowtide_frame_free(frame);
    FAILS(FEED, "frames", lowtide_feed_read(feed, -1, &frame));
    lowtide_feed_free(feed);
    CHECK(*(uint8_t *)lowtide_tensor_data(kept) > 246);
    lowtide_value_free(kept);
}

static void mistakes_are_errors(void) {
    const lowtide_feed_options wrong[] = {
        {sizeof *wrong, .height = 5},    {sizeof *wrong, .crop_left = -1}, {sizeof *wrong, .pixels = 9},
        {sizeof *wrong, .transport = 9}, {sizeof *wrong, .timeout = NAN},  {8, .frames = 1},
    };
    const char *words[] = {"width", "crop", "lowtide_pixels", "lowtide_transport", "timeout", "struct_size"};
    lowtide_feed *feed = NULL;
    lowtide_feed_group *group = NULL;
    lowtide_frame *frame = NULL;
    for (size_t index = 0; index < sizeof wrong / sizeof *wrong; ++index) {
        FAILS(INPUT, words[index], lowtide_runtime_open_feed(runtime, VIDEO, &wrong[index], &feed));
    }
    FAILS(FEED, "absent.mp4", lowtide_runtime_open_feed(runtime, "absent.mp4", NULL, &feed));
    FAILS(INPUT, "null", lowtide_runtime_open_feed(runtime, NULL, NULL, &feed));
    FAILS(INPUT, "null", lowtide_feed_read(NULL, 0, &frame));
    FAILS(INPUT, "null", lowtide_feed_group_new(&feed, 1, NULL, &group));
    FAILS(INPUT, "feed", lowtide_feed_group_new(NULL, 0, NULL, &group));
    feed = open_video(NULL);
    FAILS(INPUT, "timeout", lowtide_feed_read(feed, NAN, &frame));
    lowtide_feed_free(feed);
    lowtide_frame_free(NULL);
    lowtide_batch_free(NULL);
    lowtide_feed_group_free(NULL);
}

int main(void) {
    OK(lowtide_runtime_new(NULL, &runtime));
    RUN(a_file_is_read_to_its_end);
    RUN(a_retained_tensor_keeps_its_place);
    RUN(mistakes_are_errors);
    lowtide_runtime_free(runtime);
    return 0;
}

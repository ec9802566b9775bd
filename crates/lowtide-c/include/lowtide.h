/* lowtide: an inference runtime that tells you the memory first, never exceeds it, and gives it all back.
 *
 * Errors     A function that returns `lowtide_error *` returns NULL if it succeeds. If it fails, it sets its result to
 *            zero or NULL. Other functions give zero, false or NULL for a NULL handle or a value of the wrong kind.
 * Ownership  Every handle, error, description, plan, report, frame and batch that you receive is yours to free, with
 *            the `_free` function of its type. Those take NULL. What a struct's fields point to goes with it. Functions
 *            keep nothing that you pass, except the memory and stream of a blob, and an adopted CUDA context.
 * Options    Fill a struct with zeros, set `struct_size` to its `sizeof`, then set the fields that you need. Zero is
 *            always the default, and NULL options are all defaults. Structs grow only at their ends, so a program
 *            works with every later release. `struct_size` in a struct that you receive tells which fields it has.
 * Threads    Any thread may use any handle, several at once, until it is freed.
 * Text       Strings are UTF-8 and end in a zero byte. Paths may be any bytes.
 */

/* Written by generate_header.py from the Rust source. Do not edit. */

#ifndef LOWTIDE_H
#define LOWTIDE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Errors ---- */

/// What went wrong. Later releases may add kinds.
typedef int32_t lowtide_error_kind;
enum {
    /// The file cannot be read, is damaged, or holds no runnable model.
    LOWTIDE_ERROR_MODEL = 1,
    /// The model is sound, but needs something that lowtide cannot compute exactly.
    LOWTIDE_ERROR_UNSUPPORTED = 2,
    /// An argument or option is malformed, or does not suit the model.
    LOWTIDE_ERROR_INPUT = 3,
    /// The request does not fit the runtime's limit, or the machine.
    LOWTIDE_ERROR_MEMORY_LIMIT = 4,
    /// The device, its driver or its compiler is missing or failed.
    LOWTIDE_ERROR_DEVICE = 5,
    /// The model, the feed or their runtime was closed.
    LOWTIDE_ERROR_CLOSED = 6,
    /// A fault in lowtide itself.
    LOWTIDE_ERROR_INTERNAL = 7,
    /// A camera or video cannot be reached or read, or the caller holds all of its frames.
    LOWTIDE_ERROR_FEED = 8,
    /// No frame came in time. The feed is still open.
    LOWTIDE_ERROR_TIMEOUT = 9,
};

typedef struct lowtide_error {
    /// The cause and, where there is one, the remedy.
    const char *message;
    lowtide_error_kind kind;
    int32_t reserved;
    /// For `LOWTIDE_ERROR_MEMORY_LIMIT`: what the refused step asked for, what was left, and the limit of the runtime or
    /// the cgroup. They are -1 for other errors, and when the system or the GPU's driver refused the memory.
    int64_t needed_bytes;
    int64_t available_bytes;
    int64_t limit_bytes;
} lowtide_error;

void lowtide_error_free(lowtide_error *error);

/// The version of the library that is running, such as "0.1.0".
const char *lowtide_version(void);

/* ---- Devices and precision ---- */

typedef int32_t lowtide_device_kind;
enum {
    LOWTIDE_DEVICE_CPU = 0,
    LOWTIDE_DEVICE_CUDA = 1,
};

typedef struct lowtide_device {
    lowtide_device_kind kind;
    /// Which GPU, as CUDA numbers them. 0 for the CPU.
    int32_t index;
} lowtide_device;

/// Reads "cpu", "cuda" or "cuda:1".
lowtide_error *lowtide_device_parse(const char *name, lowtide_device *device);

/// The arithmetic of convolutions and matrix products.
typedef int32_t lowtide_precision;
enum {
    /// f32 on the CPU, which has no other, and tf32 on a GPU that has it.
    LOWTIDE_PRECISION_DEFAULT = 0,
    LOWTIDE_PRECISION_F32 = 1,
    LOWTIDE_PRECISION_TF32 = 2,
    LOWTIDE_PRECISION_F16 = 3,
};

/* ---- Options ---- */

typedef struct lowtide_runtime_options {
    size_t struct_size;
    lowtide_device device;
    /// The most bytes that the runtime may hold on its device. Results do not count. 0 is no limit.
    int64_t memory_limit;
    /// CPU threads for each call, the caller's included. 0 shares out the process's cores.
    int32_t threads;
    /// How many calls run at once, each in an arena of its own. Further callers wait. 0 is 1.
    int32_t concurrency;
    /// After this many seconds without a call, the runtime gives everything back until the next. 0 is never.
    double idle_timeout;
    /// A `CUcontext` to run in, in place of the primary one. It must outlive the runtime and its results on the GPU.
    /// The device's kind must be CUDA; the context decides its index.
    void *cuda_context;
    /// Folders in which to look for NVRTC before the usual places.
    const char *const *nvrtc_folders;
    size_t nvrtc_folder_count;
    /// 0 and 1 leave the context's stack limit alone. With -1, a context that lowtide creates has it at zero until the
    /// runtime closes or sleeps. That saves memory, but other code's kernels with recursion or indirect calls then crash.
    int32_t keep_cuda_stack_limit;
    int32_t reserved;
    /// The GPU that `lowtide_plan` is for, such as "T4" or "RTX 4090", whatever the device. NULL is the card that is
    /// present, and without one all known cards. A runtime ignores it.
    const char *card;
} lowtide_runtime_options;

typedef int32_t lowtide_interpolation;
enum {
    LOWTIDE_INTERPOLATION_LINEAR = 0,
    /// As Pillow's.
    LOWTIDE_INTERPOLATION_NEAREST = 1,
    /// As Pillow's, or with `no_antialias` as OpenCV's.
    LOWTIDE_INTERPOLATION_CUBIC = 2,
};

/// The channels that a model takes.
typedef int32_t lowtide_channel_order;
enum {
    LOWTIDE_CHANNELS_RGB = 0,
    LOWTIDE_CHANNELS_BGR = 1,
    LOWTIDE_CHANNELS_GRAY = 2,
};

/// The axes that a model takes.
typedef int32_t lowtide_image_layout;
enum {
    LOWTIDE_LAYOUT_NCHW = 0,
    LOWTIDE_LAYOUT_NHWC = 1,
};

/// How a picture of H x W x C or N x H x W x C pixels, RGB or grey, becomes a model's input. On the model's device it
/// is resized, cropped, and normalised to (pixel * scale - mean) / std.
typedef struct lowtide_image {
    size_t struct_size;
    /// The size that the model takes. 0 and 0 keep the picture's.
    int32_t height;
    int32_t width;
    /// Resizes the shorter side to this and crops the centre. With 0 the picture is stretched.
    int32_t shorter_side;
    lowtide_interpolation interpolation;
    /// Not 0: shrinks without averaging, as OpenCV does. Pillow and torchvision average.
    int32_t no_antialias;
    /// 0 is 1/255.
    float scale;
    /// For each of the model's channels, in its order.
    float mean[3];
    /// Three zeros are three ones.
    float std[3];
    lowtide_channel_order channels;
    lowtide_image_layout layout;
} lowtide_image;

typedef struct lowtide_model_options {
    size_t struct_size;
    lowtide_precision precision;
    int32_t reserved;
    /// Makes the model take pictures.
    const lowtide_image *image;
    /// The inputs that `image` applies to. None means the first.
    const char *const *image_inputs;
    size_t image_input_count;
    /// The TorchScript method or SavedModel signature to run, in place of the format's default.
    const char *entry;
    /// An ONNX or TensorFlow graph's inputs by name, in place of those that the file declares or implies.
    const char *const *inputs;
    size_t input_count;
    /// Its outputs by name, likewise.
    const char *const *outputs;
    size_t output_count;
} lowtide_model_options;

/* ---- Values ---- */

/// What a model takes or gives: a tensor, a plain value, or a tuple, list or dict of values. It does not change once
/// made, apart from a tensor's elements. An item taken from it holds none of the other items' memory.
typedef struct lowtide_value lowtide_value;

typedef int32_t lowtide_kind;
enum {
    LOWTIDE_KIND_NONE = 0,
    LOWTIDE_KIND_TENSOR = 1,
    LOWTIDE_KIND_BOOL = 2,
    LOWTIDE_KIND_INT = 3,
    LOWTIDE_KIND_FLOAT = 4,
    LOWTIDE_KIND_STRING = 5,
    LOWTIDE_KIND_TUPLE = 6,
    LOWTIDE_KIND_LIST = 7,
    LOWTIDE_KIND_DICT = 8,
};

lowtide_error *lowtide_value_new_none(lowtide_value **value);

lowtide_error *lowtide_value_new_bool(bool content, lowtide_value **value);

lowtide_error *lowtide_value_new_int(int64_t content, lowtide_value **value);

lowtide_error *lowtide_value_new_float(double content, lowtide_value **value);

lowtide_error *lowtide_value_new_string(const char *content, lowtide_value **value);

/// Tuples, lists and dicts take references of their own to what they hold.
lowtide_error *lowtide_value_new_tuple(lowtide_value *const *items, size_t count, lowtide_value **value);

lowtide_error *lowtide_value_new_list(lowtide_value *const *items, size_t count, lowtide_value **value);

/// The keys are distinct strings, numbers or bools.
lowtide_error *lowtide_value_new_dict(
    lowtide_value *const *keys,
    lowtide_value *const *items,
    size_t count,
    lowtide_value **value);

/// Another reference to the same value, to be freed on its own.
lowtide_value *lowtide_value_retain(const lowtide_value *value);

/// Frees one reference to a value or a tensor.
void lowtide_value_free(lowtide_value *value);

lowtide_kind lowtide_value_kind(const lowtide_value *value);

/// The number of items in a tuple, list or dict, or of bytes in a string.
size_t lowtide_value_size(const lowtide_value *value);

/// An item of a tuple, list or dict, by position.
lowtide_error *lowtide_value_item(const lowtide_value *value, size_t index, lowtide_value **item);

/// A key of a dict, by position.
lowtide_error *lowtide_value_key(const lowtide_value *dict, size_t index, lowtide_value **key);

/// An item of a dict, by its key.
lowtide_error *lowtide_value_get(const lowtide_value *dict, const char *key, lowtide_value **item);

lowtide_error *lowtide_value_as_bool(const lowtide_value *value, bool *content);

lowtide_error *lowtide_value_as_int(const lowtide_value *value, int64_t *content);

lowtide_error *lowtide_value_as_float(const lowtide_value *value, double *content);

/// The text lasts as long as the value.
lowtide_error *lowtide_value_as_string(const lowtide_value *value, const char **content);

/* ---- Tensors ---- */

/// A value of the kind `LOWTIDE_KIND_TENSOR`: a strided array on some device. `lowtide_value_free` frees it.
typedef lowtide_value lowtide_tensor;

/// The most axes that a tensor may have.
#define LOWTIDE_MAX_RANK 12

typedef int32_t lowtide_dtype;
enum {
    LOWTIDE_DTYPE_UNKNOWN = 0,
    /// One byte each.
    LOWTIDE_DTYPE_BOOL = 1,
    LOWTIDE_DTYPE_U8 = 2,
    LOWTIDE_DTYPE_I8 = 3,
    LOWTIDE_DTYPE_U16 = 4,
    LOWTIDE_DTYPE_I16 = 5,
    LOWTIDE_DTYPE_U32 = 6,
    LOWTIDE_DTYPE_I32 = 7,
    LOWTIDE_DTYPE_I64 = 8,
    LOWTIDE_DTYPE_F16 = 9,
    LOWTIDE_DTYPE_BF16 = 10,
    LOWTIDE_DTYPE_F32 = 11,
    LOWTIDE_DTYPE_F64 = 12,
};

/// Memory that the caller owns.
typedef struct lowtide_blob {
    size_t struct_size;
    /// The element whose indices are all 0.
    const void *data;
    lowtide_dtype dtype;
    /// For CUDA, the driver is asked which GPU holds `data`, and whether the elements lie within its allocation.
    lowtide_device_kind device_kind;
    size_t rank;
    const int64_t *shape;
    /// In elements; zero and negative ones are allowed. NULL is row-major with no gaps. A frame of H x W x 3 bytes
    /// whose rows are `pitch` bytes apart has {pitch, 3, 1}.
    const int64_t *strides;
    /// For CUDA, a `CUstream` or `cudaStream_t`; NULL is the default stream. Each use of the tensor waits for the work
    /// that is in the stream at that time.
    void *stream;
    /// Not 0: the tensor may serve as an output.
    int32_t writable;
    int32_t reserved;
} lowtide_blob;

/// Wraps host or GPU memory without copying it. The memory and the stream must last for as long as the tensor is used.
/// The elements may change between calls, so a buffer that is refilled needs wrapping only once.
lowtide_error *lowtide_tensor_from_blob(const lowtide_blob *blob, lowtide_tensor **tensor);

/// A writable tensor on the host, which owns its elements.
lowtide_error *lowtide_tensor_zeros(lowtide_dtype dtype, const int64_t *shape, size_t rank, lowtide_tensor **tensor);

/// A type with no elements behind it, for `lowtide_plan`, `lowtide_model_reserve` and `lowtide_model_output_types`.
lowtide_error *lowtide_tensor_placeholder(
    lowtide_dtype dtype,
    const int64_t *shape,
    size_t rank,
    lowtide_tensor **tensor);

/// A contiguous copy on the host, from any device and layout.
lowtide_error *lowtide_tensor_to_host(const lowtide_tensor *tensor, lowtide_tensor **copy);

/// The same, into a buffer of exactly `lowtide_tensor_bytes` bytes.
lowtide_error *lowtide_tensor_copy_to_host(const lowtide_tensor *tensor, void *buffer, size_t bytes);

/// The element whose indices are all 0, on the tensor's device. A result's elements are contiguous and writable.
void *lowtide_tensor_data(const lowtide_tensor *tensor);

lowtide_dtype lowtide_tensor_dtype(const lowtide_tensor *tensor);

lowtide_device lowtide_tensor_device(const lowtide_tensor *tensor);

size_t lowtide_tensor_rank(const lowtide_tensor *tensor);

/// One size for each axis. The array lasts as long as the tensor.
const int64_t *lowtide_tensor_shape(const lowtide_tensor *tensor);

/// One stride for each axis, in elements. The array lasts as long as the tensor.
const int64_t *lowtide_tensor_strides(const lowtide_tensor *tensor);

size_t lowtide_tensor_elements(const lowtide_tensor *tensor);

/// Of the elements alone, without any gaps between them.
size_t lowtide_tensor_bytes(const lowtide_tensor *tensor);

bool lowtide_tensor_is_contiguous(const lowtide_tensor *tensor);

bool lowtide_tensor_is_writable(const lowtide_tensor *tensor);

/* ---- Runtimes ---- */

/// Runs models on one device, within one memory limit. Its models share its threads and arenas.
typedef struct lowtide_runtime lowtide_runtime;

lowtide_error *lowtide_runtime_new(const lowtide_runtime_options *options, lowtide_runtime **runtime);

lowtide_device lowtide_runtime_device(const lowtide_runtime *runtime);

/// Such as "CPU (AVX-512, 2 threads)". The text lasts as long as the handle.
const char *lowtide_runtime_device_description(const lowtide_runtime *runtime);

/// A contiguous copy on the runtime's device. Like a result, it is the caller's.
lowtide_error *lowtide_runtime_copy_to_device(
    lowtide_runtime *runtime,
    const lowtide_tensor *tensor,
    lowtide_tensor **copy);

/// Gives back the arenas and plans. Models keep their weights, and plan again when they are next called.
lowtide_error *lowtide_runtime_trim(lowtide_runtime *runtime);

/// Waits for calls in progress, closes every model and feed, joins the threads and lets go of the device. Results,
/// frames and handles stay valid, and later calls fail with `LOWTIDE_ERROR_CLOSED`. Closing twice does nothing.
lowtide_error *lowtide_runtime_close(lowtide_runtime *runtime);

bool lowtide_runtime_is_closed(const lowtide_runtime *runtime);

/// The runtime closes once its handles, models and feeds have all been freed.
void lowtide_runtime_free(lowtide_runtime *runtime);

/* ---- Models ---- */

/// A loaded model. Its first call at each set of input shapes makes a plan, and claims the plan's memory or is refused.
typedef struct lowtide_model lowtide_model;

typedef struct lowtide_argument {
    /// NULL takes the model's inputs in order.
    const char *name;
    /// Plain values are traced into the plan, as shapes are.
    const lowtide_value *value;
} lowtide_argument;

/// Opens a model file, whatever its format, in a runtime of its own that closes with it.
lowtide_error *lowtide_load(
    const char *path,
    const lowtide_runtime_options *runtime_options,
    const lowtide_model_options *model_options,
    lowtide_model **model);

/// Opens a model file in a runtime that other models may share.
lowtide_error *lowtide_runtime_load(
    lowtide_runtime *runtime,
    const char *path,
    const lowtide_model_options *options,
    lowtide_model **model);

/// Gives what the model's source gives: a tensor, or a tuple, list or dict. Its tensors are on the GPU if an argument
/// is, and otherwise on the host. They are complete when this returns, and outlive the model and its runtime.
lowtide_error *lowtide_model_run(
    lowtide_model *model,
    const lowtide_argument *arguments,
    size_t argument_count,
    lowtide_value **result);

/// Writes the result's tensors, depth first, into the caller's. These are writable, contiguous, on one device, of the
/// types that `lowtide_model_output_types` gives, and used by nothing else during the call. At a planned shape, with up
/// to 64 arguments and 64 outputs, it allocates nothing.
lowtide_error *lowtide_model_run_into(
    lowtide_model *model,
    const lowtide_argument *arguments,
    size_t argument_count,
    lowtide_tensor *const *outputs,
    size_t output_count);

/// What `lowtide_model_run` would give, with placeholders for its tensors. It plans as a call does, and takes
/// placeholders.
lowtide_error *lowtide_model_output_types(
    lowtide_model *model,
    const lowtide_argument *arguments,
    size_t argument_count,
    lowtide_value **types);

/// Takes now all that calls with such arguments will need, so that a service that does not fit fails when it starts.
/// It takes placeholders. The memory stays until `lowtide_runtime_trim` or the idle timeout.
lowtide_error *lowtide_model_reserve(lowtide_model *model, const lowtide_argument *arguments, size_t argument_count);

/// The file's name, as reports show it. The text lasts as long as the handle.
const char *lowtide_model_name(const lowtide_model *model);

lowtide_precision lowtide_model_precision(const lowtide_model *model);

/// A new handle to the runtime that the model is in.
lowtide_error *lowtide_model_runtime(const lowtide_model *model, lowtide_runtime **runtime);

/// Waits for calls in progress, and gives back the model's memory. Results and the handle stay valid, and later calls
/// fail with `LOWTIDE_ERROR_CLOSED`. Closing twice does nothing.
lowtide_error *lowtide_model_close(lowtide_model *model);

bool lowtide_model_is_closed(const lowtide_model *model);

/// Closes the model, if it is open, and frees the handle.
void lowtide_model_free(lowtide_model *model);

/* ---- What a model file says about itself ---- */

/// One input or output, as far as the file declares it.
typedef struct lowtide_parameter {
    size_t struct_size;
    const char *name;
    /// The type in the source's words, such as "int" or "List[Tensor]". NULL for a plain tensor.
    const char *annotation;
    /// -1 if the file declares no shape.
    int64_t rank;
    /// -1 for a size that the caller chooses.
    const int64_t *shape;
    /// The names of such sizes, and "" for the rest.
    const char *const *axis_names;
    /// `LOWTIDE_DTYPE_UNKNOWN` if the file declares none.
    lowtide_dtype dtype;
    /// Not 0: the model has a default for it.
    int32_t optional;
} lowtide_parameter;

typedef struct lowtide_operator_use {
    size_t struct_size;
    const char *name;
    /// Where it first appears.
    const char *location;
    /// 0 matters only if a call reaches the operator.
    int32_t supported;
    int32_t reserved;
} lowtide_operator_use;

typedef struct lowtide_description {
    size_t struct_size;
    /// Such as "TorchScript (version 3)".
    const char *format;
    const lowtide_parameter *const *inputs;
    size_t input_count;
    const lowtide_parameter *const *outputs;
    size_t output_count;
    /// Of all tensors in the file.
    int64_t stored_bytes;
    /// What the user should know, such as that a model saved in training mode runs in evaluation mode.
    const char *const *notes;
    size_t note_count;
    /// Every operator that the model may reach. Only `lowtide_inspect` lists them.
    const lowtide_operator_use *const *operators;
    size_t operator_count;
} lowtide_description;

lowtide_error *lowtide_model_description(const lowtide_model *model, lowtide_description **description);

/// Reads a model file's description, without its weights.
lowtide_error *lowtide_inspect(
    const char *path,
    const lowtide_model_options *options,
    lowtide_description **description);

void lowtide_description_free(lowtide_description *description);

/* ---- Memory: what a model will need, and what a runtime holds ---- */

/// What a runtime with one model holds on its device, at one set of input shapes.
typedef struct lowtide_memory_plan {
    size_t struct_size;
    /// The figures as a table.
    const char *text;
    lowtide_device device;
    /// A memory limit of this size is enough.
    int64_t total_bytes;
    /// On the CPU it includes the parsed program.
    int64_t weights_bytes;
    /// Intermediate tensors and scratch, for all concurrent calls together.
    int64_t arena_bytes;
    /// The compiled steps.
    int64_t plan_bytes;
    /// The stacks of the CPU's threads, or an estimate of a GPU's context and code.
    int64_t device_bytes;
    /// The results of one call. They are the caller's, and are not in the total.
    int64_t output_bytes;
    /// As `lowtide_model_output_types` gives them.
    const lowtide_value *outputs;
    size_t steps;
    lowtide_precision precision;
    int32_t reserved;
    /// For a GPU, the most that lowtide takes on the host, apart from the driver and NVRTC. It is 0 for the CPU.
    int64_t host_bytes;
} lowtide_memory_plan;

/// Plans a model for arguments that may be placeholders. It reads no weights, and needs no GPU to plan for one. The
/// options' memory limit is not applied.
lowtide_error *lowtide_plan(
    const char *path,
    const lowtide_runtime_options *runtime_options,
    const lowtide_model_options *model_options,
    const lowtide_argument *arguments,
    size_t argument_count,
    lowtide_memory_plan **plan);

void lowtide_memory_plan_free(lowtide_memory_plan *plan);

/// The bytes that one owner holds for one purpose.
typedef struct lowtide_memory_entry {
    size_t struct_size;
    /// A model's name, or "runtime".
    const char *owner;
    /// "device", "weights", "program", "plans", "arena", "workspace" or "feed". Later releases may add others.
    const char *purpose;
    int64_t bytes;
} lowtide_memory_entry;

/// Every byte that a runtime holds on its device, beside the figures of the operating system and the driver.
typedef struct lowtide_memory_report {
    size_t struct_size;
    /// The figures as a table.
    const char *text;
    lowtide_device device;
    const lowtide_memory_entry *const *entries;
    size_t entry_count;
    int64_t total_bytes;
    /// The highest total so far.
    int64_t peak_bytes;
    /// -1 if there is none.
    int64_t limit_bytes;
    /// Of the whole process. These three are -1 where the operating system does not tell.
    int64_t resident_bytes;
    int64_t peak_resident_bytes;
    int64_t threads;
    /// What the whole process holds on the GPU, or -1 where the driver does not tell. Containers often hide it.
    int64_t driver_bytes;
    /// What is not lowtide's: `resident_bytes` on the CPU or `driver_bytes` on a GPU, less `total_bytes`. It is negative
    /// while claimed memory is still untouched, and 0 where that figure is -1.
    int64_t other_bytes;
    /// The part of `resident_bytes` that is program code and other mapped files, or -1.
    int64_t file_bytes;
    /// What all programs together hold on the GPU, or -1. The driver tells this in containers too.
    int64_t card_bytes;
    /// What a GPU's runtime holds on the host, apart from the driver and NVRTC. `text` lists it by owner.
    int64_t host_bytes;
} lowtide_memory_report;

/// It works on a closed runtime too.
lowtide_error *lowtide_runtime_memory(const lowtide_runtime *runtime, lowtide_memory_report **report);

/// The memory of the model's whole runtime.
lowtide_error *lowtide_model_memory(const lowtide_model *model, lowtide_memory_report **report);

void lowtide_memory_report_free(lowtide_memory_report *report);

/* ---- Options of feeds ---- */

/// How a frame's bytes are arranged.
typedef int32_t lowtide_pixels;
enum {
    /// H x W x 3.
    LOWTIDE_PIXELS_RGB = 0,
    /// H x W x 3, as OpenCV has it.
    LOWTIDE_PIXELS_BGR = 1,
    /// (H * 3 / 2) x W: the decoder's own samples, for 8-bit 4:2:0 streams. It cannot be cropped or scaled.
    LOWTIDE_PIXELS_NV12 = 2,
};

/// How a camera sends its pictures.
typedef int32_t lowtide_transport;
enum {
    LOWTIDE_TRANSPORT_TCP = 0,
    LOWTIDE_TRANSPORT_UDP = 1,
};

typedef struct lowtide_feed_options {
    size_t struct_size;
    /// For reports and messages. NULL is the file's name, or the camera's address without its password.
    const char *name;
    /// The size that frames are stretched to. 0 and 0 follow the stream.
    int32_t height;
    int32_t width;
    /// The part of the picture to keep, before it is scaled. Four zeros keep it all.
    int32_t crop_left;
    int32_t crop_top;
    int32_t crop_width;
    int32_t crop_height;
    lowtide_pixels pixels;
    /// The size of the ring: the frames that wait to be read, and those that the caller holds. 0 is 3.
    int32_t frames;
    /// A camera that is silent for so many seconds counts as lost. 0 is 10.
    double timeout;
    /// The seconds before a lost camera is tried again. It doubles with each failure. 0 is 0.25.
    double reconnect_delay;
    /// Folders in which to look for libavcodec, which decodes on the CPU, before the system's.
    const char *const *libavcodec_folders;
    size_t libavcodec_folder_count;
    lowtide_transport transport;
    /// Not 0: a lost camera fails the feed.
    int32_t no_reconnect;
    /// Not 0: opening returns at once, and a camera that is down is tried again.
    int32_t no_wait;
    /// Not 0: plays a file as a camera would, at its own rate and dropping what is not read in time.
    int32_t realtime;
    /// Not 0: starts a file again at its end.
    int32_t repeat;
    int32_t reserved;
} lowtide_feed_options;

/* ---- Feeds: cameras and videos ---- */

/// A source that a thread of its own decodes into a fixed ring of frames. A live feed drops its oldest frames when
/// they are not read in time, and a file drops none.
typedef struct lowtide_feed lowtide_feed;

/// Opens an rtsp:// camera, or an MP4, Matroska or raw file, of H.264 or H.265. It is decoded on the runtime's device,
/// within its limit.
lowtide_error *lowtide_runtime_open_feed(
    lowtide_runtime *runtime,
    const char *source,
    const lowtide_feed_options *options,
    lowtide_feed **feed);

typedef struct lowtide_frame {
    size_t struct_size;
    /// Bytes on the runtime's device, complete and contiguous. They keep their place in the ring, even after the feed
    /// closes, until the frame and every reference from `lowtide_value_retain` are freed. GPU work that you have
    /// queued by then, in any stream of the runtime's context, ends before they are overwritten.
    const lowtide_tensor *tensor;
    /// Its position in the feed, from 0. A gap means that frames were dropped.
    int64_t number;
    /// In seconds from the start of the feed.
    double time;
    /// In a batch, its feed's position in the group.
    size_t feed;
} lowtide_frame;

/// The next frame, or NULL at the end of a file. It waits `timeout` seconds at most, or without limit if that is
/// negative. It fails with `LOWTIDE_ERROR_TIMEOUT` then, and with `LOWTIDE_ERROR_CLOSED` once any thread closes it.
lowtide_error *lowtide_feed_read(lowtide_feed *feed, double timeout, lowtide_frame **frame);

void lowtide_frame_free(lowtide_frame *frame);

/// As in messages and memory reports. It never holds a password, and lasts as long as the handle.
const char *lowtide_feed_name(const lowtide_feed *feed);

/// Whether it drops the frames that are not read in time.
bool lowtide_feed_is_live(const lowtide_feed *feed);

typedef int32_t lowtide_feed_state;
enum {
    LOWTIDE_FEED_CONNECTING = 0,
    LOWTIDE_FEED_PLAYING = 1,
    LOWTIDE_FEED_ENDED = 2,
    LOWTIDE_FEED_FAILED = 3,
    LOWTIDE_FEED_CLOSED = 4,
};

/// A feed's state and counts at one moment.
typedef struct lowtide_feed_report {
    size_t struct_size;
    /// The pictures that came out of the decoder, and the frames that were read.
    int64_t decoded;
    int64_t delivered;
    /// The frames of a live feed that were not read in time.
    int64_t dropped;
    /// The packets and pictures that were faulty, and those passed over until a key frame.
    int64_t damaged;
    int64_t skipped;
    int64_t reconnects;
    /// "H.264" or "H.265". It and the next three are NULL or 0 while they are unknown.
    const char *codec;
    /// Of its frames.
    int32_t height;
    int32_t width;
    double frame_rate;
    /// Why it failed, or why it last lost its camera, or NULL.
    const char *last_error;
    lowtide_feed_state state;
    int32_t reserved;
} lowtide_feed_report;

lowtide_error *lowtide_feed_stats(const lowtide_feed *feed, lowtide_feed_report **report);

void lowtide_feed_report_free(lowtide_feed_report *report);

/// Ends its reads, joins its thread and gives back its memory. Frames stay valid. Closing twice does nothing.
lowtide_error *lowtide_feed_close(lowtide_feed *feed);

bool lowtide_feed_is_closed(const lowtide_feed *feed);

/// The feed closes once its handle and its groups have all been freed.
void lowtide_feed_free(lowtide_feed *feed);

/* ---- Several feeds at once ---- */

/// Reads several feeds of one runtime together. One that has no frame does not hold up the others.
typedef struct lowtide_feed_group lowtide_feed_group;

typedef struct lowtide_feed_group_options {
    size_t struct_size;
    /// The seconds to wait for the other cameras, once one has a frame. 0 is 0.01.
    double patience;
    /// Not 0: a batch's tensor has a row for every feed, so that a model needs one plan. The rows after its frames
    /// hold anything.
    int32_t padded;
    int32_t reserved;
} lowtide_feed_group_options;

lowtide_error *lowtide_feed_group_new(
    lowtide_feed *const *feeds,
    size_t feed_count,
    const lowtide_feed_group_options *options,
    lowtide_feed_group **group);

/// At most one frame of each feed.
typedef struct lowtide_batch {
    size_t struct_size;
    /// N x H x W x 3 bytes, with a row for each of `frames`, whose own tensors are then NULL. It lasts as a frame's
    /// does, and a group has room for two.
    const lowtide_tensor *tensor;
    const lowtide_frame *const *frames;
    size_t frame_count;
} lowtide_batch;

/// Frames of one size, stacked on the device, or NULL when all feeds have ended. The timeout is that of
/// `lowtide_feed_read`. A feed's failure is returned once, and the next read goes on with the others.
lowtide_error *lowtide_feed_group_read(lowtide_feed_group *group, double timeout, lowtide_batch **batch);

/// The same without stacking, so that sizes may differ. Each frame has its tensor, and the batch's is NULL.
lowtide_error *lowtide_feed_group_read_frames(lowtide_feed_group *group, double timeout, lowtide_batch **batch);

void lowtide_batch_free(lowtide_batch *batch);

/// Closes its feeds.
lowtide_error *lowtide_feed_group_close(lowtide_feed_group *group);

void lowtide_feed_group_free(lowtide_feed_group *group);

#ifdef __cplusplus
}
#endif

#endif

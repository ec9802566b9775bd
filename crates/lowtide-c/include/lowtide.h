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

/* Written by cbindgen from the Rust source. Do not edit. */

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
/// The file cannot be read, is damaged, or holds no runnable model.
#define LOWTIDE_ERROR_MODEL 1
/// The model is valid, but needs something that lowtide cannot compute exactly.
#define LOWTIDE_ERROR_UNSUPPORTED 2
/// An argument or option is malformed, or does not suit the model.
#define LOWTIDE_ERROR_INPUT 3
/// The request does not fit the runtime's limit, or the machine.
#define LOWTIDE_ERROR_MEMORY_LIMIT 4
/// The device, its driver or its compiler is missing or failed.
#define LOWTIDE_ERROR_DEVICE 5
/// The model, the feed or their runtime was closed.
#define LOWTIDE_ERROR_CLOSED 6
/// A fault in lowtide itself.
#define LOWTIDE_ERROR_INTERNAL 7
/// A camera or video cannot be reached or read, or the caller holds all of its frames.
#define LOWTIDE_ERROR_FEED 8
/// No frame came in time. The feed is still open.
#define LOWTIDE_ERROR_TIMEOUT 9

/// A failure, as returned by any function that can fail.
typedef struct lowtide_error {
    /// The cause and, where there is one, the remedy.
    const char *message;
    lowtide_error_kind kind;
    int32_t reserved;
    /// For `LOWTIDE_ERROR_MEMORY_LIMIT`, these three give the bytes that the refused step asked for, the bytes that
    /// were left, and the limit of the runtime or the cgroup. They are -1 for other errors, and when the system or the
    /// GPU's driver refused the memory.
    int64_t needed_bytes;
    int64_t available_bytes;
    int64_t limit_bytes;
} lowtide_error;

/// Frees an error and its message.
void lowtide_error_free(lowtide_error *error);

/// Returns the version of the library that is running, such as "0.1.0".
const char *lowtide_version(void);

/* ---- Devices and precision ---- */

/// A kind of device.
typedef int32_t lowtide_device_kind;
#define LOWTIDE_DEVICE_CPU 0
#define LOWTIDE_DEVICE_CUDA 1

/// The CPU, or one GPU.
typedef struct lowtide_device {
    lowtide_device_kind kind;
    /// The GPU's number, as CUDA counts them. It is 0 for the CPU.
    int32_t index;
} lowtide_device;

/// Parses "cpu", "cuda" or "cuda:1".
lowtide_error *lowtide_device_parse(const char *name, lowtide_device *device);

/// The arithmetic of convolutions and matrix products.
typedef int32_t lowtide_precision;
/// The default is f32 on the CPU, which has no other precision, and tf32 on a GPU that supports it.
#define LOWTIDE_PRECISION_DEFAULT 0
#define LOWTIDE_PRECISION_F32 1
#define LOWTIDE_PRECISION_TF32 2
#define LOWTIDE_PRECISION_F16 3

/* ---- Options ---- */

/// Where models run, and within what limits.
typedef struct lowtide_runtime_options {
    size_t struct_size;
    lowtide_device device;
    /// The most bytes that the runtime may hold on its device. Results do not count. 0 sets no limit, and the room that
    /// is left in the process's cgroup then caps the host's memory.
    int64_t memory_limit;
    /// The CPU threads for each call, including the caller's. 0 divides the process's cores among the concurrent calls.
    int32_t threads;
    /// How many calls run at once, each in an arena of its own. Further callers wait. 0 means 1.
    int32_t concurrency;
    /// After this many seconds without a call, the runtime frees everything until the next call. 0 means never.
    double idle_timeout;
    /// A `CUcontext` to run in, instead of the primary one. It must outlive the runtime and its results on the GPU. The
    /// device's kind must be CUDA, and the context decides its index.
    void *cuda_context;
    /// Folders to search for NVRTC before the usual places.
    const char *const *nvrtc_folders;
    size_t nvrtc_folder_count;
    /// The default, 0, and 1 leave the context's stack limit alone. With -1, a context that lowtide creates has a limit
    /// of zero until the runtime closes or goes idle. That saves memory, but crashes other code's kernels if they use
    /// recursion or indirect calls.
    int32_t keep_cuda_stack_limit;
    int32_t reserved;
    /// The GPU that `lowtide_plan` plans for, such as "T4" or "RTX 4090", whatever the device. NULL means the card that
    /// is present, or all known cards if there is none. A runtime ignores this field.
    const char *card;
} lowtide_runtime_options;

/// The filter with which a picture is resized.
typedef int32_t lowtide_interpolation;
#define LOWTIDE_INTERPOLATION_LINEAR 0
/// Takes the same pixels as Pillow does.
#define LOWTIDE_INTERPOLATION_NEAREST 1
/// Pillow's cubic filter, or OpenCV's with `no_antialias`.
#define LOWTIDE_INTERPOLATION_CUBIC 2

/// The channels that a model takes.
typedef int32_t lowtide_channel_order;
#define LOWTIDE_CHANNELS_RGB 0
#define LOWTIDE_CHANNELS_BGR 1
#define LOWTIDE_CHANNELS_GRAY 2

/// The order of the axes that a model takes.
typedef int32_t lowtide_image_layout;
#define LOWTIDE_LAYOUT_NCHW 0
#define LOWTIDE_LAYOUT_NHWC 1

/// How a picture of H x W x C or N x H x W x C pixels, RGB or grey, becomes a model's input. On the model's device it
/// is resized, cropped, and normalised to (pixel * scale - mean) / std.
typedef struct lowtide_image {
    size_t struct_size;
    /// The size that the model takes. If both are 0, the picture keeps its own.
    int32_t height;
    int32_t width;
    /// The shorter side is resized to this, and the centre is cropped. With 0 the picture is stretched instead.
    int32_t shorter_side;
    lowtide_interpolation interpolation;
    /// If nonzero, the picture shrinks without averaging, as in OpenCV. Pillow and torchvision average.
    int32_t no_antialias;
    /// The factor for pixels of 0 to 255. 0 means 1/255.
    float scale;
    /// The mean of each of the model's channels, in the model's order.
    float mean[3];
    /// The standard deviation of each channel. If all three are 0, they are taken to be 1.
    float std[3];
    lowtide_channel_order channels;
    lowtide_image_layout layout;
} lowtide_image;

/// Which part of a file is loaded, and how it runs.
typedef struct lowtide_model_options {
    size_t struct_size;
    lowtide_precision precision;
    int32_t reserved;
    /// If this is not NULL, the model takes pictures.
    const lowtide_image *image;
    /// The inputs that `image` applies to. An empty list means the first input.
    const char *const *image_inputs;
    size_t image_input_count;
    /// The TorchScript method or SavedModel signature to run, in place of the format's default.
    const char *entry;
    /// An ONNX or TensorFlow graph's inputs by name, in place of those that the file declares or implies.
    const char *const *inputs;
    size_t input_count;
    /// The graph's outputs by name, in place of those that the file declares or implies.
    const char *const *outputs;
    size_t output_count;
} lowtide_model_options;

/* ---- Values ---- */

/// What a model takes or returns: a tensor, a plain value, or a tuple, list or dict of values. It does not change once
/// made, apart from a tensor's elements. An item that is taken from it keeps none of the other items' memory alive.
typedef struct lowtide_value lowtide_value;

/// What a value holds.
typedef int32_t lowtide_kind;
#define LOWTIDE_KIND_NONE 0
#define LOWTIDE_KIND_TENSOR 1
#define LOWTIDE_KIND_BOOL 2
#define LOWTIDE_KIND_INT 3
#define LOWTIDE_KIND_FLOAT 4
#define LOWTIDE_KIND_STRING 5
#define LOWTIDE_KIND_TUPLE 6
#define LOWTIDE_KIND_LIST 7
#define LOWTIDE_KIND_DICT 8

/// Makes Python's `None`.
lowtide_error *lowtide_value_new_none(lowtide_value **value);

/// Makes a bool.
lowtide_error *lowtide_value_new_bool(bool content, lowtide_value **value);

/// Makes an int.
lowtide_error *lowtide_value_new_int(int64_t content, lowtide_value **value);

/// Makes a float.
lowtide_error *lowtide_value_new_float(double content, lowtide_value **value);

/// Makes a string, from a copy of the text.
lowtide_error *lowtide_value_new_string(const char *content, lowtide_value **value);

/// Makes a tuple. Tuples, lists and dicts take their own references to what they hold.
lowtide_error *lowtide_value_new_tuple(lowtide_value *const *items, size_t count, lowtide_value **value);

/// Makes a list.
lowtide_error *lowtide_value_new_list(lowtide_value *const *items, size_t count, lowtide_value **value);

/// Makes a dict. The keys must be distinct strings, numbers or bools.
lowtide_error *lowtide_value_new_dict(lowtide_value *const *keys,
                                      lowtide_value *const *items,
                                      size_t count,
                                      lowtide_value **value);

/// Returns another reference to the same value, which must be freed on its own.
lowtide_value *lowtide_value_retain(const lowtide_value *value);

/// Frees one reference to a value or a tensor.
void lowtide_value_free(lowtide_value *value);

/// Returns what kind of value this is.
lowtide_kind lowtide_value_kind(const lowtide_value *value);

/// Returns the number of items in a tuple, list or dict, or of bytes in a string.
size_t lowtide_value_size(const lowtide_value *value);

/// Gives a new reference to an item of a tuple, list or dict, by position.
lowtide_error *lowtide_value_item(const lowtide_value *value, size_t index, lowtide_value **item);

/// Gives a new reference to a key of a dict, by position.
lowtide_error *lowtide_value_key(const lowtide_value *dict, size_t index, lowtide_value **key);

/// Gives a new reference to an item of a dict, by its key.
lowtide_error *lowtide_value_get(const lowtide_value *dict, const char *key, lowtide_value **item);

/// Reads a bool. Like the next three, it fails for a value of any other kind.
lowtide_error *lowtide_value_as_bool(const lowtide_value *value, bool *content);

/// Reads an int.
lowtide_error *lowtide_value_as_int(const lowtide_value *value, int64_t *content);

/// Reads a float.
lowtide_error *lowtide_value_as_float(const lowtide_value *value, double *content);

/// Reads a string. The text lasts as long as the value.
lowtide_error *lowtide_value_as_string(const lowtide_value *value, const char **content);

/* ---- Tensors ---- */

/// A strided array on some device. It is a value of the kind `LOWTIDE_KIND_TENSOR`, and `lowtide_value_free` frees it.
typedef lowtide_value lowtide_tensor;
/// The most axes that a tensor may have.
#define LOWTIDE_MAX_RANK 12

/// The type of a tensor's elements.
typedef int32_t lowtide_dtype;
#define LOWTIDE_DTYPE_UNKNOWN 0
/// Each bool takes one byte.
#define LOWTIDE_DTYPE_BOOL 1
#define LOWTIDE_DTYPE_U8 2
#define LOWTIDE_DTYPE_I8 3
#define LOWTIDE_DTYPE_U16 4
#define LOWTIDE_DTYPE_I16 5
#define LOWTIDE_DTYPE_U32 6
#define LOWTIDE_DTYPE_I32 7
#define LOWTIDE_DTYPE_I64 8
#define LOWTIDE_DTYPE_F16 9
#define LOWTIDE_DTYPE_BF16 10
#define LOWTIDE_DTYPE_F32 11
#define LOWTIDE_DTYPE_F64 12

/// Describes memory that the caller owns, for `lowtide_tensor_from_blob`.
typedef struct lowtide_blob {
    size_t struct_size;
    /// The address of the element whose indices are all 0.
    const void *data;
    lowtide_dtype dtype;
    /// For CUDA, the driver is asked which GPU holds `data`, and whether the elements lie within its allocation.
    lowtide_device_kind device_kind;
    size_t rank;
    const int64_t *shape;
    /// The strides in elements, which may be zero or negative. NULL means row-major with no gaps. A frame of H x W x 3
    /// bytes whose rows are `pitch` bytes apart has {pitch, 3, 1}.
    const int64_t *strides;
    /// For CUDA, a `CUstream` or `cudaStream_t`, where NULL is the default stream. Each use of the tensor waits for the
    /// work that is in the stream at that time.
    void *stream;
    /// If nonzero, the tensor may serve as an output.
    int32_t writable;
    int32_t reserved;
} lowtide_blob;

/// Wraps host or GPU memory without copying it. The memory and the stream must last for as long as the tensor is used.
/// The elements may change between calls, so a buffer that is refilled needs wrapping only once.
lowtide_error *lowtide_tensor_from_blob(const lowtide_blob *blob, lowtide_tensor **tensor);

/// Makes a writable tensor of zeros on the host, which owns its elements.
lowtide_error *lowtide_tensor_zeros(lowtide_dtype dtype, const int64_t *shape, size_t rank, lowtide_tensor **tensor);

/// Makes a tensor that has a type and a shape but no elements, for `lowtide_plan`, `lowtide_model_reserve` and
/// `lowtide_model_output_types`.
lowtide_error *lowtide_tensor_placeholder(lowtide_dtype dtype,
                                          const int64_t *shape,
                                          size_t rank,
                                          lowtide_tensor **tensor);

/// Makes a contiguous copy on the host, from any device and layout.
lowtide_error *lowtide_tensor_to_host(const lowtide_tensor *tensor, lowtide_tensor **copy);

/// Copies the elements in row-major order into a host buffer of exactly `lowtide_tensor_bytes` bytes.
lowtide_error *lowtide_tensor_copy_to_host(const lowtide_tensor *tensor, void *buffer, size_t bytes);

/// Returns the address of the element whose indices are all 0, on the tensor's device. A result's elements are
/// contiguous and writable.
void *lowtide_tensor_data(const lowtide_tensor *tensor);

/// Returns the type of the elements.
lowtide_dtype lowtide_tensor_dtype(const lowtide_tensor *tensor);

/// Returns the device that holds the elements.
lowtide_device lowtide_tensor_device(const lowtide_tensor *tensor);

/// Returns the number of axes.
size_t lowtide_tensor_rank(const lowtide_tensor *tensor);

/// Returns the size of each axis. The array lasts as long as the tensor.
const int64_t *lowtide_tensor_shape(const lowtide_tensor *tensor);

/// Returns the stride of each axis, in elements. The array lasts as long as the tensor.
const int64_t *lowtide_tensor_strides(const lowtide_tensor *tensor);

/// Returns the number of elements.
size_t lowtide_tensor_elements(const lowtide_tensor *tensor);

/// Returns the size of the elements in bytes, without any gaps between them.
size_t lowtide_tensor_bytes(const lowtide_tensor *tensor);

/// Tells whether the elements are in row-major order with no gaps.
bool lowtide_tensor_is_contiguous(const lowtide_tensor *tensor);

/// Tells whether the elements may be written.
bool lowtide_tensor_is_writable(const lowtide_tensor *tensor);

/* ---- Runtimes ---- */

/// Runs models on one device, within one memory limit. Its models share its threads and arenas.
typedef struct lowtide_runtime lowtide_runtime;

/// Starts a runtime.
lowtide_error *lowtide_runtime_new(const lowtide_runtime_options *options, lowtide_runtime **runtime);

/// Returns the device that the runtime uses.
lowtide_device lowtide_runtime_device(const lowtide_runtime *runtime);

/// Returns a description such as "CPU (AVX-512, 2 threads)". The text lasts as long as the handle.
const char *lowtide_runtime_device_description(const lowtide_runtime *runtime);

/// Makes a contiguous copy of a tensor on the runtime's device. Like a result, the copy belongs to the caller.
lowtide_error *lowtide_runtime_copy_to_device(lowtide_runtime *runtime,
                                              const lowtide_tensor *tensor,
                                              lowtide_tensor **copy);

/// Gives back the arenas and plans. Models keep their weights, and plan again when they are next called.
lowtide_error *lowtide_runtime_trim(lowtide_runtime *runtime);

/// Waits for calls in progress, closes every model and feed, joins the threads and releases the device. Results, frames
/// and handles stay valid, and later calls fail with `LOWTIDE_ERROR_CLOSED`. Closing twice does nothing.
lowtide_error *lowtide_runtime_close(lowtide_runtime *runtime);

/// Tells whether the runtime has been closed.
bool lowtide_runtime_is_closed(const lowtide_runtime *runtime);

/// Frees the handle. The runtime closes once its handles, models and feeds have all been freed.
void lowtide_runtime_free(lowtide_runtime *runtime);

/* ---- Arguments ---- */

/// One argument of a call.
typedef struct lowtide_argument {
    /// The name of the model's input. Arguments whose name is NULL go to the inputs in order.
    const char *name;
    /// A tensor, a plain value or a container. Each new plain value makes a new plan, as each new shape does.
    const lowtide_value *value;
} lowtide_argument;

/* ---- Models ---- */

/// A loaded model. Its first call at each set of input shapes makes a plan, and is refused if the plan does not fit.
typedef struct lowtide_model lowtide_model;

/// Opens a model file, whatever its format, in a runtime of its own that closes with it.
lowtide_error *lowtide_load(const char *path,
                            const lowtide_runtime_options *runtime_options,
                            const lowtide_model_options *model_options,
                            lowtide_model **model);

/// Opens a model file in a runtime that other models may share.
lowtide_error *lowtide_runtime_load(lowtide_runtime *runtime,
                                    const char *path,
                                    const lowtide_model_options *options,
                                    lowtide_model **model);

/// Calls the model. The result is nested as in the original framework: a tensor, or a tuple, list or dict. Its tensors
/// are on the GPU if an argument is, and otherwise on the host. They are complete when this returns, and outlive the
/// model and its runtime.
lowtide_error *lowtide_model_run(lowtide_model *model,
                                 const lowtide_argument *arguments,
                                 size_t argument_count,
                                 lowtide_value **result);

/// Calls the model, and writes the result's tensors, depth first, into `outputs`. Those must be writable, contiguous,
/// on one device, of the types that `lowtide_model_output_types` gives, and used by nothing else during the call. At a
/// shape that is already planned, with up to 64 arguments and 64 outputs, this allocates nothing.
lowtide_error *lowtide_model_run_into(lowtide_model *model,
                                      const lowtide_argument *arguments,
                                      size_t argument_count,
                                      lowtide_tensor *const *outputs,
                                      size_t output_count);

/// Gives what `lowtide_model_run` would give, with placeholders for its tensors. It makes a plan as a call does. The
/// arguments may be placeholders.
lowtide_error *lowtide_model_output_types(lowtide_model *model,
                                          const lowtide_argument *arguments,
                                          size_t argument_count,
                                          lowtide_value **types);

/// Allocates everything that calls with such arguments will need, so that a service that does not fit fails when it
/// starts. The arguments may be placeholders. The memory stays until `lowtide_runtime_trim` or the idle timeout.
lowtide_error *lowtide_model_reserve(lowtide_model *model, const lowtide_argument *arguments, size_t argument_count);

/// Returns the file's name, as reports show it. The text lasts as long as the handle.
const char *lowtide_model_name(const lowtide_model *model);

/// Returns the precision in which the model runs.
lowtide_precision lowtide_model_precision(const lowtide_model *model);

/// Gives a new handle to the runtime that the model is in.
lowtide_error *lowtide_model_runtime(const lowtide_model *model, lowtide_runtime **runtime);

/// Waits for calls in progress, and gives back the model's memory. Results and the handle stay valid, and later calls
/// fail with `LOWTIDE_ERROR_CLOSED`. Closing twice does nothing.
lowtide_error *lowtide_model_close(lowtide_model *model);

/// Tells whether the model or its runtime has been closed.
bool lowtide_model_is_closed(const lowtide_model *model);

/// Closes the model, if it is open, and frees the handle.
void lowtide_model_free(lowtide_model *model);

/* ---- What a model file says about itself ---- */

/// One input or output, as far as the file declares it.
typedef struct lowtide_parameter {
    size_t struct_size;
    /// The name by which an argument may be passed, or a result found.
    const char *name;
    /// The type as the model's framework writes it, such as `int` or `List[Tensor]`. It is NULL for a plain tensor.
    const char *annotation;
    /// The number of axes, or -1 if the file declares no shape.
    int64_t rank;
    /// The size of each axis, with -1 for a size that the caller chooses.
    const int64_t *shape;
    /// The name of each axis whose size the caller chooses, and "" for the others.
    const char *const *axis_names;
    /// The element type, or `LOWTIDE_DTYPE_UNKNOWN` if the file declares none.
    lowtide_dtype dtype;
    /// Nonzero if the model has a default for this input.
    int32_t optional;
} lowtide_parameter;

/// An operator that a model may reach.
typedef struct lowtide_operator_use {
    size_t struct_size;
    const char *name;
    /// The place in the model where it first appears.
    const char *location;
    /// Nonzero if lowtide has the operator. A missing one matters only if a call reaches it.
    int32_t supported;
    int32_t reserved;
} lowtide_operator_use;

/// A model file's format, inputs and outputs.
typedef struct lowtide_description {
    size_t struct_size;
    /// The name of the format, such as "TorchScript (version 3)".
    const char *format;
    const lowtide_parameter *const *inputs;
    size_t input_count;
    const lowtide_parameter *const *outputs;
    size_t output_count;
    /// The total size of the tensors in the file.
    int64_t stored_bytes;
    /// Things that the user should know, such as that a model saved in training mode runs in evaluation mode.
    const char *const *notes;
    size_t note_count;
    /// Every operator that the model may reach. Only `lowtide_inspect` lists them.
    const lowtide_operator_use *const *operators;
    size_t operator_count;
} lowtide_description;

/// Describes a loaded model.
lowtide_error *lowtide_model_description(const lowtide_model *model, lowtide_description **description);

/// Reads a model file's description, without its weights.
lowtide_error *lowtide_inspect(const char *path,
                               const lowtide_model_options *options,
                               lowtide_description **description);

/// Frees a description and all that it points to.
void lowtide_description_free(lowtide_description *description);

/* ---- Memory: what a model will need, and what a runtime holds ---- */

/// What a runtime with one model holds on its device, at one set of input shapes.
typedef struct lowtide_memory_plan {
    size_t struct_size;
    /// The figures, formatted as a table.
    const char *text;
    lowtide_device device;
    /// A memory limit of this size is enough.
    int64_t total_bytes;
    /// The packed weights. On the CPU this includes the parsed program.
    int64_t weights_bytes;
    /// Intermediate tensors and scratch, for all concurrent calls together.
    int64_t arena_bytes;
    /// The compiled steps.
    int64_t plan_bytes;
    /// The stacks of the CPU's threads, or an estimate of a GPU's context and code.
    int64_t device_bytes;
    /// The results of one call. They are the caller's, and are not in the total.
    int64_t output_bytes;
    /// The types of the results, as `lowtide_model_output_types` gives them.
    const lowtide_value *outputs;
    size_t steps;
    lowtide_precision precision;
    int32_t reserved;
    /// For a GPU, the most that lowtide takes on the host, apart from the driver and NVRTC. It is 0 for the CPU.
    int64_t host_bytes;
} lowtide_memory_plan;

/// Works out the memory that a model needs for these arguments, which may be placeholders. It reads no weights, and
/// needs no GPU to plan for one. The memory limit in the options is not applied.
lowtide_error *lowtide_plan(const char *path,
                            const lowtide_runtime_options *runtime_options,
                            const lowtide_model_options *model_options,
                            const lowtide_argument *arguments,
                            size_t argument_count,
                            lowtide_memory_plan **plan);

/// Frees a plan and all that it points to.
void lowtide_memory_plan_free(lowtide_memory_plan *plan);

/// The bytes that one owner holds for one purpose.
typedef struct lowtide_memory_entry {
    size_t struct_size;
    /// The name of a model or a feed, or "runtime".
    const char *owner;
    /// "device", "weights", "program", "plans", "arena", "workspace" or "feed". Later releases may add others.
    const char *purpose;
    int64_t bytes;
} lowtide_memory_entry;

/// Every byte that a runtime holds on its device, beside the figures of the operating system and the driver.
typedef struct lowtide_memory_report {
    size_t struct_size;
    /// The figures, formatted as a table.
    const char *text;
    lowtide_device device;
    const lowtide_memory_entry *const *entries;
    size_t entry_count;
    int64_t total_bytes;
    /// The highest total so far.
    int64_t peak_bytes;
    /// The runtime's limit, or -1 if it has none.
    int64_t limit_bytes;
    /// These three are for the whole process. They are -1 if the operating system does not report them.
    int64_t resident_bytes;
    int64_t peak_resident_bytes;
    int64_t threads;
    /// What the whole process holds on the GPU, or -1 if the driver does not report it. Containers often hide it.
    int64_t driver_bytes;
    /// The memory that is not lowtide's: `resident_bytes` on the CPU or `driver_bytes` on a GPU, minus `total_bytes`.
    /// It is negative while reserved memory is still untouched, and 0 if the process's figure is unknown.
    int64_t other_bytes;
    /// The part of `resident_bytes` that is program code and other mapped files, or -1.
    int64_t file_bytes;
    /// What all programs together hold on the GPU, or -1. The driver reports this in containers too.
    int64_t card_bytes;
    /// What a GPU's runtime holds on the host, apart from the driver and NVRTC. `text` lists it by owner.
    int64_t host_bytes;
} lowtide_memory_report;

/// Reports the memory that a runtime holds. It works on a closed runtime too.
lowtide_error *lowtide_runtime_memory(const lowtide_runtime *runtime, lowtide_memory_report **report);

/// Reports the memory of the whole runtime that a model is in.
lowtide_error *lowtide_model_memory(const lowtide_model *model, lowtide_memory_report **report);

/// Frees a memory report and all that it points to.
void lowtide_memory_report_free(lowtide_memory_report *report);

/* ---- Options of feeds ---- */

/// How a frame's bytes are arranged.
typedef int32_t lowtide_pixels;
/// H x W x 3 bytes, with red first.
#define LOWTIDE_PIXELS_RGB 0
/// H x W x 3 bytes, with blue first, as OpenCV has them.
#define LOWTIDE_PIXELS_BGR 1
/// (H * 3 / 2) x W bytes: the decoder's own samples, for 8-bit 4:2:0 streams. They cannot be cropped or scaled.
#define LOWTIDE_PIXELS_NV12 2

/// How a camera sends its pictures.
typedef int32_t lowtide_transport;
#define LOWTIDE_TRANSPORT_TCP 0
#define LOWTIDE_TRANSPORT_UDP 1

/// How a feed is opened and what its frames look like.
typedef struct lowtide_feed_options {
    size_t struct_size;
    /// The name for reports and messages. NULL means the file's name, or the camera's address without its password.
    const char *name;
    /// The size that frames are stretched to. If both are 0, frames have the stream's size.
    int32_t height;
    int32_t width;
    /// The part of the picture to keep, before it is scaled. If all four are 0, the whole picture is kept.
    int32_t crop_left;
    int32_t crop_top;
    int32_t crop_width;
    int32_t crop_height;
    lowtide_pixels pixels;
    /// The size of the ring, which holds the frames that wait to be read and those that the caller has. 0 means 3.
    int32_t frames;
    /// A camera that is silent for this many seconds counts as lost. 0 means 10.
    double timeout;
    /// The seconds before a lost camera is tried again. The delay doubles with each failure. 0 means 0.25.
    double reconnect_delay;
    /// Folders to search for libavcodec, which decodes on the CPU, before the system's.
    const char *const *libavcodec_folders;
    size_t libavcodec_folder_count;
    lowtide_transport transport;
    /// If nonzero, losing the camera fails the feed.
    int32_t no_reconnect;
    /// If nonzero, opening returns at once, and a camera that is down is tried again.
    int32_t no_wait;
    /// If nonzero, a file plays as a camera would: at its own rate, dropping what is not read in time.
    int32_t realtime;
    /// If nonzero, a file starts again at its end.
    int32_t repeat;
    int32_t reserved;
} lowtide_feed_options;

/* ---- Feeds: cameras and videos ---- */

/// A camera or video, which its own thread decodes into a fixed ring of frames. A live feed drops its oldest frames
/// when they are not read in time, and a file drops none.
typedef struct lowtide_feed lowtide_feed;

/// Opens an rtsp:// camera, or an MP4, Matroska or raw file, with H.264 or H.265 video. It is decoded on the runtime's
/// device, within the runtime's limit.
lowtide_error *lowtide_runtime_open_feed(lowtide_runtime *runtime,
                                         const char *source,
                                         const lowtide_feed_options *options,
                                         lowtide_feed **feed);

/// One decoded picture of a feed.
typedef struct lowtide_frame {
    size_t struct_size;
    /// The pixels, as contiguous bytes on the runtime's device. They keep their place in the ring, even after the feed
    /// closes, until the frame and every reference from `lowtide_value_retain` are freed. GPU work that you have queued
    /// by then, in any stream of the runtime's context, ends before they are overwritten.
    const lowtide_tensor *tensor;
    /// Its position in the feed, from 0. A gap means that frames were dropped.
    int64_t number;
    /// Its time in seconds from the start of the feed.
    double time;
    /// For a frame of a batch, the position of its feed in the group.
    size_t feed;
} lowtide_frame;

/// Reads the next frame, which is NULL at the end of a file. It fails with `LOWTIDE_ERROR_TIMEOUT` after `timeout`
/// seconds, and a negative timeout waits without limit. It fails with `LOWTIDE_ERROR_CLOSED` once any thread closes the
/// feed.
lowtide_error *lowtide_feed_read(lowtide_feed *feed, double timeout, lowtide_frame **frame);

/// Frees a frame, and with it the frame's reference to its tensor.
void lowtide_frame_free(lowtide_frame *frame);

/// Returns the name that messages and memory reports use. It never contains a password, and lasts as long as the
/// handle.
const char *lowtide_feed_name(const lowtide_feed *feed);

/// Tells whether the feed drops the frames that are not read in time.
bool lowtide_feed_is_live(const lowtide_feed *feed);

/// What a feed is doing.
typedef int32_t lowtide_feed_state;
#define LOWTIDE_FEED_CONNECTING 0
#define LOWTIDE_FEED_PLAYING 1
#define LOWTIDE_FEED_ENDED 2
#define LOWTIDE_FEED_FAILED 3
#define LOWTIDE_FEED_CLOSED 4

/// A feed's state and counts at one moment.
typedef struct lowtide_feed_report {
    size_t struct_size;
    /// The pictures that came out of the decoder.
    int64_t decoded;
    /// The frames that were read.
    int64_t delivered;
    /// The frames of a live feed that were not read in time.
    int64_t dropped;
    /// The packets and pictures that were faulty.
    int64_t damaged;
    /// The pictures that were passed over while waiting for a key frame.
    int64_t skipped;
    int64_t reconnects;
    /// Either "H.264" or "H.265". This field and the next three are NULL or 0 until they are known.
    const char *codec;
    /// The size of its frames, in pixels.
    int32_t height;
    int32_t width;
    double frame_rate;
    /// Why the feed failed or last lost its camera. It is NULL if neither has happened.
    const char *last_error;
    lowtide_feed_state state;
    int32_t reserved;
} lowtide_feed_report;

/// Reports a feed's state and counts.
lowtide_error *lowtide_feed_stats(const lowtide_feed *feed, lowtide_feed_report **report);

/// Frees a feed's report.
void lowtide_feed_report_free(lowtide_feed_report *report);

/// Ends any reads in progress, joins the feed's thread and frees its memory. Frames stay valid. Closing twice does
/// nothing.
lowtide_error *lowtide_feed_close(lowtide_feed *feed);

/// Tells whether the feed or its runtime has been closed.
bool lowtide_feed_is_closed(const lowtide_feed *feed);

/// Frees the handle. The feed closes once its handle and its groups have all been freed.
void lowtide_feed_free(lowtide_feed *feed);

/* ---- Several feeds at once ---- */

/// Reads several feeds of one runtime together. A feed that has no frame does not hold up the others.
typedef struct lowtide_feed_group lowtide_feed_group;

/// How a group forms its batches.
typedef struct lowtide_feed_group_options {
    size_t struct_size;
    /// The seconds to wait for the other cameras once one has a frame. 0 means the default, 0.01.
    double patience;
    /// If nonzero, a batch's tensor has a row for every feed, so that a model needs only one plan. The contents of the
    /// rows after its frames are unspecified.
    int32_t padded;
    int32_t reserved;
} lowtide_feed_group_options;

/// Makes a group, which takes its own references to the feeds.
lowtide_error *lowtide_feed_group_new(lowtide_feed *const *feeds,
                                      size_t feed_count,
                                      const lowtide_feed_group_options *options,
                                      lowtide_feed_group **group);

/// The result of reading a group, with at most one frame of each feed.
typedef struct lowtide_batch {
    size_t struct_size;
    /// The pixels, as N x H x W x 3 bytes with a row for each of `frames`, whose own tensors are then NULL. It lasts as
    /// long as a frame's tensor does. A group has room for two at a time.
    const lowtide_tensor *tensor;
    const lowtide_frame *const *frames;
    size_t frame_count;
} lowtide_batch;

/// Reads frames of one size and stacks them on the device. The batch is NULL when all feeds have ended, and the timeout
/// works as in `lowtide_feed_read`. A feed's failure is returned once, and the next read goes on with the others.
lowtide_error *lowtide_feed_group_read(lowtide_feed_group *group, double timeout, lowtide_batch **batch);

/// Reads frames without stacking them, so their sizes may differ. Each frame has its own tensor, and the batch's is
/// NULL.
lowtide_error *lowtide_feed_group_read_frames(lowtide_feed_group *group, double timeout, lowtide_batch **batch);

/// Frees a batch and its frames.
void lowtide_batch_free(lowtide_batch *batch);

/// Closes all the group's feeds.
lowtide_error *lowtide_feed_group_close(lowtide_feed_group *group);

/// Frees the group, and with it the group's references to its feeds.
void lowtide_feed_group_free(lowtide_feed_group *group);

#ifdef __cplusplus
}
#endif

#endif

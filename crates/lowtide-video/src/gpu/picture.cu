// Converts a decoded YUV picture to packed RGB or BGR bytes, cropping, resizing and rotating it in the same pass.
//
// Layout: the input is an NVDEC surface, with 8-bit or 16-bit samples and `pitch` bytes in each row. It has a plane of
// luma, followed by either one plane of interleaved chroma at half the resolution or two planes at the full one. The
// output is `[height, width, 3]` bytes with no gaps.
//
// Threads: one for each output pixel, numbered row by row as the frame is before rotation.
//
// Loops: over the source rows and then the source columns that the pixel's filter covers. Each sample is converted to
// RGB bytes before it is weighted, as it is on the CPU.
//
// Chroma is repeated over the pixels that it covers. Resizing uses Pillow's bilinear filter, which widens when it
// shrinks a picture so that every source pixel contributes. At the same size it takes exactly one sample.

typedef unsigned char u8;
typedef unsigned short u16;
typedef long long i64;

#define INLINE __forceinline__
#define UNROLL _Pragma("unroll")

struct Axis {
    // The crop starts at `start` and has `source` samples, which are resized to `size` pixels. `scale` is their ratio.
    // `step` is the distance in the output, in pixels, between neighbours along this axis, which encodes the rotation.
    int start, source, size, step;
    float scale;
};

struct Args {
    const u8 *luma, *blue, *red;
    u8* output;
    Axis rows, columns;
    // `is_wide` means 16-bit samples. `chroma_step` counts the samples from one chroma value to the next, and
    // `chroma_shift` is 1 if chroma has half the resolution.
    int pitch, is_wide, chroma_step, chroma_shift;
    // The stored values of black and of neutral chroma, and the factor that takes luma to the range 0 to 255.
    float black, grey, gain;
    // What the two colour differences add to each channel of the output.
    float from_blue[3], from_red[3];
    // The output index of the first pixel before rotation, and the number of pixels.
    int origin, threads;
};

// The source samples along one axis that contribute to a pixel, with their triangular weights.
struct Taps {
    int first, end;
    float centre, slope;

    INLINE Taps(const Axis& axis, int position) {
        const float radius = fmaxf(axis.scale, 1.f), middle = (position + 0.5f) * axis.scale - 0.5f;
        first = axis.start + max((int)floorf(middle - radius) + 1, 0);
        end = axis.start + min((int)ceilf(middle + radius), axis.source);
        centre = axis.start + middle;
        slope = 1.f / radius;
    }

    INLINE float weight(int at) const { return fmaxf(1.f - fabsf(at - centre) * slope, 0.f); }
};

INLINE float sample(const u8* row, int at, bool is_wide) { return is_wide ? ((const u16*)row)[at] : row[at]; }

INLINE float to_byte(float value) { return floorf(fminf(fmaxf(value, 0.f), 255.f) + 0.5f); }

static_assert(sizeof(Args) == ARGS_BYTES, "the host fills in other arguments");

extern "C" __global__ __launch_bounds__(256) void run(const __grid_constant__ Args args) {
    const int index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= args.threads) return;
    const int row = index / args.columns.size, column = index % args.columns.size;
    const Taps rows(args.rows, row), columns(args.columns, column);
    float sums[3] = {}, total = 0;
    for (int y = rows.first; y < rows.end; y++) {
        const i64 luma_row = (i64)y * args.pitch, chroma_row = (i64)(y >> args.chroma_shift) * args.pitch;
        for (int x = columns.first; x < columns.end; x++) {
            const int at = (x >> args.chroma_shift) * args.chroma_step;
            const float luma = (sample(args.luma + luma_row, x, args.is_wide) - args.black) * args.gain;
            const float blue = sample(args.blue + chroma_row, at, args.is_wide) - args.grey;
            const float red = sample(args.red + chroma_row, at, args.is_wide) - args.grey;
            const float weight = rows.weight(y) * columns.weight(x);
            UNROLL for (int channel = 0; channel < 3; channel++) {
                const float value = fmaf(red, args.from_red[channel], fmaf(blue, args.from_blue[channel], luma));
                sums[channel] = fmaf(to_byte(value), weight, sums[channel]);
            }
            total += weight;
        }
    }
    u8* pixel = args.output + 3 * (i64)(args.origin + row * args.rows.step + column * args.columns.step);
    UNROLL for (int channel = 0; channel < 3; channel++) pixel[channel] = (u8)to_byte(sums[channel] / total);
}

// A decoded picture to packed RGB or BGR bytes: crop, colour matrix, resize and turn. A thread makes one pixel.
//
// Chroma is repeated over the pixels that it covers. Resizing is Pillow's bilinear filter, which widens to average over
// all that shrinks into a pixel; at the same size it takes exactly one sample.

typedef unsigned char u8;
typedef unsigned short u16;
typedef long long i64;

#define INLINE __forceinline__
#define UNROLL _Pragma("unroll")

struct Axis {
    // `step` counts pixels of the output, which may be turned.
    int start, source, size, step;
    float scale;
};

struct Args {
    const u8 *luma, *blue, *red;
    u8* output;
    Axis rows, columns;
    // `chroma_step` counts samples from one chroma value to the next, and `chroma_shift` is 1 where it is halved.
    int pitch, is_wide, chroma_step, chroma_shift;
    float black, grey, gain;
    // What the two colour differences add to each channel of the output.
    float from_blue[3], from_red[3];
    int origin, threads;
};

// The samples of one axis that reach a pixel.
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

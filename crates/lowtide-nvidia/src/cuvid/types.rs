//! NVDEC's structures and constants, laid out as `nvcuvid.h` and `cuviddec.h` declare them.
//!
//! Each structure's comment gives its name in those headers, which describe the fields in the same order. Where the
//! library allocates a structure and lowtide only reads its first fields, only those are declared. Fields named
//! `reserved` or `unused` must be zero.

use std::ffi::{c_int, c_short, c_uint, c_ulong, c_void};

use crate::driver::Handle;

/// `cudaVideoCreate_PreferCUVID`: decode on the dedicated video engine.
pub const CREATE_ON_VIDEO_ENGINE: c_ulong = 4;
/// `CUVID_PKT_ENDOFSTREAM`: no more packets follow, so the parser gives out the pictures that it has delayed.
pub const PACKET_ENDS_STREAM: c_ulong = 1;
/// `CUVID_PKT_ENDOFPICTURE`: the packet holds exactly one frame or field, so it can be decoded at once.
pub const PACKET_ENDS_PICTURE: c_ulong = 8;
/// `cuvidDecodeStatus_Error`. This and higher values mean that the picture is damaged, even if that was concealed.
pub const STATUS_ERROR: c_int = 8;

/// The start of `CUVIDEOFORMAT`.
#[repr(C)]
pub struct Sequence {
    _codec: c_int,
    _frame_rate: [c_uint; 2],
    _is_progressive: u8,
    pub extra_luma_bits: u8,
    _extra_chroma_bits: u8,
    /// The fewest surfaces with which the stream decodes correctly.
    pub surfaces: u8,
    pub coded_width: c_uint,
    pub coded_height: c_uint,
    _display_area: [c_int; 4],
    pub chroma: c_int,
}

/// The start of `CUVIDPICPARAMS`, which only ever passes from the parser to the decoder.
#[repr(C)]
pub struct CodedPicture {
    _macroblocks: [c_int; 2],
    pub surface: c_int,
    pub is_field: c_int,
    _is_bottom_field: c_int,
    pub is_second_field: c_int,
}

/// `CUVIDPARSERDISPINFO`.
#[repr(C)]
pub struct Displayed {
    pub surface: c_int,
    _fields: [c_int; 3],
    _timestamp: i64,
}

/// `CUVIDSOURCEDATAPACKET`.
#[repr(C)]
pub struct Packet {
    pub flags: c_ulong,
    pub bytes: c_ulong,
    pub data: *const u8,
    pub time: i64,
}

/// A function that the parser calls with its user data. An answer of 0 stops the parser.
pub type Callback<T> = unsafe extern "C" fn(*const c_void, *mut T) -> c_int;

/// `CUVIDPARSERPARAMS`.
#[repr(C)]
pub struct ParserSettings {
    pub codec: c_int,
    pub surfaces: c_uint,
    pub clock_rate: c_uint,
    pub tolerated_damage_percent: c_uint,
    pub display_delay: c_uint,
    pub reserved: [c_uint; 5],
    pub user_data: *const c_void,
    pub on_sequence: Callback<Sequence>,
    pub on_coded_picture: Callback<CodedPicture>,
    pub on_display: Callback<Displayed>,
    pub unused: [usize; 8],
}

/// `CUVIDDECODECAPS`.
#[derive(Default)]
#[repr(C)]
pub struct Capabilities {
    pub codec: c_int,
    pub chroma: c_int,
    pub extra_bits: c_uint,
    pub reserved: [c_uint; 3],
    pub is_supported: u8,
    pub engines: u8,
    pub output_formats: u16,
    pub max_width: c_uint,
    pub max_height: c_uint,
    pub max_macroblocks: c_uint,
    pub min_width: u16,
    pub min_height: u16,
    pub unused: [c_uint; 11],
}

/// `CUVIDDECODECREATEINFO`.
#[derive(Default)]
#[repr(C)]
pub struct DecoderSettings {
    pub width: c_ulong,
    pub height: c_ulong,
    pub surfaces: c_ulong,
    pub codec: c_int,
    pub chroma: c_int,
    pub flags: c_ulong,
    pub extra_bits: c_ulong,
    pub is_intra_only: c_ulong,
    pub max_width: c_ulong,
    pub max_height: c_ulong,
    pub reserved: c_ulong,
    pub display_area: [c_short; 4],
    pub output_format: c_int,
    /// `cudaVideoDeinterlaceMode`. Zero interleaves the two fields unchanged, which is called weaving.
    pub deinterlacing: c_int,
    pub output_width: c_ulong,
    pub output_height: c_ulong,
    pub output_surfaces: c_ulong,
    pub unused: [usize; 7],
}

/// `CUVIDPROCPARAMS`.
#[derive(Default)]
#[repr(C)]
pub struct MapSettings {
    pub is_progressive: c_int,
    pub fields_and_raw_input: [c_uint; 13],
    pub stream: Handle,
    pub unused: [usize; 25],
}

/// `CUVIDGETDECODESTATUS`.
#[derive(Default)]
#[repr(C)]
pub struct DecodeStatus {
    pub status: c_int,
    reserved: [c_uint; 31],
    unused: [usize; 8],
}

#[cfg(all(test, target_pointer_width = "64"))]
mod tests {
    use std::mem::offset_of;

    use super::*;

    /// The expected numbers were printed by a C program that included NVIDIA's headers.
    #[test]
    fn sizes_and_offsets_are_those_of_the_headers() {
        macro_rules! layout {
            ($ty:ty: $($field:ident)*) => { [$(offset_of!($ty, $field),)* size_of::<$ty>()] };
        }
        assert_eq!(layout!(Sequence: extra_luma_bits coded_width chroma)[..3], [13, 16, 40]);
        assert_eq!(layout!(CodedPicture: surface is_field is_second_field)[..3], [8, 12, 20]);
        assert_eq!(layout!(Displayed: surface), [0, 24]);
        assert_eq!(layout!(Packet: bytes data), [8, 16, 32]);
        assert_eq!(layout!(ParserSettings: display_delay user_data on_display), [16, 40, 64, 136]);
        assert_eq!(layout!(Capabilities: is_supported output_formats max_width min_width), [24, 26, 28, 40, 88]);
        assert_eq!(layout!(DecoderSettings: codec max_width output_format output_surfaces), [24, 56, 88, 112, 176]);
        assert_eq!(layout!(MapSettings: stream), [56, 264]);
        assert_eq!(layout!(DecodeStatus: status), [0, 192]);
    }
}

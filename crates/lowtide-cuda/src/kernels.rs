//! The CUDA sources in `kernels/`, embedded in the binary so that NVRTC can compile them on the user's machine.

use lowtide_nvidia::SourceFiles;

macro_rules! files {
    ($($name:literal)*) => { &[$(($name, include_str!(concat!("../kernels/", $name)))),*] };
}

/// Every kernel and header. A new file must be listed here.
pub static KERNELS: SourceFiles = SourceFiles::new(files! {
    "attention.cu" "attention.cuh" "common.cuh" "cumsum.cu" "depthwise.cu" "direct_product.cu" "epilogue.cuh"
    "gather.cu" "half_attention.cu" "hopper.cuh" "map.cu" "operators.cuh" "panel.cuh" "pool.cu" "product.cu"
    "product_finish.cu" "ptx.cuh" "quick_activation.cuh" "reduce.cu" "resample.cu" "rows.cu" "short_rows.cu"
    "thin_product.cu" "warpgroup_attention.cu" "warpgroup_product.cu"
});

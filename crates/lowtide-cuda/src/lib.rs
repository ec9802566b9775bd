//! The CUDA back end of lowtide, on the driver and NVRTC alone.

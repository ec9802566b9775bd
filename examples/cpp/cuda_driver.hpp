// Calls the CUDA driver by name, so that the examples build and run with no CUDA toolkit and no GPU.
// A program that uses CUDA already has no need of this.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

class CudaDriver {
public:
    // The driver runs threads of its own, so it is never unloaded.
    CudaDriver() : library_(dlopen("libcuda.so.1", RTLD_NOW)) {
        has_gpu_ = library_ && status("cuInit", 0u) == 0 && status("cuDeviceGet", &device_, 0) == 0;
    }

    bool has_gpu() const { return has_gpu_; }
    int device() const { return device_; }

    // Each argument must have exactly the size of its parameter in cuda.h.
    template <typename... Arguments> int status(const char *name, Arguments... arguments) const {
        void *function = dlsym(library_, name);
        return function ? reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) : not_found;
    }

    template <typename... Arguments> void operator()(const char *name, Arguments... arguments) const {
        const int code = status(name, arguments...);
        if (code != 0) throw std::runtime_error(std::string(name) + " failed with CUDA error " + std::to_string(code));
    }

private:
    static constexpr int not_found = 500;
    void *library_;
    int device_ = 0;
    bool has_gpu_ = false;
};

// Makes the GPU's primary context current, as a program's first call of the CUDA runtime does.
class PrimaryContext {
public:
    explicit PrimaryContext(const CudaDriver &cuda) : cuda_(cuda) {
        if (!cuda.has_gpu()) return;
        cuda("cuDevicePrimaryCtxRetain", &context_, cuda.device());
        cuda("cuCtxPushCurrent_v2", context_);
    }

    PrimaryContext(const PrimaryContext &) = delete;

    ~PrimaryContext() {
        if (!context_) return;
        cuda_.status("cuCtxPopCurrent_v2", &context_);
        cuda_.status("cuDevicePrimaryCtxRelease_v2", cuda_.device());
    }

private:
    const CudaDriver &cuda_;
    void *context_ = nullptr;
};

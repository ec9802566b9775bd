// lowtide for C++17: RAII and exceptions over lowtide.h, whose comments give the details of each option and figure.
//
//     lowtide::Model model = lowtide::load("face.pt", lowtide::RuntimeOptions().device("cuda"));
//     lowtide::Tensor features = model(lowtide::from_blob(pixels, {1, 3, 112, 112})).tensor();
//
// Runtime, Model, Feed, Tensor and Value are counted references. A copy refers to the same object, which is freed with
// its last copy.
#pragma once

#if __cplusplus < 201703L
#error "lowtide.hpp needs C++17 or later. Older code can use lowtide.h"
#endif

#include "lowtide/model.hpp"

#undef LOWTIDE_SETTER

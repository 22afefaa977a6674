#pragma once

#include "adapter/merged_model.h"
#include "export/gguf_file.h"
#include "picture/processor.h"

// llama.cpp keeps a vision tower in a file of its own, which it calls the projector, or mmproj.
namespace finetune {

// Beside the model, with the word by which llama.cpp's programs tell a projector from a model.
fs::path projector_path(const fs::path& gguf);

// `weights` must outlive the result. A tower that llama.cpp would compute differently is a ConfigError.
GgufFile gguf_projector(MergedWeights& weights, const PictureProcessor& processor, StoredType type);

// The flags, each after a space, that give llama.cpp the processor's limits on a picture's tokens. No key holds those.
std::string picture_flags(const PictureProcessor& processor);

}  // namespace finetune

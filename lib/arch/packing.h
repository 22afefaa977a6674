#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "kernels/packed.h"

namespace finetune {

// How a tool other than bitsandbytes quantised a model's files. Such a base is held as the files have it.
struct StoredPacking {
  enum class Method { Gguf, Gptq, Awq, CompressedTensors, Fp8, Mxfp4 };

  Method method;
  std::string name;                            // for messages, such as "4-bit GPTQ"
  std::vector<kernels::PackedFormat> schemes;  // that config.json describes. The tensors say which a module has
  bool rounds_activations = false;             // or the KV cache, where the model is served

  // The packed modules, by their paths, with "{}" for an expert's index. A GGUF's config.json lists them; for the other
  // methods, they are known once the files have been seen. ggml's formats are listed in kernels::kBlockFormats.
  std::map<std::string, kernels::PackedFormat> modules;
};

// From config.json's quantization_config. A method or variant that cannot be trained is an InputError that names it.
StoredPacking read_packing(const Fields& settings);

}  // namespace finetune

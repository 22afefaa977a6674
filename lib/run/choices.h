#pragma once

#include <cstdint>
#include <optional>

// What a user may ask of a trained run.
namespace finetune {

// Parent is the base with the adapter that the run started from.
enum class Variant { Base, Parent, Tuned };

// In results.
inline const char* name_of(Variant variant) {
  return variant == Variant::Base ? "base" : variant == Variant::Parent ? "parent" : "adapter";
}

// Which of the config's rows a command uses.
struct RowChoice {
  enum class Kind { HeldOut, Full, Training, Validation, Test };  // HeldOut: the test rows, or else the validation rows

  Kind kind = Kind::HeldOut;
  std::optional<int64_t> limit;  // only this many rows, from the start
};

enum class ExportFormat { Merged, Nf4, Gguf, GgufAdapter, VllmAdapter, TextAdapter };
enum class StoredType { Float32, Float16, BFloat16, Q8 };

}  // namespace finetune

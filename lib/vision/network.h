#pragma once

#include "vision/reader.h"

namespace finetune::vision {

// One family's tower: its weights and its mathematics.
class Network {
 public:
  virtual ~Network() = default;

  virtual const Shape& shape() const = 0;
  virtual bool takes(const PatchGrid& grid) const = 0;
  // Fills `features`, as Tower::features describes them.
  virtual void run(Pass& pass, const Tensor& features) const = 0;
};

std::unique_ptr<Network> read_qwen(Reader& reader, int64_t deep_layers);
std::unique_ptr<Network> read_gemma3(Reader& reader);
std::unique_ptr<Network> read_gemma4(Reader& reader);
std::unique_ptr<Network> read_idefics3(Reader& reader);

}  // namespace finetune::vision

// Whatever opens as a model must have each of its tensors within the file, and must give JSON for its files.

#include "gguf/model.h"
#include "gguf/text_files.h"

using namespace finetune;

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  const std::vector<GgufPart> parts = {{"input", size, [=](uint64_t offset, uint64_t count) {
                                          ensure(offset <= size && count <= size - offset, "a read is within the file");
                                          return std::string(data + offset, count);
                                        }}};
  try {
    GgufModel model(parts, read_gguf(parts));
    for (const auto& [name, counterpart] : model.counterparts) {
      for (const GgufRows& piece : counterpart.pieces) {
        const GgufTensor& tensor = model.header.tensors.at(piece.tensor);
        const GgufType type = gguf_type(tensor.type);
        const int64_t rows = (counterpart.expert * piece.all) + piece.first + piece.count;
        ensure(tensor.offset + (rows * counterpart.width() / type.weights * type.bytes) <= size,
               "rows are within the file");
        for (const int64_t row : piece.order) ensure(row >= 0 && row < counterpart.shape[0], "an order names rows");
      }
    }
    parse_json(read_gguf_text_files(model.header, model.config).at("tokenizer.json"), "tokenizer.json");
    parse_json(model.config.dump(), "config.json");
  } catch (const InputError&) {
    return 0;
  }
  return 0;
}

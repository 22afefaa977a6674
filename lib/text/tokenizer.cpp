#include "text/tokenizer.h"

#include "base/error.h"
#include "text/tokenizer_files.h"
#include "text/tokenizers/segmenting_tokenizer.h"
#include "text/tokenizers/settings.h"

namespace finetune {

std::unique_ptr<Tokenizer> load_tokenizer(const fs::path& folder) {
  const tokenizers::Settings settings(folder);
  if (const fs::path path = folder / "tokenizer.json"; fs::exists(path)) {
    return read_tokenizer_json(read_tokenizer_file(path), path, settings);
  }
  if (const fs::path path = folder / "tokenizer.model"; fs::exists(path)) {
    return read_sentencepiece(read_tokenizer_file(path), path, settings);
  }
  throw InputError("{}: has neither tokenizer.json nor tokenizer.model. Copy the model's tokenizer files there.",
                   folder.string());
}

}  // namespace finetune

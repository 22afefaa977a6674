#pragma once

#include <mutex>

#include "data/encode/prompts.h"

namespace xgrammar {
class CompiledGrammar;
class GrammarCompiler;
class GrammarMatcher;
}  // namespace xgrammar

// Holds answers to a format, with XGrammar: before each token, a bit mask says which tokens may come next.
namespace finetune {

using Grammar = std::shared_ptr<const xgrammar::CompiledGrammar>;

// Compiles formats for one model's vocabulary, and caches them. Thread-safe.
class GrammarCompiler {
 public:
  GrammarCompiler(const Prompter& prompter, const TokenIds& stop_ids);

  // `format` is from AnswerFormat::describe. A format that XGrammar cannot enforce, or compile within the limits of
  // time and memory, is a SchemaError.
  Grammar compile(const std::string& format);
  // For a format that `compile` has accepted on another rank.
  Grammar compile_trusted(const std::string& format);

 private:
  std::mutex mutex_;
  std::shared_ptr<xgrammar::GrammarCompiler> compiler_;
  std::set<std::string> accepted_;  // hashes of formats
};

// One answer's place in its grammar.
class Matcher {
 public:
  explicit Matcher(const Grammar& grammar);

  // Sets bit t % 32 of word t / 32 if the token t may come next. A stop token may come only at the format's end.
  void write_mask(std::span<int32_t> mask);
  void accept(int32_t token);
  // Whether a mask has allowed no token, or has taken so long that the answer must not hold up its batch any more.
  bool is_stuck() const { return stuck_; }

 private:
  std::shared_ptr<xgrammar::GrammarMatcher> matcher_;
  bool stuck_ = false;
};

constexpr const char* kStuckAnswer =
    "the answer cannot go on under its schema: no token is allowed, or finding the allowed tokens takes too long. "
    "Check that some value satisfies the schema, and that its alternatives differ early.";

}  // namespace finetune

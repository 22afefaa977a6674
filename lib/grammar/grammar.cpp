#include "grammar/grammar.h"

#include <xgrammar/xgrammar.h>

#include <ctime>

#include "base/process.h"
#include "base/sha256.h"
#include "grammar/answer_format.h"
#include "grammar/schema.h"
#include "text/gemma_chat.h"

namespace finetune {
namespace {

constexpr unsigned kMostCompileSeconds = 10;
constexpr int64_t kMostCompileBytes = int64_t{1} << 30;
constexpr int64_t kGrammarCacheBytes = 256 << 20;
constexpr size_t kMostAcceptedFormats = 4096;
constexpr double kMostMaskSeconds = 1;

// XGrammar warns of each part of a schema that it ignores.
thread_local std::string last_warning;

// The time that this thread has run, which a busy machine does not lengthen.
double thread_seconds() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + (1e-9 * static_cast<double>(time.tv_nsec));
}

// A special token that is not printed, or that changes how the rest is read, must never count as part of a string. Such
// a token gets a prefix that no string allows, so a grammar can ask for the token only by its id.
std::vector<std::string> bytes_by_token(const Prompter& prompter) {
  const Tokenizer& tokenizer = prompter.tokenizer();
  const CallFormat format = prompter.call_format();
  const bool rewritten = format == CallFormat::Harmony || format == CallFormat::Gemma;
  const std::set<int32_t> printed = rewritten ? std::set<int32_t>() : prompter.answer_tokens();
  std::vector<std::string> all;
  for (int32_t id = 0; id < prompter.recipe().model().vocabulary_size; ++id) {
    std::string& bytes = all.emplace_back(tokenizer.token_bytes(id).bytes);
    if (tokenizer.is_special(id) && !printed.contains(id) && bytes != gemma_chat::kQuote)
      bytes.insert(0, kMarkerPrefix);
  }
  return all;
}

}  // namespace

GrammarCompiler::GrammarCompiler(const Prompter& prompter, const TokenIds& stop_ids)
    : compiler_(std::make_shared<xgrammar::GrammarCompiler>(
          xgrammar::TokenizerInfo(bytes_by_token(prompter), xgrammar::VocabType::RAW, std::nullopt, stop_ids),
          /*max_threads=*/1, /*cache_enabled=*/true, kGrammarCacheBytes)) {}

// XGrammar cannot be interrupted, and a short pattern can cost it hours. So a copy of the process tries a format first.
Grammar GrammarCompiler::compile(const std::string& format) {
  if (const std::lock_guard lock(mutex_); !accepted_.contains(sha256(format))) {
    const auto find_problem = [&]() -> std::string {
      try {
        last_warning.clear();
        compiler_->CompileStructuralTag(format);
        return last_warning;
      } catch (const std::runtime_error& error) {
        return error.what();
      }
    };
    const std::optional<std::string> problem = run_in_copy(find_problem, kMostCompileSeconds, kMostCompileBytes);
    if (!problem) {
      throw SchemaError(
          "compiling the schema takes more than {} s or {}. Simplify its patterns, lengths and alternatives.",
          kMostCompileSeconds, format_bytes(kMostCompileBytes));
    }
    if (!problem->empty())
      throw SchemaError("the schema cannot be enforced. Change the part that XGrammar names: {}",
                        utf8_prefix(trim(*problem), 500));
    if (accepted_.size() == kMostAcceptedFormats) accepted_.clear();
    accepted_.insert(sha256(format));
  }
  return compile_trusted(format);
}

Grammar GrammarCompiler::compile_trusted(const std::string& format) {
  const std::lock_guard lock(mutex_);
  return std::make_shared<const xgrammar::CompiledGrammar>(compiler_->CompileStructuralTag(format));
}

Matcher::Matcher(const Grammar& grammar) : matcher_(std::make_shared<xgrammar::GrammarMatcher>(*grammar)) {}

// XGrammar throws where a grammar is nested too deeply. That ends one answer, and must not end a server.
void Matcher::write_mask(std::span<int32_t> mask) try {
  const double start = thread_seconds();
  int64_t words = std::ssize(mask);
  DLTensor tensor{
      .data = mask.data(), .device = {kDLCPU, 0}, .ndim = 1, .dtype = xgrammar::GetBitmaskDLType(), .shape = &words};
  matcher_->FillNextTokenBitmask(&tensor);
  stuck_ = std::ranges::all_of(mask, std::logical_not()) || thread_seconds() - start > kMostMaskSeconds;
} catch (const std::runtime_error&) {
  stuck_ = true;
}

void Matcher::accept(int32_t token) try {
  stuck_ = stuck_ || !matcher_->AcceptToken(token);
} catch (const std::runtime_error&) {
  stuck_ = true;
}

}  // namespace finetune

// XGrammar's hooks for its messages, which would otherwise go to standard error with its source files' paths.
namespace xgrammar {

// NOLINTBEGIN(readability-identifier-naming, misc-use-internal-linkage)
[[noreturn]] void LogFatalImpl(const std::string& /*file*/, int /*line*/, const std::string& message) {
  throw std::runtime_error(message);
}

void LogMessageImpl(const std::string& /*file*/, int /*line*/, int /*level*/, const std::string& message) {
  finetune::last_warning = message;
}
// NOLINTEND(readability-identifier-naming, misc-use-internal-linkage)

}  // namespace xgrammar

#include "text/tokenizers/added_tokens.h"

#include "base/unicode.h"

namespace finetune::tokenizers {
namespace {

size_t edge(size_t node, char byte) { return node * 256 + static_cast<uint8_t>(byte); }

bool touches_word(std::string_view before, std::string_view after) {
  return (!before.empty() && unicode::is_word(unicode::last(before).code)) ||
         (!after.empty() && unicode::is_word(unicode::first(after).code));
}

}  // namespace

void AddedTokenFinder::add(AddedToken token) {
  if (token.content.empty()) return;
  first_bytes_.set(static_cast<uint8_t>(token.content[0]));
  size_t node = 0;
  for (const char byte : token.content)
    node = children_.try_emplace(edge(node, byte), children_.size() + 1).first->second;
  tokens_.try_emplace(node, std::move(token));
}

const AddedToken* AddedTokenFinder::longest_at(std::string_view text) const {
  const AddedToken* longest = nullptr;
  size_t node = 0;
  for (const char byte : text) {
    const auto child = children_.find(edge(node, byte));
    if (child == children_.end()) break;
    node = child->second;
    if (const auto ending = tokens_.find(node); ending != tokens_.end()) longest = &ending->second;
  }
  return longest;
}

std::vector<Segment> AddedTokenFinder::split(std::string_view text) const {
  std::vector<Segment> segments;
  size_t done = 0;
  for (size_t at = 0; at < text.size();) {
    const AddedToken* token = first_bytes_[static_cast<uint8_t>(text[at])] ? longest_at(text.substr(at)) : nullptr;
    if (token == nullptr) {
      ++at;
      continue;
    }
    const Span match{at, at + token->content.size()};
    at = match.end;
    std::string_view before = text.substr(0, match.begin);
    std::string_view after = text.substr(match.end);
    if (token->single_word && touches_word(before, after)) continue;
    if (token->lstrip) before = unicode::strip_right(before, unicode::is_white_space);
    if (token->rstrip) after = unicode::strip_left(after, unicode::is_white_space);
    if (done < before.size()) segments.push_back({{done, before.size()}, std::nullopt});
    segments.push_back({match, token->id});
    done = text.size() - after.size();
  }
  if (done < text.size()) segments.push_back({{done, text.size()}, std::nullopt});
  return segments;
}

}  // namespace finetune::tokenizers

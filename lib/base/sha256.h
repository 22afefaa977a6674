#pragma once

#include <memory>
#include <string>
#include <string_view>

struct evp_md_ctx_st;

namespace finetune {

class Sha256 {
 public:
  Sha256();
  Sha256& add(std::string_view bytes);
  // Lower-case hexadecimal. Nothing may be added afterwards.
  std::string finish();

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

inline std::string sha256(std::string_view bytes) { return Sha256().add(bytes).finish(); }

}  // namespace finetune

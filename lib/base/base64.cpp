#include "base/base64.h"

#include <openssl/evp.h>

#include <memory>

namespace finetune {

std::string to_base64(std::string_view bytes) {
  std::string text((4 * bytes.size() / 3) + 4, '\0');
  text.resize(EVP_EncodeBlock(reinterpret_cast<uint8_t*>(text.data()), reinterpret_cast<const uint8_t*>(bytes.data()),
                              static_cast<int>(bytes.size())));
  return text;
}

std::optional<std::string> from_base64(std::string_view text) {
  const std::unique_ptr<EVP_ENCODE_CTX, void (*)(EVP_ENCODE_CTX*)> context(EVP_ENCODE_CTX_new(), EVP_ENCODE_CTX_free);
  std::string bytes(text.size() + 3, '\0');
  auto* out = reinterpret_cast<uint8_t*>(bytes.data());
  const auto* in = reinterpret_cast<const uint8_t*>(text.data());
  int size = 0;
  int rest = 0;
  EVP_DecodeInit(context.get());
  if (EVP_DecodeUpdate(context.get(), out, &size, in, static_cast<int>(text.size())) < 0 ||
      EVP_DecodeFinal(context.get(), out + size, &rest) < 0)
    return std::nullopt;
  bytes.resize(size + rest);
  return bytes;
}

}  // namespace finetune

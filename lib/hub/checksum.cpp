#include "hub/checksum.h"

#include <fmt/ranges.h>
#include <openssl/evp.h>

#include <memory>
#include <vector>

#include "base/error.h"
#include "hub/names.h"

namespace finetune::hub {
namespace {

// Pages are given back as they are read, so that a shard never sits whole in memory.
std::string digest(const EVP_MD* kind, std::string_view prefix, std::string_view mapped) {
  constexpr size_t kBlock = 8 << 20;
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  ensure(context && EVP_DigestInit_ex(context.get(), kind, nullptr) == 1, "a digest starts");
  EVP_DigestUpdate(context.get(), prefix.data(), prefix.size());
  for (size_t at = 0; at < mapped.size(); at += kBlock) {
    const std::string_view block = mapped.substr(at, kBlock);
    EVP_DigestUpdate(context.get(), block.data(), block.size());
    MappedFile::release(block);
  }
  std::vector<unsigned char> result(EVP_MD_size(kind));
  EVP_DigestFinal_ex(context.get(), result.data(), nullptr);
  return fmt::format("{:02x}", fmt::join(result, ""));
}

}  // namespace

bool matches_etag(const fs::path& path, const std::string& etag) {
  const MappedFile file(path);
  if (is_hexadecimal(etag, 64)) return digest(EVP_sha256(), "", file.bytes()) == etag;
  if (!is_hexadecimal(etag, 40)) return true;
  const std::string git_header = fmt::format("blob {}{}", file.bytes().size(), '\0');
  return digest(EVP_sha1(), git_header, file.bytes()) == etag || digest(EVP_sha1(), "", file.bytes()) == etag;
}

}  // namespace finetune::hub

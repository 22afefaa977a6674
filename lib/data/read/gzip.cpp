#define ZLIB_CONST
#include <zlib.h>

#include <algorithm>
#include <array>
#include <memory>

#include "base/error.h"
#include "data/read/readers.h"

namespace finetune {

std::string gunzip(std::string_view bytes, const std::string& file, int64_t limit) {
  constexpr int kGzipHeader = 16;
  z_stream stream{};
  if (inflateInit2(&stream, kGzipHeader + MAX_WBITS) != Z_OK) throw std::bad_alloc();
  const std::unique_ptr<z_stream, int (*)(z_stream*)> closer(&stream, inflateEnd);
  std::string content;
  std::array<Bytef, 1 << 16> block{};
  while (true) {
    const size_t offered = std::min(bytes.size(), block.size());
    stream.next_in = reinterpret_cast<const Bytef*>(bytes.data());
    stream.avail_in = offered;
    stream.next_out = block.data();
    stream.avail_out = block.size();
    const int status = inflate(&stream, Z_NO_FLUSH);
    if (status != Z_OK && status != Z_STREAM_END) {
      throw InputError("{}: the gzip data is damaged ({}). Fetch the file again.", file,
                       stream.msg != nullptr ? stream.msg : "it ends early");
    }
    bytes.remove_prefix(offered - stream.avail_in);
    content.append(reinterpret_cast<const char*>(block.data()), block.size() - stream.avail_out);
    if (std::ssize(content) > limit) refuse_expansion(file, limit);
    if (status != Z_STREAM_END) continue;
    if (bytes.find_first_not_of('\0') == std::string_view::npos) return content;
    inflateReset(&stream);  // files joined with cat
  }
}

}  // namespace finetune

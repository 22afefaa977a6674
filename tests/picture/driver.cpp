// Lets the Python tests call lib/picture. `picture_driver FOLDER` answers each line of JSON on standard input with one.
// The picture is the file FOLDER/in, and the bytes of a result go to FOLDER/out.

#include <fstream>
#include <iostream>

#include "picture/processor.h"
#include "picture/resize.h"

namespace finetune {
namespace {

PictureSize size_in(const Json& pair) { return {pair.at(0), pair.at(1)}; }

Json describe(const View& view) { return {view.size.width, view.size.height, view.rows, view.columns}; }

Json write_pictures(const std::vector<Picture>& pictures, const fs::path& path) {
  std::ofstream file(path, std::ios::binary);
  Json sizes = Json::array();
  for (const Picture& picture : pictures) {
    file.write(reinterpret_cast<const char*>(picture.rgb.data()), std::ssize(picture.rgb));
    sizes.push_back({picture.size.width, picture.size.height});
  }
  return sizes;
}

Json describe(const PictureProcessor& processor, const Json& sizes) {
  Json result = {{"mark", processor.mark()},
                 {"plain", processor.mark_in_plain_text()},
                 {"placeholder", processor.placeholder()},
                 {"largest", describe(processor.largest_view())},
                 {"scale", processor.pixel_scale().scale},
                 {"shift", processor.pixel_scale().shift},
                 {"fingerprint", processor.fingerprint()}};
  for (const Json& size : sizes) {
    Json views;
    for (const View& view : processor.views(size_in(size))) views.push_back(describe(view));
    result["views"].push_back(views);
    result["texts"].push_back(processor.text(size_in(size)));
  }
  return result;
}

Json answer(const Json& request, const fs::path& folder) {
  const std::string call = request.at("call");
  const auto picture = [&] { return decode_picture(read_file(folder / "in")); };
  const fs::path out = folder / "out";
  if (call == "decode") return write_pictures({picture()}, out);
  if (call == "resize")
    return write_pictures({resized(picture(), size_in(request.at("size")), request.at("resample"))}, out);
  if (call == "thumbnail") {
    write_file(out, thumbnail(picture(), request.at("side")));
    return {};
  }
  const fs::path model = request.at("model").get<std::string>();
  const Json overrides = request.value("overrides", Json());
  if (call == "write_overrides") {
    write_processor_overrides(model, overrides);
    return {};
  }
  const auto processor = load_picture_processor(model, overrides);
  if (!processor) return {};
  if (call == "cut") return write_pictures(processor->cut(picture()), out);
  return describe(*processor, request.value("sizes", Json::array()));
}

}  // namespace
}  // namespace finetune

int main(int argc, char** argv) try {
  using finetune::Json;
  finetune::ensure(argc == 2, "a folder is given");
  for (std::string line; std::getline(std::cin, line);) {
    Json reply;
    try {
      reply["result"] = finetune::answer(Json::parse(line), argv[1]);
    } catch (const finetune::Error& error) {
      reply = {{"error", error.what()}, {"code", error.code()}};
    }
    std::cout << finetune::dump_json(reply) << '\n' << std::flush;
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

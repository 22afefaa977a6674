#include "vision/features.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <future>

#include "base/log.h"
#include "base/resources.h"
#include "base/sha256.h"
#include "data/lists.h"
#include "data/picture_cache.h"

namespace finetune {
namespace {

constexpr int kFeaturesVersion = 1;  // raise it with any change to what a tower or a processor computes
constexpr size_t kMostRecentBytes = 128 * kMiB;

int64_t feature_width(const ModelSetup& setup) { return setup.architecture.hidden + setup.deep_width(); }

int64_t feature_bytes(std::span<const View> views, const ModelSetup& setup) {
  int64_t tokens = 0;
  for (const View& view : views) tokens += view.tokens();
  return tokens * feature_width(setup) * static_cast<int64_t>(c10::elementSize(setup.dtype));
}

// The tower follows the decoder's choice of attention, which the self-check may have changed.
TowerKernels kernels_of(const ModelSetup& setup) {
  const auto is_fastest = [](const ops::AttentionSetup& each) {
    return each.method == ops::AttentionMethod::Flash || each.method == ops::AttentionMethod::Cpu;
  };
  return {setup.plain_kernels, std::ranges::none_of(setup.attention, is_fastest)};
}

}  // namespace

PictureLoad PictureLoad::of_views_up_to(const View& largest, const ModelSetup& setup) {
  return {.tower = tower_bytes(setup.architecture, largest, setup.target, setup.dtype, kernels_of(setup))};
}

PictureLoad PictureLoad::of(const Pictures& pictures, const PictureProcessor& processor, const ModelSetup& setup) {
  int64_t disk_bytes = 0;
  View largest;
  for (const auto& picture : pictures) {
    const std::vector<View> views = processor.views(picture->size);
    disk_bytes += feature_bytes(views, setup) + picture->cached_bytes();
    largest = std::ranges::max(largest, std::ranges::max(views, {}, &View::tokens), {}, &View::tokens);
  }
  return {std::ssize(pictures), disk_bytes, of_views_up_to(largest, setup).tower};
}

PictureFeatures::PictureFeatures(std::shared_ptr<const PictureSet> pictures, ModelSetup setup, WeightFiles files,
                                 at::Device device, int sharers)
    : pictures_(std::move(pictures)),
      setup_(std::move(setup)),
      files_(std::move(files)),
      device_(device),
      sharers_(sharers) {}

int64_t PictureFeatures::size_of(const KnownPicture& picture) const {
  return feature_bytes(pictures_->processor().views(picture.size), setup_);
}

fs::path PictureFeatures::file_of(const KnownPicture& picture) {
  if (recipe_.empty()) {
    recipe_ = fmt::format("{} {} {} {} {}", kFeaturesVersion, tower_fingerprint(setup_.architecture, files_),
                          pictures_->processor().fingerprint(), c10::toString(setup_.dtype), device_.is_cuda());
  }
  return picture_cache::path_of(sha256(recipe_ + picture.digest) + ".features");
}

Pictures PictureFeatures::find_missing(const Pictures& pictures) {
  const int64_t capacity = picture_cache::capacity(pictures_->cache_size());
  room_ = 0;
  if (capacity == 0) return pictures;
  Pictures missing =
      filtered(pictures, [&](const auto& one) { return picture_cache::touch(file_of(*one)) != size_of(*one); });
  int64_t wanted = 0;
  for (const auto& picture : missing) wanted += size_of(*picture);
  room_ = (capacity - picture_cache::shrink_to(capacity - wanted)) / sharers_;
  return missing;
}

void PictureFeatures::store(const Pictures& pictures) {
  if (pictures.empty()) return;
  ProgressBar progress("running the vision tower", std::ssize(pictures));
  int64_t stored = 0;
  compute(pictures, [&](const KnownPicture& picture, const std::string& features) {
    write_file(file_of(picture), features);
    progress.update(++stored);
  });
}

void PictureFeatures::leave_device() {
  tower_.reset();
  left_device_ = true;
}

// The models of one server share their tower.
const Tower& PictureFeatures::tower() {
  static std::map<std::string, std::weak_ptr<const Tower>> loaded;
  if (tower_) return *tower_;
  if (left_device_) log::warning("features have vanished from the cache, so the vision tower runs again, on the CPU.");
  const at::Device device = left_device_ ? at::kCPU : device_;
  const at::ScalarType dtype = left_device_ && device_.is_cuda() ? at::kFloat : setup_.dtype;
  auto& shared = loaded[fmt::format("{} {} {}", files_.folder().string(), device.str(), c10::toString(dtype))];
  tower_ = shared.lock();
  if (!tower_) shared = tower_ = load_tower(setup_.architecture, files_, device, dtype, kernels_of(setup_));
  return *tower_;
}

// While a GPU runs the tower on one group of pictures, the cores decode and cut the next. A CPU's cores are busy.
void PictureFeatures::compute(const Pictures& pictures,
                              const std::function<void(const KnownPicture&, std::string)>& done) {
  const PictureProcessor& processor = pictures_->processor();
  const auto group = static_cast<size_t>(std::max(usable_cores() / sharers_, 1));
  const auto start_cutting = [&](size_t first) {
    return std::async(device_.is_cuda() ? std::launch::async : std::launch::deferred, [&, first] {
      std::vector<std::vector<Picture>> cut(std::min(group, pictures.size() - std::min(first, pictures.size())));
      parallel_for(cut.size(), [&](size_t i) { cut[i] = processor.cut(pictures[first + i]->decode()); });
      return cut;
    });
  };
  auto next = start_cutting(0);
  for (size_t index = 0; index < pictures.size();) {
    const std::vector<std::vector<Picture>> cut = next.get();
    next = start_cutting(index + group);
    for (const std::vector<Picture>& views : cut) {
      const KnownPicture& picture = *pictures[index++];
      done(picture, run_tower(picture, views));
    }
  }
}

// One request's picture must not stop a server. Its features become NaN, which fails that request alone.
std::string PictureFeatures::run_tower(const KnownPicture& picture, const std::vector<Picture>& views) try {
  std::string bytes;
  for (const Picture& view : views) {
    const at::Tensor features =
        tower().features(view, pictures_->processor().pixel_scale()).to(setup_.dtype).cpu().contiguous();
    bytes.append(static_cast<const char*>(features.data_ptr()), features.nbytes());
  }
  ensure(std::ssize(bytes) == size_of(picture), "the tower gives a feature for each of a picture's tokens");
  return bytes;
} catch (const Error& error) {
  if (!pictures_->takes_only_requests()) throw;
  log::warning("a request's picture has no features: {}", error.what());
  return std::string(size_of(picture), '\xFF');
}

PictureFeatures::Bytes PictureFeatures::find(const KnownPicture& picture) {
  for (const auto& [digest, features] : recent_) {
    if (digest == picture.digest) return {features, features->data()};
  }
  if (pictures_->takes_only_requests()) return nullptr;
  if (!room_) find_missing(pictures_->all());
  try {
    const auto file = std::make_shared<const MappedFile>(file_of(picture));
    const std::span<const char> bytes(file->bytes());
    return std::ssize(bytes) == size_of(picture) ? Bytes(file, bytes.data()) : nullptr;
  } catch (const Error&) {
    return nullptr;
  }
}

PictureFeatures::Bytes PictureFeatures::keep(const KnownPicture& picture, std::string features) {
  const auto bytes = std::make_shared<const std::string>(std::move(features));
  if (room_ >= std::ssize(*bytes)) {
    try {
      write_file(file_of(picture), *bytes);
      room_ = room_.value_or(0) - std::ssize(*bytes);
      return {bytes, bytes->data()};
    } catch (const MachineError& error) {
      log::note("no more features are cached: {}", error.what());
      room_ = 0;
    }
  }
  recent_.emplace_front(picture.digest, bytes);
  size_t total = 0;
  recent_.remove_if([&](const auto& entry) { return (total += entry.second->size()) > kMostRecentBytes; });
  return {bytes, bytes->data()};
}

void PictureFeatures::read(std::span<const ViewTokens> views, const Receiver& receive) {
  Pictures missing;
  std::map<std::shared_ptr<const KnownPicture>, std::vector<ViewTokens>> by_picture;
  for (const ViewTokens& view : views) by_picture[pictures_->find(view.key)].push_back(view);
  const auto deliver = [&](const KnownPicture& picture, const Bytes& bytes) {
    const std::vector<View> all = pictures_->processor().views(picture.size);
    for (const ViewTokens& view : by_picture.at(pictures_->find(picture.first_key()))) {
      const int64_t offset = feature_bytes(std::span(all).first(view.key - picture.first_key()), setup_);
      receive(view, at::from_blob(const_cast<char*>(bytes.get()) + offset, {view.count, feature_width(setup_)},
                                  setup_.dtype));
    }
  };
  for (const auto& [picture, own] : by_picture) {
    const Bytes bytes = find(*picture);
    bytes ? deliver(*picture, bytes) : missing.push_back(picture);
  }
  compute(missing, [&](const KnownPicture& picture, std::string features) {
    deliver(picture, keep(picture, std::move(features)));
  });
}

}  // namespace finetune

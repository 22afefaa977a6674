#pragma once

#include <list>

#include "data/pictures.h"
#include "vision/tower.h"
#include "weights/model_setup.h"

namespace finetune {

// What a run's pictures ask of the device and of the disk.
struct PictureLoad {
  int64_t count = 0;
  int64_t disk_bytes = 0;
  TowerBytes tower;
  // The tower stays on the device beside the decoder. Otherwise it has stored all the features before the decoder
  // loads.
  bool tower_stays = true;

  static PictureLoad of(const Pictures& pictures, const PictureProcessor& processor, const ModelSetup& setup);
  static PictureLoad of_views_up_to(const View& largest, const ModelSetup& setup);
};

// Pictures' features. The tower is loaded only for a picture whose features are not in the cache on disk.
// A request's features never reach the disk: the latest few stay in memory, like any for which the disk has no room.
class PictureFeatures {
 public:
  // `features` is on the host, and as Tower::features gives it.
  using Receiver = std::function<void(const ViewTokens& view, const at::Tensor& features)>;

  // `sharers` is how many processes fill this machine's cache together.
  PictureFeatures(std::shared_ptr<const PictureSet> pictures, ModelSetup setup, WeightFiles files, at::Device device,
                  int sharers);

  // The pictures that the cache lacks. Protects the others from eviction, and makes room for these.
  Pictures find_missing(const Pictures& pictures);
  void store(const Pictures& pictures);
  // Frees the tower. Features that vanish from the cache afterwards are computed on the CPU, which saves the run.
  void leave_device();

  void read(std::span<const ViewTokens> views, const Receiver& receive);

 private:
  using Bytes = std::shared_ptr<const char>;  // of all of a picture's views, in order

  int64_t size_of(const KnownPicture& picture) const;
  fs::path file_of(const KnownPicture& picture);
  Bytes find(const KnownPicture& picture);
  Bytes keep(const KnownPicture& picture, std::string features);
  void compute(const Pictures& pictures, const std::function<void(const KnownPicture&, std::string)>& done);
  std::string run_tower(const KnownPicture& picture, const std::vector<Picture>& views);
  const Tower& tower();

  std::shared_ptr<const PictureSet> pictures_;
  ModelSetup setup_;
  WeightFiles files_;
  at::Device device_;
  int sharers_;
  bool left_device_ = false;
  std::shared_ptr<const Tower> tower_;
  std::string recipe_;           // all that the features depend on, besides the picture
  std::optional<int64_t> room_;  // on the disk, for this process
  std::list<std::pair<std::string, std::shared_ptr<const std::string>>> recent_;  // by digest, the latest first
};

}  // namespace finetune

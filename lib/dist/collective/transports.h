#pragma once

#include "dist/collective/group.h"

// The groups behind join_group, which checks the arguments for them. `name` is the group's own part of the store.
namespace finetune {

std::unique_ptr<Group> make_store_group(const World& world, const std::string& name);

// `host` carries what is not a tensor.
std::unique_ptr<Group> make_nccl_group(const World& world, const std::string& name, at::Device device,
                                       std::unique_ptr<Group> host);

}  // namespace finetune

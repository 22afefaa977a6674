#include "arch/family.h"

namespace finetune::families {

// SmolVLM2, whose model is Idefics3's under another name.
Family smolvlm() { return idefics3(); }

}  // namespace finetune::families

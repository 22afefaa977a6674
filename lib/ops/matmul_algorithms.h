#pragma once

#include <map>
#include <set>

#include "ops/cublaslt.h"

namespace finetune::ops {

// Which of cuBLASLt's algorithms each matmul runs with.
//
// A pass may have any number of tokens, and a query takes longer than a small matmul. So matmuls that differ only in
// their tokens, within a power of two, are one kind, with the algorithms suggested for its largest. The choice then
// does not depend on what ran before.
struct MatmulAlgorithms {
  using Kind = std::array<int64_t, 21>;

  static MatmulAlgorithms& of_process();
  static Kind kind_of(const cublaslt::Matmul& matmul);

  // The kind's, with the one to use first.
  std::vector<cublaslt::Algorithm>& candidates(const cublaslt::Matmul& matmul);
  // False, with nothing done, if no algorithm suits.
  bool run(const cublaslt::Matmul& matmul, void* workspace, kernels::Stream stream);

  std::map<Kind, std::vector<cublaslt::Algorithm>> by_kind;
  std::set<int> banned;  // ids that have given a wrong result on this card, and are not trusted with any matmul
};

}  // namespace finetune::ops

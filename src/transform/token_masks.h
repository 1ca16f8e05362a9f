#pragma once

#include <map>

#include "ir/rewrite.h"
#include "transform/needed_tokens.h"

namespace onnxtrain {

// Writes the nodes that tell, from a batch's data, which tokens are in each set.
class TokenMasks {
 public:
  // `copy` must already have the readers' masks and the biases.
  TokenMasks(const std::vector<Sequence>& sequences, GraphCopy& copy)
      : sequences_(sequences), copy_(copy) {}

  // A boolean for each token. At least one is true, since a named axis is never empty.
  Value of(TokenSet set);

 private:
  Value read_by(const TokenReader& reader, Dim count);
  Value needed_output(const TokenReader& reader);

  const std::vector<Sequence>& sequences_;
  GraphCopy& copy_;
  std::map<std::pair<int, bool>, Value> known_;
};

}  // namespace onnxtrain

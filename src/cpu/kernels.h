#pragma once

#include "base/thread_pool.h"
#include "runtime/backend.h"

namespace onnxtrain::cpu {

class Stage;

// A tuned kernel. Where there is none, a primitive runs its plain loop and a composite is
// decomposed.
struct KernelRule {
  const Op& (*op)();
  Kernel (*prepare)(const Signature& signature, ThreadPool& pool);
  // Whether it serves every element type. Otherwise its first input must be float32.
  bool any_dtype = false;
  // How many leading inputs may have any strides.
  int strided_inputs = 0;
  bool (*may_overwrite)(const Node& node, int output, int input) = nullptr;
  // For a kernel that can be part of a pipeline.
  Streaming (*streaming)(const Node& node) = nullptr;
  std::shared_ptr<const Stage> (*make_stage)(const Signature& signature) = nullptr;
  // Which of its float32 arrays may be held in 16 bits instead.
  bool (*reads_16_bits)(const Node& node, int input) = nullptr;
  bool (*writes_16_bits)(const Node& node, int output) = nullptr;
};

// Adds rules to the back end's table. Call it to initialise a constant at namespace scope.
bool add_kernels(std::initializer_list<KernelRule> rules);

// The rule that serves a node, or null.
const KernelRule* rule_for(const Node& node);

// For `KernelRule::op`. Ops in other files may not exist yet when a rule is added.
#define ONNXTRAIN_FOR_OP(name) []() -> const Op& { return ops::name; }

}  // namespace onnxtrain::cpu

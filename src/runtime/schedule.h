#pragma once

#include <memory>
#include <vector>

#include "ir/graph.h"
#include "ir/target.h"

namespace onnxtrain {

// What is known of a graph's run before the sizes are: the order of its kernels, which values
// share storage, and when each store is needed. A plan adds the numbers.
struct Schedule {
  // Memory that holds a value, the views of it and the values that overwrite it.
  struct Store {
    enum class Kind : uint8_t { kArena, kCaller, kGraph };
    Kind kind = Kind::kArena;
    Value first;        // Gives its size, or its input or constant.
    int last_use = -1;  // The id of the last node that needs it.
  };

  Schedule(std::unique_ptr<const Graph> scheduled, const Target& target);

  std::unique_ptr<const Graph> graph;
  std::vector<Store> stores;
  std::vector<int> store_of;  // By value id.
  // The updates whose value could not be computed straight into their state.
  std::vector<Update> copied_updates;
};

}  // namespace onnxtrain

#pragma once

#include <limits>
#include <memory>
#include <vector>

#include "ir/graph.h"
#include "ir/target.h"

// What a fused step keeps for its backward pass, and how to compute that again instead. Times are
// node ids, and sizes are the traced ones.
namespace onnxtrain {

int64_t traced_bytes(Value value);

// An estimate of a kernel's time, in floating-point operations.
double work_of(const Node& node);

// For each node, the id of the first in its pipeline, or else its own. See `form_pipelines`.
std::vector<int> pipeline_leaders(const Graph& graph, const Target& target);

// For each node, whether the backward pass computes it again.
using Recomputed = std::vector<bool>;

struct SavedValues {
  static constexpr int kNever = std::numeric_limits<int>::max();

  // When a value is read, also through views. Results are read at the end.
  struct Life {
    int last_forward = 0;
    int first_later = kNever;
    int last = 0;
    bool stays = false;          // The commit or the caller reads it.
    bool is_read_whole = false;  // After the forward pass, outside a pipeline.
  };

  // A forward node whose outputs need not be kept.
  struct Droppable {
    const Node* node = nullptr;
    int64_t bytes = 0;
    int last_forward = 0;
    int first_later = kNever;
    int last = 0;
    // It is so cheap that each pipeline makes its own, a few pixels at a time.
    bool streams = false;
    std::vector<int> recipe{};  // The nodes to run, in order and ending with this one,
    Values sources{};           // and what they read.
    double work = 0;
  };

  SavedValues(const Graph& step, const Target& target);

  bool is_saved(Value value) const;
  // Null unless the node is droppable.
  const Droppable* find(const Node& node) const;

  // The step, with each of these droppable nodes run again just before it is first needed.
  std::unique_ptr<Graph> recompute(const Recomputed& recomputed) const;

  const Graph& graph;
  std::vector<int> leaders;
  std::vector<Life> lives;  // By value id.
  std::vector<Droppable> droppable;

 private:
  void trace_lives(const Target& target);
  std::optional<Droppable> as_droppable(const Node& node, const Target& target) const;
};

}  // namespace onnxtrain

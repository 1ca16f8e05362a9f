#include <algorithm>
#include <utility>

#include "ir/rewrite.h"
#include "ops/fused.h"
#include "ops/random.h"
#include "ops/reduce.h"
#include "transform/outline.h"
#include "transform/passes.h"

// Nodes are visited in order. A group stays open, and can grow, until something outside it reads
// one of its values; it is emitted just before that reader. Two open groups cannot depend on each
// other, so merging them never makes a cycle.
namespace onnxtrain {
namespace {

// Bounds the blocks that a kernel keeps in its cache.
constexpr size_t kMostMembers = 48;

constexpr int kNoGroup = -1;

bool is_row_sum(const Node& node) {
  return ops::sums_rows(node) && node.types[0].dtype == DType::kFloat32;
}

bool is_fusable(const Node& node) {
  return node.op->element_loop != nullptr || node.op == &ops::kUniform || is_row_sum(node);
}

struct Group {
  std::vector<const Node*> members;  // Empty once emitted or merged away.
  Dims shape;
  const Dims* sum_shape = nullptr;  // The one shape of all its sums.

  static Group of(const Node& node) {
    if (is_row_sum(node)) return {{&node}, node.inputs[0].shape(), &node.types[0].shape};
    return {{&node}, node.types[0].shape};
  }

  bool can_join(const Group& other) const {
    return !other.members.empty() && identical(shape, other.shape) &&
           members.size() + other.members.size() <= kMostMembers &&
           (sum_shape == nullptr || other.sum_shape == nullptr ||
            identical(*sum_shape, *other.sum_shape));
  }
};

class Fuser {
 public:
  explicit Fuser(const Graph& graph)
      : graph_(graph),
        copy_(graph),
        uses_(use_counts(graph)),
        group_of_(graph.nodes().size(), kNoGroup),
        last_reader_(graph.value_count(), nullptr) {}

  std::unique_ptr<Graph> run() {
    const std::vector<bool> live = live_nodes(graph_, graph_.results());
    for (const Node& node : graph_.nodes()) {
      if (!live[node.id] || node.op == &kInput) continue;
      if (!is_leaf(node) && node.phase != copy_.graph().phase) emit_all();
      if (is_fusable(node)) {
        add(node);
      } else {
        keep(node);
      }
    }
    emit_all();
    return copy_.finish();
  }

 private:
  void keep(const Node& node) {
    for (const Value input : node.inputs) emit(group_of_[input.node().id]);
    copy_.keep(node);
  }

  void add(const Node& node) {
    Group group = Group::of(node);
    for (const Value input : node.inputs) {
      if (is_row_sum(input.node()) || !identical(input.shape(), group.shape)) {
        emit(group_of_[input.node().id]);
      }
    }
    for (const Value input : node.inputs) {
      if (!absorb(group, group_of_[input.node().id])) emit(group_of_[input.node().id]);
    }
    // Groups that read the same array share the sweep over it.
    for (const Value input : node.inputs) {
      if (!identical(input.shape(), group.shape)) continue;
      const Node* sibling = std::exchange(last_reader_[input.id()], &node);
      if (sibling != nullptr) absorb(group, group_of_[sibling->id]);
    }
    copy_.stand_in_for(node);
    for (const Node* member : group.members)
      group_of_[member->id] = static_cast<int>(groups_.size());
    groups_.push_back(std::move(group));
  }

  bool absorb(Group& group, int other_id) {
    if (other_id == kNoGroup || !group.can_join(groups_[other_id])) return false;
    Group other = std::exchange(groups_[other_id], {});
    group.members.insert(group.members.end(), other.members.begin(), other.members.end());
    if (other.sum_shape != nullptr) group.sum_shape = other.sum_shape;
    return true;
  }

  void emit_all() {
    for (; first_open_ < std::ssize(groups_); ++first_open_) emit(first_open_);
  }

  void emit(int id) {
    if (id == kNoGroup || groups_[id].members.empty()) return;
    Group group = std::exchange(groups_[id], {});
    std::ranges::sort(group.members, {}, &Node::id);
    outline(copy_, group.members, uses_, ops::kFused, group.shape);
  }

  const Graph& graph_;
  GraphCopy copy_;
  std::vector<int> uses_;
  std::vector<Group> groups_;
  std::vector<int> group_of_;
  std::vector<const Node*> last_reader_;
  int first_open_ = 0;
};

}  // namespace

std::unique_ptr<Graph> fuse(const Graph& graph) { return Fuser(graph).run(); }

}  // namespace onnxtrain

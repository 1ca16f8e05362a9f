#include "transform/recompute_levels.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "ir/op.h"

namespace onnxtrain {
namespace {

using Droppable = SavedValues::Droppable;

// The bytes in use while each node runs.
class Usage {
 public:
  explicit Usage(std::vector<int64_t> bytes) : bytes_(std::move(bytes)) {}

  void add(int begin, int end, int64_t bytes) {
    for (int time = begin; time < end; ++time) bytes_[time] += bytes;
  }
  int64_t peak(int begin, int end) const {
    return begin < end ? *std::max_element(bytes_.begin() + begin, bytes_.begin() + end) : 0;
  }
  int64_t peak() const { return std::ranges::max(bytes_); }

 private:
  std::vector<int64_t> bytes_;
};

Usage usage_of(const SavedValues& saved, const Target& target) {
  std::vector<int64_t> changes(saved.graph.nodes().size() + 1);
  for (const Node& node : saved.graph.nodes()) {
    if (is_leaf(node) || node.op->view != nullptr || node.phase == Phase::kCommit) continue;
    for (const Value value : node.outputs()) {
      const Node& reader = saved.graph.nodes()[saved.lives[value.id()].last];
      // What only passes through a pipeline is never whole.
      if (saved.leaders[reader.id] == saved.leaders[node.id]) continue;
      const bool is_alone = saved.leaders[reader.id] == reader.id;
      const auto input = std::ranges::find(reader.inputs, value);
      const bool is_overwritten =
          is_alone && input != reader.inputs.end() &&
          target.may_overwrite(reader, 0, static_cast<int>(input - reader.inputs.begin()));
      changes[saved.leaders[node.id]] += traced_bytes(value);
      changes[reader.id + (is_overwritten ? 0 : 1)] -= traced_bytes(value);
    }
  }
  std::partial_sum(changes.begin(), changes.end(), changes.begin());
  return Usage(std::move(changes));
}

// When a dropped node takes memory again, if it is first needed at `time`.
int back_at(const Droppable& dropped, int time) {
  return dropped.streams ? dropped.last + 1 : time;
}

// Follows the memory in use as nodes are dropped one by one.
class Dropper {
 public:
  Dropper(const SavedValues& saved, const Target& target)
      : saved_(saved),
        recomputed_(saved.graph.nodes().size()),
        usage_(usage_of(saved, target)),
        floor_(usage_),
        needed_at_(recomputed_.size(), SavedValues::kNever) {
    for (const SavedValues::Life& life : saved.lives) last_read_.push_back(life.last);
    for (const Droppable& each : saved.droppable) {
      needed_at_[each.node->id] = each.first_later;
      floor_.add(each.last_forward + 1, back_at(each, each.first_later), -each.bytes);
    }
  }

  const Recomputed& recomputed() const { return recomputed_; }
  int64_t peak() const { return usage_.peak(); }
  int64_t floor() const { return floor_.peak(); }

  void drop(const Droppable& dropped) { commit(dropped, effect_of(dropped)); }

  // Drops the node if that helps to stay within `goal`, and does not put the goal out of reach.
  void consider(const Droppable& candidate, int64_t goal) {
    const int begin = candidate.last_forward + 1;
    if (recomputed_[candidate.node->id] ||
        usage_.peak(begin, back_at(candidate, needed_at_[candidate.node->id])) <= goal) {
      return;
    }
    const Effect effect = effect_of(candidate);
    int64_t highest = 0;
    for (const Rise& rise : effect.rises) floor_.add(rise.begin, rise.end, rise.bytes);
    for (const Rise& rise : effect.rises)
      highest = std::max(highest, floor_.peak(rise.begin, rise.end));
    for (const Rise& rise : effect.rises) floor_.add(rise.begin, rise.end, -rise.bytes);
    if (highest <= goal) return commit(candidate, effect);
    floor_.add(begin, back_at(candidate, candidate.first_later), candidate.bytes);
  }

 private:
  struct Rise {
    int begin, end;
    int64_t bytes;
  };
  // What a node's sources must do for it: come back sooner, or stay longer.
  struct Effect {
    int time, until;
    std::vector<Rise> rises{};
    std::vector<int> sooner{};  // Node ids.
    Values longer{};
  };

  Effect effect_of(const Droppable& dropped) const {
    const int time = needed_at_[dropped.node->id];
    Effect effect{time, dropped.streams ? dropped.last : time};
    for (Values pending = dropped.sources; !pending.empty();) {
      const Value source = pending.back();
      pending.pop_back();
      const int last = last_read_[source.id()];
      if (last < effect.until && std::ranges::count(effect.longer, source) == 0) {
        effect.longer.push_back(source);
        effect.rises.push_back({last + 1, effect.until + 1, traced_bytes(source)});
      }
      const int id = source.node().id;
      const Droppable* own = saved_.find(source.node());
      if (own == nullptr || needed_at_[id] <= effect.time ||
          std::ranges::count(effect.sooner, id) > 0) {
        continue;
      }
      effect.sooner.push_back(id);
      if (!recomputed_[id]) continue;
      if (!own->streams) effect.rises.push_back({effect.time, needed_at_[id], own->bytes});
      pending.insert(pending.end(), own->sources.begin(), own->sources.end());
    }
    return effect;
  }

  void commit(const Droppable& dropped, const Effect& effect) {
    recomputed_[dropped.node->id] = true;
    usage_.add(dropped.last_forward + 1, back_at(dropped, effect.time), -dropped.bytes);
    floor_.add(back_at(dropped, effect.time), dropped.first_later, dropped.bytes);
    for (const Rise& rise : effect.rises) {
      usage_.add(rise.begin, rise.end, rise.bytes);
      floor_.add(rise.begin, rise.end, rise.bytes);
    }
    for (const int id : effect.sooner) needed_at_[id] = effect.time;
    for (const Value value : effect.longer) last_read_[value.id()] = effect.until;
  }

  const SavedValues& saved_;
  Recomputed recomputed_;
  Usage usage_;
  Usage floor_;  // As if all that is still undecided could be dropped for nothing.
  std::vector<int> needed_at_, last_read_;
};

}  // namespace

std::vector<Recomputed> recompute_levels(const SavedValues& saved, const Recomputed& given,
                                         const Target& target) {
  Dropper start(saved, target);
  std::multimap<double, const Droppable*> by_price;
  for (const Droppable& each : saved.droppable) {
    if (given[each.node->id]) start.drop(each);
    by_price.emplace(each.work / static_cast<double>(each.bytes), &each);
  }
  std::vector<Recomputed> levels;
  int64_t lowest = start.peak();
  // The goals close in on a little under the floor, which is only an estimate.
  const int64_t floor = start.floor();
  for (int64_t above = (lowest - floor * 7 / 8) * 7 / 8; above > std::max<int64_t>(floor / 16, 1);
       above = above * 7 / 8) {
    const int64_t goal = floor * 7 / 8 + above;
    Dropper dropper = start;
    for (const auto& [price, candidate] : by_price) dropper.consider(*candidate, goal);
    if (dropper.peak() >= lowest) continue;
    lowest = dropper.peak();
    levels.push_back(dropper.recomputed());
  }
  return levels;
}

}  // namespace onnxtrain

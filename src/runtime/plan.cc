#include "runtime/plan.h"

#include <algorithm>

#include "base/error.h"
#include "base/thread_pool.h"
#include "runtime/arena_layout.h"
#include "runtime/pack_blocks.h"

namespace onnxtrain {

std::span<std::byte> Arena::reserve(int64_t bytes) {
  if (bytes > size_ || !memory_) {
    memory_.reset();
    size_ = 0;
    memory_ = backend_.allocate(bytes);
    size_ = bytes;
  }
  return {memory_.get(), static_cast<size_t>(size_)};
}

class Plan::Builder {
 public:
  Builder(Plan& plan, const Binding& binding)
      : plan_(plan),
        schedule_(*plan.schedule_),
        graph_(*schedule_.graph),
        binding_(binding),
        layouts_(graph_.value_count()),
        places_(graph_.value_count()),
        stores_(schedule_.stores.size()) {}

  void run(int64_t wanted_bytes) {
    if (wanted_bytes < std::numeric_limits<int64_t>::max()) most_common_scratch_ /= 8;
    plan_.bases_.resize(1 + graph_.inputs().size());
    for (const Node& node : graph_.nodes()) {
      if (node.op->view != nullptr) {
        add_view(node);
      } else {
        for (const Value output : node.outputs()) add_stored(output);
        if (!is_leaf(node)) add_step(node);
      }
      for (const Value input : node.inputs) release_if_dead(input, node);
      for (const Value output : node.outputs()) release_if_dead(output, node);
    }
    int64_t peak = arena_.peak();
    if (peak + scratch_bytes_ > wanted_bytes) peak = pack(peak);
    add_results(peak);
  }

 private:
  struct PlacedStore {
    Place place;
    int64_t bytes = -1;  // Negative unless it holds arena memory now.
  };

  const Signature& signature_of(const Node& node) {
    signature_.node = &node;
    signature_.binding = &binding_;
    signature_.dims = binding_(node.attrs.dims);
    signature_.inputs.resize(node.inputs.size());
    for (size_t i = 0; i < node.inputs.size(); ++i)
      signature_.inputs[i] = layouts_[node.inputs[i].id()];
    const auto first = layouts_.begin() + node.first_value;
    signature_.outputs.assign(first, first + std::ssize(node.types));
    return signature_;
  }

  void add_view(const Node& node) {
    Layout& layout = layouts_[node.first_value];
    layout = {node.types[0].dtype, binding_(node.types[0].shape)};
    View view = node.op->view(signature_of(node));
    layout.strides = std::move(view.strides);
    Place& place = places_[node.first_value] = places_[node.inputs[0].id()];
    place.offset += view.offset * static_cast<int64_t>(size_of(layout.dtype));
  }

  void add_stored(Value value) {
    const Layout& layout = layouts_[value.id()] =
        Layout::dense(value.dtype(), binding_(value.shape()));
    const int id = schedule_.store_of[value.id()];
    if (schedule_.stores[id].first == value) {
      const Attrs& attrs = value.node().attrs;
      if (value.is(kInput)) {
        stores_[id] = {{1 + static_cast<int>(attrs.ints[0]), 0}};
      } else if (value.is(kConstant)) {
        stores_[id] = {{static_cast<int>(plan_.bases_.size()), 0}};
        plan_.bases_.push_back(attrs.tensor.data());
      } else {
        stores_[id] = {take(layout.byte_size(), value.node().id, schedule_.stores[id].last_use),
                       layout.byte_size()};
      }
    }
    places_[value.id()] = stores_[id].place;
  }

  void add_step(const Node& node) {
    const Signature& signature = signature_of(node);
    if (std::ranges::all_of(signature.outputs, [](const Layout& y) { return y.size() == 0; }))
      return;
    plan_.steps_.push_back({plan_.backend_.prepare(signature), &node, plan_.places_.size()});
    place_scratch(plan_.steps_.back());
    if (node.phase != Phase::kCommit) plan_.compute_steps_ = plan_.steps_.size();
    for (const Value input : node.inputs) plan_.places_.push_back(places_[input.id()]);
    for (const Value output : node.outputs()) plan_.places_.push_back(places_[output.id()]);
  }

  // Small scratch is the same memory for every kernel, and so stays in the cache. Large scratch
  // takes any gap.
  void place_scratch(Step& step) {
    const int64_t bytes = step.kernel.scratch_bytes;
    if (bytes <= most_common_scratch_) {
      scratch_bytes_ = std::max(scratch_bytes_, bytes);
      return;
    }
    const Place place = take(bytes, step.node->id, step.node->id);
    step.scratch_offset = place.offset;
    large_scratch_.emplace_back(plan_.steps_.size() - 1, place.block);
    arena_.give_back(step.scratch_offset, bytes);
  }

  Place take(int64_t bytes, int first, int last) {
    last = std::min(last, graph_.nodes().back().id);
    blocks_.push_back({arena_.take(bytes), bytes, first, last});
    return {0, blocks_.back().offset, static_cast<int>(blocks_.size()) - 1};
  }

  int64_t pack(int64_t peak) {
    std::vector<ArenaBlock> packed = blocks_;
    const int64_t packed_peak = pack_blocks(packed);
    if (packed_peak >= peak) return peak;
    for (std::vector<Place>* places : {&places_, &plan_.places_}) {
      for (Place& place : *places) {
        if (place.block >= 0)
          place.offset += packed[place.block].offset - blocks_[place.block].offset;
      }
    }
    for (const auto& [step, block] : large_scratch_)
      plan_.steps_[step].scratch_offset = packed[block].offset;
    return packed_peak;
  }

  void release_if_dead(Value value, const Node& node) {
    const int id = schedule_.store_of[value.id()];
    PlacedStore& store = stores_[id];
    if (store.bytes >= 0 && schedule_.stores[id].last_use == node.id) {
      arena_.give_back(store.place.offset, std::exchange(store.bytes, -1));
    }
  }

  void add_results(int64_t peak) {
    for (const Value output : graph_.outputs) {
      plan_.outputs_.push_back({layouts_[output.id()], places_[output.id()]});
    }
    for (const auto& [state, value] : schedule_.copied_updates) {
      plan_.copies_.push_back(
          {places_[value.id()], places_[state.id()], layouts_[state.id()].byte_size()});
    }
    if (graph_.commit_flag) plan_.commit_flag_ = places_[graph_.commit_flag.id()];
    plan_.arguments_.resize(plan_.places_.size());
    for (Step& step : plan_.steps_) {
      if (step.scratch_offset < 0) step.scratch_offset = peak;
    }
    plan_.arena_bytes_ = peak + scratch_bytes_;
  }

  Plan& plan_;
  const Schedule& schedule_;
  const Graph& graph_;
  const Binding& binding_;
  std::vector<Layout> layouts_;
  std::vector<Place> places_;
  std::vector<PlacedStore> stores_;
  ArenaLayout arena_;
  std::vector<ArenaBlock> blocks_;
  std::vector<std::pair<size_t, int>> large_scratch_;  // A step and its block.
  int64_t scratch_bytes_ = 0;
  int64_t most_common_scratch_ = 2 << 20;  // Less where memory is short.
  Signature signature_;  // Reused from node to node, which spares most allocations.
};

Plan::Plan(std::shared_ptr<const Schedule> schedule, const Binding& binding, Backend& backend,
           int64_t wanted_bytes)
    : schedule_(std::move(schedule)), binding_(binding), backend_(backend) {
  Builder(*this, binding).run(wanted_bytes);
}

void Plan::run(std::span<void* const> inputs, Arena& arena, KernelObserver* observer) {
  bases_[0] = arena.reserve(arena_bytes_).data();
  for (size_t i = 0; i < inputs.size(); ++i) bases_[1 + i] = static_cast<std::byte*>(inputs[i]);
  for (size_t i = 0; i < places_.size(); ++i) arguments_[i] = address(places_[i]);

  const FlushDenormals flush;
  Times times;
  if (observer != nullptr) times.push_back(KernelObserver::Clock::now());
  run_steps(0, compute_steps_, observer != nullptr ? &times : nullptr);
  committed_ = !commit_flag_ || *static_cast<const bool*>(address(*commit_flag_));
  if (!committed_) return;
  run_steps(compute_steps_, steps_.size(), observer != nullptr ? &times : nullptr);
  for (const Copy& copy : copies_) backend_.copy(address(copy.from), address(copy.to), copy.bytes);
  if (observer != nullptr) report(times, *observer);
}

void Plan::run_steps(size_t begin, size_t end, Times* times) {
  for (const Step& step : std::span(steps_).subspan(begin, end - begin)) {
    void* const* inputs = arguments_.data() + step.first_argument;
    try {
      step.kernel.run({inputs, inputs + step.node->inputs.size()}, bases_[0] + step.scratch_offset);
    } catch (const Error& error) {
      if (!step.node->origin) throw;
      fail("{}: {}", *step.node->origin, error.what());
    }
    if (times != nullptr) times->push_back(KernelObserver::Clock::now());
  }
}

// After the run, so that the observer does not disturb the caches or let the threads fall asleep.
void Plan::report(const Times& times, KernelObserver& observer) const {
  observer.begin_run();
  for (size_t i = 0; i < steps_.size(); ++i) {
    const Node& node = *steps_[i].node;
    Signature signature = dense_signature(node, binding_);
    for (size_t j = 0; j < node.inputs.size(); ++j) {
      const Value input = node.inputs[j];
      if (!input.node().op->view || input.node().op->keeps_order) continue;
      signature.inputs[j].strides =
          input.node().op->view(dense_signature(input.node(), binding_)).strides;
    }
    observer.record(signature, times[i], times[i + 1]);
  }
}

Tensor Plan::output(size_t index) const {
  const Layout& layout = outputs_[index].layout;
  return Tensor::view(layout.dtype, layout.shape, output_data(index));
}

}  // namespace onnxtrain

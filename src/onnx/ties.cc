#include "onnx/ties.h"

#include <algorithm>

#include "base/shape.h"
#include "onnx/contents.h"
#include "onnx/provenance.h"

namespace onnxtrain {
namespace {

using Layout = Weight::Source::Layout;

bool same_values(const Tensor& a, const Tensor& b) {
  return a.dtype() == b.dtype() && a.shape() == b.shape() &&
         std::ranges::equal(a.bytes(), b.bytes());
}

bool is_transposed(const Weight& weight) {
  return !weight.sources.empty() && weight.sources[0].layout == Layout::kTransposed;
}

// Whether the exporter made it, so that it may be a copy.
bool is_derived(const Weight& weight) { return weight.familiar_name() != weight.name; }

class TieFinder {
 public:
  TieFinder(const Model& model, const Links& links)
      : model_(model), links_(links), provenance_(model) {}

  // Equal values alone are no tie, since cloned layers start equal.
  bool try_to_tie(Weight& weight, const Weight& copy) const {
    const Tensor& original = model_.initializers.at(weight.name);
    const Tensor& copied = model_.initializers.at(copy.name);
    if (original.size() != copied.size()) return false;
    if (is_same_parameter(weight, copy)) {
      const bool flipped = is_transposed(weight) != is_transposed(copy);
      if (flipped ? !is_transpose(copied, original) : !same_values(copied, original)) return false;
      weight.ties.push_back({copy.name, flipped ? Shape{1, 0} : axis_range(0, original.rank())});
      return true;
    }
    if (!may_be_tied_head(weight, copy) || !is_transpose(copied, original) || is_uniform(original))
      return false;
    weight.ties.push_back({copy.name, {1, 0}});
    if (is_transposed(copy)) weight.sources.push_back({copy.sources[0].names});
    return true;
  }

 private:
  bool is_same_parameter(const Weight& weight, const Weight& copy) const {
    if (!is_derived(copy)) return false;
    return provenance_.from_dynamo() ? copy.familiar_name() == weight.familiar_name()
                                     : repeats(copy.familiar_name(), weight.familiar_name());
  }

  // Where no metadata tells, a projection by an embedding's exact transpose is that embedding.
  bool may_be_tied_head(const Weight& weight, const Weight& copy) const {
    return !provenance_.from_dynamo() && links_.has_use(weight.name, "Gather", 0) &&
           links_.has_use(copy.name, "MatMul", 1);
  }

  const Model& model_;
  const Links& links_;
  const Provenance provenance_;
};

}  // namespace

void tie_copies(std::vector<Weight>& weights, const Model& model, const Links& links) {
  const TieFinder finder(model, links);
  // Only weights of one size can be tied, and those that the exporter left alone come first.
  std::map<int64_t, std::vector<Weight*>> by_size;
  for (Weight& weight : weights) {
    if (weight.role == Weight::Role::kParameter)
      by_size[model.initializers.at(weight.name).size()].push_back(&weight);
  }
  std::set<std::string> tied;
  for (auto& [size, group] : by_size) {
    std::ranges::stable_sort(group, {}, [&](const Weight* weight) {
      return std::tuple(!links.has_use(weight->name, "Gather", 0), is_derived(*weight),
                        weight->familiar_name().size());
    });
    std::vector<Weight*> kept;
    for (Weight* copy : group) {
      if (std::ranges::any_of(kept,
                              [&](Weight* first) { return finder.try_to_tie(*first, *copy); })) {
        tied.insert(copy->name);
      } else {
        kept.push_back(copy);
      }
    }
  }
  std::erase_if(weights, [&](const Weight& weight) { return tied.contains(weight.name); });
}

void demote_shared_names(std::vector<Weight>& weights) {
  std::map<std::string, int> claims;
  for (const Weight& weight : weights) ++claims[weight.familiar_name()];
  for (Weight& weight : weights) {
    if (!is_derived(weight) || claims[weight.familiar_name()] == 1) continue;
    weight.relatives = weight.sources[0].names;
    weight.sources.clear();
  }
}

}  // namespace onnxtrain

#include "train/profiler.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "ops/fused.h"

namespace onnxtrain {
namespace {

constexpr size_t kMostCalls = 100'000;

// A repeated element is read once.
double distinct_bytes(const Layout& layout) {
  auto bytes = static_cast<double>(size_of(layout.dtype));
  for (int axis = 0; axis < layout.rank(); ++axis) {
    if (layout.strides[axis] != 0) bytes *= static_cast<double>(layout.shape[axis]);
  }
  return bytes;
}

double total_bytes(const std::vector<Layout>& layouts) {
  return std::transform_reduce(layouts.begin(), layouts.end(), 0.0, std::plus(), distinct_bytes);
}

// The largest few, in their own order.
std::string shapes_of(const std::vector<Layout>& layouts, size_t most) {
  Shape order = axis_range(0, std::ssize(layouts));
  std::ranges::stable_sort(order, std::greater(), [&](int64_t i) { return layouts[i].size(); });
  order.resize(std::min(most, order.size()));
  std::ranges::sort(order);
  std::vector<std::string> shapes;
  for (const int64_t i : order) shapes.push_back(to_string(layouts[i].shape));
  return join(shapes, " ");
}

std::string members_of(const Graph& body) {
  constexpr size_t kMostNamed = 6;
  std::vector<std::string> names;
  for (const Node& node : body.nodes()) {
    if (node.op != &kInput) names.emplace_back(node.op->name);
  }
  return names.size() > kMostNamed ? text("{} ops", names.size()) : join(names, " ");
}

Profile::Kernel describe(const Signature& signature) {
  constexpr std::array kPhases = {"forward", "backward", "update"};
  const Node& node = *signature.node;
  Profile::Kernel kernel{std::string(node.op->name), kPhases[static_cast<int>(node.phase)],
                         node.origin ? *node.origin : ""};
  kernel.shapes = node.op == &ops::kFused ? to_string(signature.dims)
                                          : text("{} -> {}", shapes_of(signature.inputs, 2),
                                                 shapes_of(signature.outputs, 1));
  if (node.attrs.body) kernel.shapes += text(" ({})", members_of(*node.attrs.body));
  return kernel;
}

}  // namespace

void Profiler::record(const Signature& signature, Clock::time_point start, Clock::time_point end) {
  using Seconds = std::chrono::duration<double>;
  Profile::Kernel described = describe(signature);
  const auto [entry, is_new] = index_by_description_.try_emplace(
      text("{} {} {}", signature.node->id, described.op, described.shapes),
      profile_.kernels.size());
  if (is_new) profile_.kernels.push_back(std::move(described));

  Profile::Kernel& kernel = profile_.kernels[entry->second];
  const double seconds = Seconds(end - start).count();
  ++kernel.calls;
  kernel.seconds += seconds;
  kernel.flops += flops_of(signature);
  kernel.bytes += total_bytes(signature.inputs) + total_bytes(signature.outputs);
  if (profile_.calls.size() < kMostCalls)
    profile_.calls.push_back({entry->second, Seconds(start - began_).count(), seconds});
}

}  // namespace onnxtrain

#include "ops/recurrent.h"

#include "base/error.h"
#include "onnx/activations.h"
#include "onnx/node.h"
#include "ops/checks.h"
#include "ops/indexing.h"
#include "ops/matmul.h"
#include "ops/movement.h"
#include "ops/validate.h"

// ONNX's RNN, GRU and LSTM.
namespace onnxtrain {
namespace {

using namespace ops;

// Those of every direction. Each takes the next alpha and the next beta only if it has a use for
// it.
std::vector<Activation> activations_of(const OnnxNode& node, const Names& usual,
                                       int64_t directions) {
  Names names = node.strings("activations");
  for (int64_t i = 0; i < directions && !node.has("activations"); ++i) {
    names.insert(names.end(), usual.begin(), usual.end());
  }
  if (std::ssize(names) < std::ssize(usual) * directions) {
    fail("needs {} activations for each direction, but has {} in all", usual.size(), names.size());
  }
  const std::vector<double> alphas = node.reals("activation_alpha");
  const std::vector<double> betas = node.reals("activation_beta");
  auto alpha = alphas.begin();
  auto beta = betas.begin();
  std::vector<Activation> activations;
  for (const std::string& name : names) {
    Activation& activation = activations.emplace_back(find_activation(name));
    if (activation.alpha && alpha != alphas.end()) activation.alpha = *alpha++;
    if (activation.beta && beta != betas.end()) activation.beta = *beta++;
  }
  return activations;
}

// A node of any of the three ops. Inside, the steps are always the first axis.
class Layer {
 public:
  // `usual` names the activations that the cell's kernel has.
  Layer(const OnnxNode& node, Cell cell, Names usual)
      : node_(node),
        cell_(cell),
        layout_(layout_of(cell)),
        usual_(std::move(usual)),
        direction_(node.string("direction", "forward")),
        directions_(direction_ == "bidirectional" ? 2 : 1),
        activations_(activations_of(node, usual_, directions_)) {
    if (direction_ != "forward" && direction_ != "reverse" && directions_ == 1) {
      fail("the direction is '{}', but must be forward, reverse or bidirectional", direction_);
    }
    if (node.input(0).rank() != 3) {
      fail("needs an input with 3 axes, but got {}", to_string(node.input(0).shape()));
    }
    require_rank(node.input(2), 3, "recurrent weights");
    x_ = swap_if_batch_first(node.input(0));
    width_ = node.has("hidden_size") ? node.integer("hidden_size") : node.input(2).dim(2);
    if (!holds_equal(width_, node.input(2).dim(2)) || holds_less(width_, 1)) {
      fail("hidden_size is {}, but must be positive and fit the recurrent weights of shape {}",
           width_.hint(), to_string(node.input(2).shape()));
    }
    active_ = active_steps();
  }

  Results lower() const {
    std::vector<Values> parts(1 + layout_.states);
    for (int64_t direction = 0; direction < directions_; ++direction) {
      const Value states = run(direction);
      const Value hidden = slot(slice_axis(states, 0, 1, x_.dim(0)), 0);
      parts[0].push_back(zero_padding(in_order(hidden, direction)));
      const Value last = slice_axis(states, 0, x_.dim(0), 1);
      for (int64_t i = 0; i < layout_.states; ++i) parts[1 + i].push_back(slot(last, i));
    }
    const Value y = stack(parts[0], 1);
    Results results{node_.flag("layout") ? move_axis(y, 2, 0) : y};
    for (int64_t i = 0; i < layout_.states; ++i) {
      results.emplace_back(swap_if_batch_first(concat(parts[1 + i], 0)));
    }
    return results;
  }

 private:
  Value swap_if_batch_first(Value x) const { return node_.flag("layout") ? move_axis(x, 0, 1) : x; }
  Value slot(Value x, int64_t index) const { return slice_axis(x, -1, width_ * index, width_); }

  Value in_order(Value x, int64_t direction) const {
    return direction == 1 || direction_ == "reverse" ? flip(x, 0) : x;
  }

  Value active_steps() const {
    Graph& graph = node_.graph();
    if (!node_.has_input(4)) {
      return broadcast(scalar(graph, 1, DType::kBool), {x_.dim(0), x_.dim(1)});
    }
    require_shape(node_.input(4), {x_.dim(1)}, "sequence lengths");
    const Value lengths =
        check_indices(node_.input(4), x_.dim(0) + 1, {.noun = "sequence length", .wraps = false});
    return less(unsqueeze(iota(graph, x_.dim(0)), 1), lengths);
  }

  Value zero_padding(Value x) const {
    return node_.has_input(4) ? where(unsqueeze(active_, -1), x, 0) : x;
  }

  // One direction's part of an input, or zeros if that is absent.
  Value part(int input, int64_t direction, const Dims& shape, const char* role,
             int64_t axis = 0) const {
    if (!node_.has_input(input)) return broadcast(scalar_like(x_, 0), shape);
    Dims whole = shape;
    whole.insert(whole.begin() + axis, directions_);
    require_shape(node_.input(input), whole, role);
    return squeeze(slice_axis(node_.input(input), axis, direction, 1), {axis});
  }

  Value run(int64_t direction) const {
    const Dim gates = width_ * layout_.gates;
    const Value weights = part(1, direction, {gates, x_.dim(2)}, "input weights");
    const Value biases = part(3, direction, {gates * 2}, "biases");
    Values initial;
    for (int i = 0; i < layout_.states; ++i) {
      initial.push_back(part(5 + i, direction, {x_.dim(1), width_}, "an initial state",
                             node_.flag("layout") ? 1 : 0));
    }
    // The padding may hold anything, and a NaN there would reach the weights' gradient.
    const Value x = in_order(zero_padding(x_), direction);
    const Value given =
        matmul(flatten(x, -1), swap_last_axes(weights)) + slice_axis(biases, 0, 0, gates);
    return recur(cell_,
                 {.given = reshape(given, {x_.dim(0), x_.dim(1), gates}),
                  .weights = part(2, direction, {gates, width_}, "recurrent weights"),
                  .active = in_order(active_, direction),
                  .bias = slice_axis(biases, 0, gates, gates),
                  .initial = concat(initial, 1)},
                 variant(direction));
  }

  CellVariant::Activation clipped(const Activation& activation) const {
    if (!node_.has("clip")) return activation;
    const double bound = node_.real("clip");
    if (!(bound > 0)) fail("clip is {}, but must be positive", bound);
    return [=](Value x) { return activation(minimum(maximum(x, -bound), bound)); };
  }

  // Nothing where the kernel serves.
  std::optional<CellVariant> variant(int64_t direction) const {
    const auto own = std::span(activations_).subspan(direction * usual_.size(), usual_.size());
    CellVariant variant{.couples_forget = node_.flag("input_forget")};
    if (node_.has_input(7)) {
      variant.peepholes = reshape(part(7, direction, {width_ * 3}, "peepholes"), {3, width_});
    }
    if (std::ranges::equal(own, usual_, {}, &Activation::name) && !node_.has("clip") &&
        !variant.peepholes && !variant.couples_forget) {
      return std::nullopt;
    }
    variant.gate = clipped(own[0]);
    variant.candidate = clipped(own[own.size() > 1 ? 1 : 0]);
    // As in ONNX Runtime, `clip` spares the memory.
    variant.squash = own.back();
    return variant;
  }

  const OnnxNode& node_;
  Cell cell_;
  const CellLayout& layout_;
  Names usual_;
  std::string direction_;
  int64_t directions_;
  std::vector<Activation> activations_;
  Value x_;
  Dim width_;
  Value active_;
};

Results lower_rnn(const OnnxNode& node) {
  const Names names = node.strings("activations");
  const auto is_relu = [](const std::string& name) { return name == "Relu"; };
  if (!names.empty() && std::ranges::all_of(names, is_relu) && !node.has("clip")) {
    return Layer(node, Cell::kRelu, {"Relu"}).lower();
  }
  return Layer(node, Cell::kTanh, {"Tanh"}).lower();
}

Results lower_gru(const OnnxNode& node) {
  const Cell cell = node.flag("linear_before_reset") ? Cell::kGru : Cell::kGruResetFirst;
  return Layer(node, cell, {"Sigmoid", "Tanh"}).lower();
}

Results lower_lstm(const OnnxNode& node) {
  return Layer(node, Cell::kLstm, {"Sigmoid", "Tanh", "Tanh"}).lower();
}

const bool kAdded = add_lowerings({{"RNN", lower_rnn}, {"GRU", lower_gru}, {"LSTM", lower_lstm}});

}  // namespace
}  // namespace onnxtrain

#include "base/error.h"
#include "onnx/node.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/inverse.h"
#include "ops/matmul.h"
#include "ops/movement.h"
#include "ops/validate.h"

// ONNX's matrix products.
namespace onnxtrain {
namespace {

using namespace ops;

Results lower_gemm(const OnnxNode& node) {
  constexpr int kFirstOpsetOfAnyRank = 29;
  const auto operand = [&](int index, const char* transposed) {
    const Value x = node.input(index);
    if (x.rank() != 2 && node.opset() < kFirstOpsetOfAnyRank)
      fail("needs matrices, but got {}", to_string(x.shape()));
    return node.flag(transposed) && x.rank() > 1 ? swap_last_axes(x) : x;
  };
  const Value y = matmul(operand(0, "transA"), operand(1, "transB")) * node.real("alpha", 1);
  return {node.has_input(2) ? y + node.input(2) * node.real("beta", 1) : y};
}

// Each selection multiplies by its own copy of the group's weights.
Results lower_grouped_matmul(const OnnxNode& node) {
  const Value weights = node.flag("transB") ? swap_last_axes(node.input(1)) : node.input(1);
  const Value groups = check_indices(node.input(2), weights.dim(0), {"group", /*wraps=*/false});
  const Value y =
      squeeze(matmul(unsqueeze(unsqueeze(node.input(0), 1), 1), gather(weights, groups, 0)), {-2});
  return {node.has_input(3) ? y + gather(node.input(3), groups, 0) : y};
}

const bool kAdded = add_lowerings({
    {"Det", [](const OnnxNode& node) -> Results { return {determinant(node.input(0))}; }},
    {"Gemm", lower_gemm},
    {"GroupedMatMul", lower_grouped_matmul},
    {"MatMul",
     [](const OnnxNode& node) -> Results { return {matmul(node.input(0), node.input(1))}; }},
});

}  // namespace
}  // namespace onnxtrain

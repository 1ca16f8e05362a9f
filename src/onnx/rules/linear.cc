#include "base/error.h"
#include "onnx/node.h"
#include "ops/elementwise.h"
#include "ops/matmul.h"
#include "ops/movement.h"

// ONNX's matrix products.
namespace onnxtrain {
namespace {

using namespace ops;

Results lower_gemm(const OnnxNode& node) {
  const auto operand = [&](int index, const char* transposed) {
    const Value matrix = node.input(index);
    if (matrix.rank() != 2) fail("needs matrices, but got {}", to_string(matrix.shape()));
    return node.flag(transposed) ? swap_last_axes(matrix) : matrix;
  };
  const Value y = matmul(operand(0, "transA"), operand(1, "transB")) * node.real("alpha", 1);
  return {node.has_input(2) ? y + node.input(2) * node.real("beta", 1) : y};
}

const bool kAdded = add_lowerings({
    {"Gemm", lower_gemm},
    {"MatMul",
     [](const OnnxNode& node) -> Results { return {matmul(node.input(0), node.input(1))}; }},
});

}  // namespace
}  // namespace onnxtrain

#include "onnx/narrow_types.h"
#include "onnx/node.h"
#include "onnx/tensors.h"
#include "ops/elementwise.h"

// ONNX ops that change the element type.
namespace onnxtrain {
namespace {

using namespace ops;

Results cast_to(const OnnxNode& node, int64_t element_type) {
  // Training keeps float32 through a cast to 16 bits. A graph run as written rounds there.
  const bool to_half = is_half(dtype_from_onnx(element_type).value_or(DType::kBool));
  if (to_half && node.tracing().mode != Tracing::Mode::kAsWritten)
    return {typed(node.input(0), element_type)};
  return {convert(node.input(0), element_type,
                  {node.flag("saturate", true), node.string("round_mode", "up")})};
}

Results lower_bit_cast(const OnnxNode& node) {
  const Value stored = cast(node.input(0), require_dtype(node.element_type(0)));
  return {typed(bit_cast(stored, require_dtype(node.integer("to"))), node.integer("to"))};
}

const bool kAdded = add_lowerings({
    {"BitCast", lower_bit_cast},
    {"Cast", [](const OnnxNode& node) { return cast_to(node, node.integer("to")); }},
    {"CastLike", [](const OnnxNode& node) { return cast_to(node, node.element_type(1)); }},
});

}  // namespace
}  // namespace onnxtrain

#pragma once

#include <onnx/defs/schema.h>

#include <limits>
#include <string>

namespace onnxtrain {

// What ONNX's registry gives for the op, or null. That registry makes all its 600 schemas when it
// is first asked, which takes 7 MB and 8 ms, so those of the standard domain are made one at a
// time.
const ::onnx::OpSchema* find_schema(const std::string& op_type, const std::string& domain,
                                    int opset = std::numeric_limits<int>::max());

}  // namespace onnxtrain

#include "onnx/schemas.h"

#include <gtest/gtest.h>

namespace onnxtrain::testing {
namespace {

TEST(Schemas, AreThoseOfTheRegistry) {
  using Registry = ::onnx::OpSchemaRegistry;
  const int newest = Registry::DomainToVersionRange::Instance().Map().at("").second;
  for (const ::onnx::OpSchema& op : Registry::get_all_schemas()) {
    for (int opset = 1; opset <= newest; ++opset) {
      const ::onnx::OpSchema* expected = Registry::Schema(op.Name(), opset, op.domain());
      const ::onnx::OpSchema* found = find_schema(op.Name(), op.domain(), opset);
      ASSERT_EQ(found == nullptr, expected == nullptr) << op.Name() << " " << opset;
      if (found == nullptr) continue;
      EXPECT_EQ(found->since_version(), expected->since_version());
      EXPECT_EQ(found->min_input(), expected->min_input());
      EXPECT_EQ(found->HasFunction(), expected->HasFunction());
    }
  }
  EXPECT_EQ(find_schema("Gelu", "com.microsoft"), nullptr);
}

}  // namespace
}  // namespace onnxtrain::testing

#include "onnx/schemas.h"

#include <onnx/defs/operator_sets.h>

#include <map>
#include <mutex>

namespace onnxtrain {
namespace {

struct Version {
  std::string_view op_type;
  int since;
  ::onnx::OpSchema (*make)();
};

// In the order of the opsets.
constexpr Version kVersions[] = {
#define SCHEMA(since, name) \
  {#name, since,            \
   ::onnx::GetOpSchema<::onnx::ONNX_OPERATOR_SET_SCHEMA_CLASS_NAME(Onnx, since, name)>},
#include <onnx_schemas.inc>
#undef SCHEMA
};

}  // namespace

const ::onnx::OpSchema* find_schema(const std::string& op_type, const std::string& domain,
                                    int opset) {
  if (domain.starts_with("ai.onnx."))
    return ::onnx::OpSchemaRegistry::Schema(op_type, opset, domain);
  if (!domain.empty() && domain != "ai.onnx") return nullptr;
  const Version* latest = nullptr;
  for (const Version& version : kVersions) {
    if (version.since <= opset && version.op_type == op_type) latest = &version;
  }
  if (latest == nullptr) return nullptr;

  static std::mutex mutex;
  static std::map<const Version*, ::onnx::OpSchema> made;
  const std::scoped_lock lock(mutex);
  if (!made.contains(latest)) made.emplace(latest, latest->make()).first->second.Finalize();
  return &made.at(latest);
}

}  // namespace onnxtrain

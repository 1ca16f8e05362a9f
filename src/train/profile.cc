#include "onnxtrain/profile.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/file.h"

namespace onnxtrain {
namespace {

using Kernel = Profile::Kernel;

// Adds up the kernels that have the same label, and gives a line for each sum.
std::string lines_by(const Profile& profile, const char* heading,
                     std::string (*label)(const Kernel&)) {
  std::map<std::string, Kernel> by_label;
  double total = 0;
  for (const Kernel& kernel : profile.kernels) {
    Kernel& sum = by_label[label(kernel)];
    sum.calls += kernel.calls;
    sum.seconds += kernel.seconds;
    sum.flops += kernel.flops;
    sum.bytes += kernel.bytes;
    total += kernel.seconds;
  }
  std::vector<std::pair<std::string, Kernel>> rows(by_label.begin(), by_label.end());
  std::ranges::stable_sort(rows, std::greater(),
                           [](const auto& row) { return row.second.seconds; });

  const auto steps = static_cast<double>(profile.steps);
  std::string lines = text("  ms/step   share  calls/step  GFLOP/s    GB/s  {}\n", heading);
  for (const auto& [name, sum] : rows) {
    const double nanoseconds = std::max(sum.seconds * 1e9, 1.0);
    lines += text("{:9.4f} {:6.1f}% {:11.1f} {:8.1f} {:7.1f}  {}\n", sum.seconds / steps * 1e3,
                  sum.seconds / total * 100, static_cast<double>(sum.calls) / steps,
                  sum.flops / nanoseconds, sum.bytes / nanoseconds, name);
  }
  return lines;
}

}  // namespace

std::string Profile::table() const {
  if (kernels.empty()) return "No step was run.\n";
  double total = 0;
  for (const Kernel& kernel : kernels) total += kernel.seconds;
  return text("{} steps, with {:.4f} ms in kernels for each\n\n{}\n{}", steps,
              total / static_cast<double>(steps) * 1e3,
              lines_by(*this, "op", [](const Kernel& k) { return k.op + ", " + k.phase; }),
              lines_by(*this, "kernel", [](const Kernel& k) {
                return text("{}, {}: {}", k.op, k.phase, k.shapes);
              }));
}

void Profile::save_trace(const std::filesystem::path& path) const {
  AtomicFile file(path);
  std::string events = R"({"traceEvents":[)";
  for (const Call& call : calls) {
    const Kernel& kernel = kernels[call.kernel];
    const double nanoseconds =
        std::max(call.seconds * 1e9, 1.0) * static_cast<double>(kernel.calls);
    const nlohmann::json event{{"name", kernel.op},
                               {"cat", kernel.phase},
                               {"ph", "X"},
                               {"pid", 1},
                               {"tid", 1},
                               {"ts", call.start * 1e6},
                               {"dur", call.seconds * 1e6},
                               {"args",
                                {{"node", kernel.node},
                                 {"shapes", kernel.shapes},
                                 {"GFLOP/s", kernel.flops / nanoseconds},
                                 {"GB/s", kernel.bytes / nanoseconds}}}};
    events += &call == calls.data() ? "\n" : ",\n";
    // A node's name need not be valid UTF-8.
    events += event.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  }
  file.write(events += "\n]}\n");
  file.commit();
}

}  // namespace onnxtrain

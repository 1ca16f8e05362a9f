#include "onnxtrain/artifacts.h"

#include <random>

#include "base/error.h"
#include "onnx/write.h"
#include "ort/export/optimizer_graph.h"
#include "ort/export/training_set.h"

namespace onnxtrain {
namespace {

namespace fs = std::filesystem;

// A folder whose files move into its parent together, so that no failure leaves half of a set.
class StagingFolder {
 public:
  explicit StagingFolder(const fs::path& parent)
      : path_(parent / text(".artifacts.{:08x}.tmp", std::random_device()())) {
    fs::create_directories(path_);
  }
  ~StagingFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }
  StagingFolder(const StagingFolder&) = delete;
  StagingFolder& operator=(const StagingFolder&) = delete;

  const fs::path& path() const { return path_; }

  // `spared` is a file that must not be replaced, or null.
  void commit(const fs::path* spared) const {
    const std::vector<fs::path> files(fs::directory_iterator(path_), fs::directory_iterator{});
    for (const fs::path& file : files) {
      const fs::path place = path_.parent_path() / file.filename();
      if (!exists(place)) continue;
      if (!is_regular_file(place) || (spared != nullptr && equivalent(place, *spared))) {
        fail(
            "cannot write '{}': it is a folder, a device or the model itself. Choose another "
            "directory or prefix",
            place.string());
      }
    }
    for (const fs::path& file : files) rename(file, path_.parent_path() / file.filename());
  }

 private:
  fs::path path_;
};

void write_set(TrainingSet& set, const Source& model, const ArtifactOptions& options) {
  // A prefix may name a folder.
  const fs::path first = options.directory / (options.prefix + "checkpoint");
  const StagingFolder staging(first.has_parent_path() ? first.parent_path() : ".");
  const auto place = [&](const char* name) {
    return staging.path() / fs::path(options.prefix + name).filename();
  };
  if (options.optimizer || !options.optimizer_model.empty()) {
    write_unchanged(options.optimizer_model.empty()
                        ? optimizer_graph(*options.optimizer, set.training)
                        : parse_model(std::as_bytes(std::span(options.optimizer_model))),
                    place("optimizer_model.onnx"));
  }
  write_unchanged(set.training, place("training_model.onnx"));
  write_unchanged(set.eval, place("eval_model.onnx"));
  if (write_state(set.state, place("checkpoint"), CheckpointFormat::kOrt) != CheckpointFormat::kOrt)
    set.warnings.emplace_back(
        "ONNX Runtime's format cannot hold the checkpoint, so it is in onnxtrain's");
  set.state.nominal = options.nominal_checkpoint;
  if (set.state.nominal)
    write_state(set.state, place("nominal_checkpoint"), CheckpointFormat::kOrt);
  staging.commit(std::get_if<fs::path>(&model));
}

}  // namespace

Names generate_artifacts(const Source& model, const ArtifactOptions& options) {
  TrainingSet set = build_training_set(model, options);
  try {
    write_set(set, model, options);
  } catch (const fs::filesystem_error& error) {
    fail("cannot write to '{}': {}. Check that it is a folder, is writable and has room",
         options.directory.string(), error.code().message());
  }
  return set.warnings;
}

TrainingModels build_training_models(const Source& model, const ArtifactOptions& options) {
  const TrainingSet set = build_training_set(model, options);
  TrainingModels models{serialize(set.training), serialize(set.eval), {}, {}, set.warnings};
  for (const auto& [name, value, trains] : set.state.parameters)
    (trains ? models.trainable : models.frozen)[name] = value;
  return models;
}

}  // namespace onnxtrain

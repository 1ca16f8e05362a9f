#include "ort/stored_state.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>
#include <numeric>
#include <random>

#include "base/error.h"
#include "base/file.h"
#include "ort/ort_checkpoint.h"

namespace onnxtrain {
namespace {

namespace fs = std::filesystem;

Tensor counting(const Shape& shape, float first) {
  Tensor tensor = Tensor::uninitialized(DType::kFloat32, shape);
  std::iota(tensor.values<float>().begin(), tensor.values<float>().end(), first);
  return tensor;
}

StoredState example(int64_t frozen_size = 3) {
  StoredState state;
  state.parameters = {{"a", counting({5, 7}, 0), true},
                      {"b", counting({}, 9), true},
                      {"c", counting({frozen_size}, 4), false},
                      {"d", Tensor({2}, std::vector<int64_t>{-1, 1}), false},
                      {"e", counting({0, 2}, 0), false}};
  state.optimizer = {12,
                     0.1 + 0.2,
                     {{"a", {counting({5, 7}, 1), counting({5, 7}, 2)}},
                      {"b", {counting({}, 3), counting({}, 4)}}}};
  state.properties = {{"epoch", int64_t{-3}}, {"best", 0.1F}, {"note", std::string("a:b\n")}};
  state.forward_calls = 25;
  return state;
}

std::string dump(const Tensor& tensor) {
  std::string all = text(" {}{}", name_of(tensor.dtype()), to_string(tensor.shape()));
  for (int64_t i = 0; i < tensor.size(); ++i) all += text(" {}", tensor.item(i));
  return all;
}

std::string dump(const StoredState& state) {
  std::string all = text("{} {}", state.nominal, state.forward_calls);
  for (const auto& [name, value, trains] : state.parameters)
    all += text("\n{} {}{}", name, trains, dump(value));
  for (const auto& [name, value] : state.properties) {
    all += text("\n{} {} ", name, value.index());
    all += std::visit([](const auto& held) { return text("{}", held); }, value);
  }
  if (!state.optimizer) return all;
  all += text("\n{} {}", state.optimizer->step, state.optimizer->rate.value_or(-1));
  for (const auto& [name, moments] : state.optimizer->moments) {
    for (const Tensor& moment : moments) all += "\n" + name + dump(moment);
  }
  return all;
}

std::string error_of(const Source& source) {
  try {
    read_state(source);
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

class StoredStates : public testing::Test {
 protected:
  void SetUp() override { create_directory(folder); }
  void TearDown() override { remove_all(folder); }

  std::vector<std::byte> contents() const {
    const MappedFile file = map_file(path);
    return {file.bytes.begin(), file.bytes.end()};
  }

  const fs::path folder = fs::temp_directory_path() / text("onnxtrain-states-{}", getpid());
  const fs::path path = folder / "checkpoint";
};

TEST_F(StoredStates, EachFormatKeepsEverything) {
  StoredState weights = example();
  weights.optimizer.reset();
  const StoredState nominal{{{"a", counting({0}, 0), true}, {"b", counting({0}, 0), false}}, true};
  for (const auto format : {CheckpointFormat::kOrt, CheckpointFormat::kOnnxtrain}) {
    for (const StoredState& state : {example(), weights, nominal, StoredState{}}) {
      ASSERT_EQ(write_state(state, path, format), format);
      EXPECT_EQ(read_state(path).format, format);
      EXPECT_EQ(dump(read_state(path).state), dump(state));
      std::vector<std::byte> misaligned = contents();
      misaligned.insert(misaligned.begin(), std::byte{0});
      const ReadState read = read_state(std::span<const std::byte>(misaligned).subspan(1));
      std::ranges::fill(misaligned, std::byte{0});
      EXPECT_EQ(dump(read.state), dump(state));
    }
  }
}

TEST_F(StoredStates, LargeParametersGoToASecondFile) {
  const StoredState state = example(5001);
  ASSERT_TRUE(write_ort_checkpoint(state, path, 10'000));
  EXPECT_LT(file_size(path), 10'000);
  EXPECT_EQ(dump(read_state(path).state), dump(state));
  EXPECT_TRUE(error_of(contents()).ends_with("Give the checkpoint's path, not its bytes"));
  resize_file(folder / "checkpoint.data", 1000);
  EXPECT_TRUE(error_of(path).ends_with("checkpoint.data'. Copy that file again"));
}

TEST_F(StoredStates, LargeMomentsDoNotFitOrtsFormat) {
  StoredState state = example(5001);
  state.optimizer->moments["c"] = {counting({5001}, 0), counting({5001}, 0)};
  EXPECT_FALSE(write_ort_checkpoint(state, path, 10'000));
  EXPECT_TRUE(is_empty(folder));
}

TEST_F(StoredStates, AReservedPropertyIsRefusedAndTheFileStays) {
  StoredState state = example();
  write_state(state, path, CheckpointFormat::kOrt);
  state.properties["onnxtrain.mine"] = 1.F;
  EXPECT_THROW(write_state(state, path, CheckpointFormat::kOrt), Error);
  EXPECT_EQ(dump(read_state(path).state), dump(example()));
}

TEST_F(StoredStates, MomentsMustMatchTheirParameter) {
  StoredState state = example();
  state.optimizer->moments["a"][1] = counting({7, 5}, 0);
  write_state(state, path, CheckpointFormat::kOrt);
  EXPECT_NE(error_of(path).find("'a' is float32[5, 7], but its moment is float32[7, 5]"),
            std::string::npos);
}

TEST_F(StoredStates, TheFolderFormatIsNamed) {
  std::ofstream(folder / "tensors.pbseq") << "\x02";
  for (const fs::path& older : {folder, folder / "tensors.pbseq"})
    EXPECT_NE(error_of(older).find("a folder of .pbseq files"), std::string::npos);
}

// The format has no checksum, so a changed weight still loads.
TEST_F(StoredStates, DamageToOrtsFormatIsAnErrorOrHarmless) {
  write_state(example(), path, CheckpointFormat::kOrt);
  const std::vector<std::byte> whole = contents();
  for (auto end = whole.begin(); end + sizeof(int64_t) < whole.end(); ++end)
    ASSERT_NE(error_of(std::vector(whole.begin(), end)), "") << end - whole.begin();
  std::mt19937 random(std::size(whole));
  int refused = 0;
  for (int trial = 0; trial < 20'000; ++trial) {
    std::vector<std::byte> damaged = whole;
    for (int i = 0; i <= trial % 3; ++i)
      damaged[random() % whole.size()] = static_cast<std::byte>(random());
    refused += static_cast<int>(!error_of(damaged).empty());
  }
  EXPECT_GT(refused, 5000);
}

}  // namespace
}  // namespace onnxtrain

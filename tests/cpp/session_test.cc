#include "train/session.h"

#include <gtest/gtest.h>
#include <onnx/defs/parser.h>

#include <atomic>
#include <cstdlib>

namespace {
std::atomic<int64_t> allocations{0};
}

// The sanitizers bring their own allocator.
#ifndef __SANITIZE_ADDRESS__
void* operator new(size_t bytes) {
  ++allocations;
  if (void* block = std::malloc(bytes)) return block;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* block) noexcept { std::free(block); }
[[gnu::noinline]] void operator delete(void* block, size_t /*bytes*/) noexcept { std::free(block); }
#endif

namespace onnxtrain {
namespace {

Model tagger() {
  ::onnx::ModelProto proto;
  const auto status = ::onnx::OnnxParser::Parse(proto, R"(
    <ir_version: 8, opset_import: ["" : 23]>
    tagger (int64[batch, length] ids) => (float[batch, length, 2] logits)
    <float[3, 2] table = {1, 2, 3, 5, 8, 1}, float[2, 2] w = {1, 0, 2, 1}, float[2] s = {1, 2}, float[2] b = {0, 1},
     float[1, 8, 2] gates = {1, 0, 2, 1, 0, 1, 1, 2, 2, 0, 1, 1, 0, 2, 1, 0}, int64[1] one = {1}>
    {
      embedded = Gather(table, ids)
      normalized = LayerNormalization(embedded, s, b)
      steps = Transpose<perm = [1, 0, 2]>(normalized)
      states = LSTM<direction = "reverse">(steps, gates, gates)
      hidden = Squeeze(states, one)
      rows = Transpose<perm = [1, 0, 2]>(hidden)
      mixed = Attention<q_num_heads = 2, kv_num_heads = 2, is_causal = 1>(rows, rows, rows)
      dropped = Dropout(mixed)
      logits = MatMul(dropped, w)
    })");
  EXPECT_TRUE(status.IsOK()) << status.ErrorMessage();
  const std::string bytes = proto.SerializeAsString();
  return parse_model(std::as_bytes(std::span(bytes)));
}

std::vector<Tensor> batch(int64_t rows, int64_t length) {
  return {Tensor::zeros(DType::kInt64, {rows, length}),
          Tensor::zeros(DType::kInt64, {rows, length})};
}

TEST(Session, AWarmStepAllocatesNothing) {
  Session session(tagger(), {});
  const std::vector<Tensor> data = batch(4, 5);
  session.run(StepKind::kTrainAndCount, data);
  const int64_t before = allocations;
  session.run(StepKind::kTrainAndCount, data);
  EXPECT_EQ(allocations, before);
}

TEST(Session, NewSizesAreOnlyPlanned) {
  Session session(tagger(), {});
  for (int64_t size = 3; size < 40; ++size) session.run(StepKind::kTrain, batch(size, 41 - size));
  EXPECT_EQ(session.program(StepKind::kTrain).trace_count(), 1);
}

}  // namespace
}  // namespace onnxtrain

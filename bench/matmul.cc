// Prints, as JSON, the machine's peak and the speed of large matrix products, in GFLOP/s.
// Usage: matmul_bench [THREADS [fp32|bf16]]
#undef HWY_DISABLED_TARGETS
#define HWY_DISABLED_TARGETS \
  (HWY_ALL_SVE | HWY_RVV | HWY_AVX10_2 | HWY_AVX3_DL | HWY_SSE4 | HWY_SSSE3)

#include <algorithm>
#include <chrono>
#include <functional>
#include <iostream>
#include <nlohmann/json.hpp>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "matmul.cc"
#include <hwy/foreach_target.h>  // Includes this file again for each instruction set.

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace onnxtrain::HWY_NAMESPACE {

// Independent multiply-adds on registers alone. Returns how many operations it did.
template <bool kPairs>
double saturate_with(int64_t rounds, float* sink) {
  namespace hn = hwy::HWY_NAMESPACE;
  constexpr int kChains = 12;
  const hn::ScalableTag<float> floats;
  const auto factor = hn::Set(floats, *sink);
  const auto pairs = hn::BitCast(hn::Repartition<hwy::bfloat16_t, decltype(floats)>(), factor);
  hn::Vec<decltype(floats)> chains[kChains];
  for (int i = 0; i < kChains; ++i) chains[i] = hn::Iota(floats, i);
  for (int64_t round = 0; round < rounds; ++round) {
    _Pragma("GCC unroll 12") for (auto& chain : chains) {
      auto unused = chain;
      chain = kPairs ? hn::ReorderWidenMulAccumulate(floats, pairs, pairs, chain, unused)
                     : hn::MulAdd(chain, factor, factor);
    }
  }
  for (const auto& chain : chains) *sink += hn::ReduceSum(floats, chain);
  return (kPairs ? 4.0 : 2.0) * static_cast<double>(rounds) * kChains *
         static_cast<double>(hn::Lanes(floats));
}

double saturate(int64_t rounds, float* sink, bool bfloat16) {
  return bfloat16 ? saturate_with<HWY_NATIVE_DOT_BF16 != 0>(rounds, sink)
                  : saturate_with<false>(rounds, sink);
}

}  // namespace onnxtrain::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
#include "base/error.h"
#include "base/random.h"
#include "base/thread_pool.h"
#include "compile/compile.h"
#include "cpu/cpu_backend.h"
#include "ops/matmul.h"
#include "ops/movement.h"
#include "runtime/plan.h"

namespace onnxtrain {
namespace {

HWY_EXPORT(saturate);

// The best rate over a second of runs. `work` returns the operations that it did.
double best_gflops(const std::function<double()>& work) {
  using Clock = std::chrono::steady_clock;
  double best = 0;
  for (const auto end = Clock::now() + std::chrono::seconds(1); Clock::now() < end;) {
    const auto start = Clock::now();
    const double operations = work();
    best = std::max(
        best, operations / std::chrono::duration<double, std::nano>(Clock::now() - start).count());
  }
  return best;
}

double peak(int threads, Precision precision) {
  ThreadPool pool(threads);
  return best_gflops([&] {
    std::atomic<double> operations = 0;
    pool.run(threads, [&](int64_t, int) {
      float sink = 0.5;
      operations +=
          HWY_DYNAMIC_DISPATCH(saturate)(10'000'000, &sink, precision == Precision::kBFloat16);
    });
    return operations.load();
  });
}

struct Product {
  int64_t m, k, n;
  bool a_transposed, b_transposed;
};

double speed(const Product& product, int threads, Precision precision) {
  Graph graph;
  std::vector<Tensor> tensors;
  std::vector<void*> inputs;
  const auto matrix = [&](int64_t rows, int64_t columns, bool transposed) {
    const Shape shape = transposed ? Shape{columns, rows} : Shape{rows, columns};
    const std::span<float> values =
        tensors.emplace_back(Tensor::uninitialized(DType::kFloat32, shape)).values<float>();
    for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = uniform_at(0, i) - 0.5F;
    inputs.push_back(values.data());
    const Value input = graph.add_input("", {DType::kFloat32, to_dims(shape)});
    return transposed ? ops::swap_last_axes(input) : input;
  };
  const Value a = matrix(product.m, product.k, product.a_transposed);
  graph.outputs = {ops::matmul(a, matrix(product.k, product.n, product.b_transposed))};
  const std::unique_ptr<Backend> backend = cpu::make_backend(threads);
  Plan plan(compile(graph, *backend, {.precision = precision}), Binding(), *backend);
  Arena arena(*backend);
  return best_gflops([&] {
    plan.run(inputs, arena);
    return 2.0 * static_cast<double>(product.m * product.k * product.n);
  });
}

}  // namespace
}  // namespace onnxtrain

int main(int argc, char** argv) try {
  using namespace onnxtrain;
  const int threads = argc > 1 ? std::stoi(argv[1]) : available_threads();
  const Precision precision =
      argc > 2 && std::string_view(argv[2]) == "bf16" ? Precision::kBFloat16 : Precision::kFloat32;
  cpu::make_backend(1);  // Applies ONNXTRAIN_MAX_ISA, which then holds for the peak too.
  nlohmann::ordered_json results{{"peak", peak(threads, precision)}};
  for (const Product& p :
       {Product{1024, 384, 1536, false, true}, Product{1024, 1536, 384, false, false},
        Product{1536, 1024, 384, true, false}, Product{2048, 2048, 2048, false, false},
        Product{999, 1201, 777, false, true}}) {
    const std::string name =
        text("{}x{}{} by {}x{}{}", p.m, p.k, p.a_transposed ? " (transposed)" : "", p.k, p.n,
             p.b_transposed ? " (transposed)" : "");
    results["products"][name] = speed(p, threads, precision);
  }
  std::cout << results.dump(2) << "\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
#endif

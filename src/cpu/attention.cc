#include "ops/attention.h"

#include "base/random.h"
#include "cpu/head_place.h"
#include "cpu/kernels.h"
#include "cpu/packed_product.h"
#include "cpu/simd/attention.h"

// Each thread takes whole heads. It packs a head's keys and values once, and then works through
// blocks of queries whose scores never leave its cache.
namespace onnxtrain::cpu {
namespace {

using enum ops::AttentionInput;

// Deep enough for the keys' and values' gradients, and short enough to follow a causal mask.
constexpr int64_t kMostRows = 66;

// What does not change from one run to the next.
struct Sizes {
  ops::AttentionSettings settings;
  std::span<const Layout> inputs;
  int64_t all_queries;  // As dropout counts them.
  DType precision, result;
  int threads;
  int64_t heads = inputs[kQueries].shape[1];
  int64_t queries = inputs[kScoreBias].shape[2];
  int64_t width = inputs[kQueries].shape[3];
  int64_t keys = inputs[kScoreBias].shape[3];
  bool is_packed = ops::is_packed_attention(inputs.size());
  int64_t value_width = inputs[kValues].shape[3];
  // With a spare cache line, or a column of the scores would fall in a few cache sets.
  int64_t score_stride = padded_floats(keys + 1);

  // Named for what is packed.
  PackedProduct keys_across{width, keys, matrix_loops(precision)};
  PackedProduct values_across{value_width, keys, matrix_loops(precision)};
  PackedProduct keys_down{keys, width, matrix_loops(precision)};
  PackedProduct values_down{keys, value_width, matrix_loops(precision)};
  PackedProduct widest_block{kMostRows, std::max(width, value_width), matrix_loops(precision)};

  const AttentionLoops* loops = &attention_loops();
  const HalfLoops* half = &half_loops(precision);

  HeadPlace place_of(int64_t index, Buffers buffers) const {
    if (!is_packed) return {index / heads, index % heads};
    const std::span places(buffers.in<int64_t>(inputs.size() - 1), inputs.back().size());
    return HeadPlace::shared_out(index, inputs[kScoreBias].shape[0], heads, threads)
        .among(places, keys);
  }

  // For one row of packed tokens.
  Sizes with_length(int64_t length) const {
    Sizes own = *this;
    own.queries = own.keys = length;
    own.keys_across = keys_across.resized(width, length);
    own.values_across = values_across.resized(value_width, length);
    own.keys_down = keys_down.resized(length, width);
    own.values_down = values_down.resized(length, value_width);
    return own;
  }
};

// Where a thread's arrays start in its own floats.
struct Places {
  int64_t end = 0;
  int64_t scores, rows, keys_across, values, scores_grad, keys_down, block, unrounded;

  Places(const Sizes& sizes, bool backward)
      : scores(take(kMostRows * sizes.score_stride)),
        rows(take(padded_floats(std::max(sizes.keys, 2 * sizes.value_width)))),
        keys_across(take(sizes.keys_across.packed_floats())),
        values(take((backward ? sizes.values_across : sizes.values_down).packed_floats())),
        scores_grad(take(backward ? kMostRows * sizes.score_stride : 0)),
        keys_down(take(backward ? sizes.keys_down.packed_floats() : 0)),
        block(take(backward ? sizes.widest_block.packed_floats() : 0)),
        unrounded(take(is_half(sizes.result) ? padded_floats(kMostRows * sizes.value_width) : 0)) {}

  int64_t take(int64_t floats) { return std::exchange(end, end + floats); }
};

// Some queries, and how many of the first keys any of them may see.
struct Block {
  int64_t first;
  int64_t rows;
  int64_t keys;
};

class Head {
 public:
  Head(const Sizes& sizes, const Places& places, Buffers buffers, int64_t index, float* floats,
       Lookahead& ahead)
      : at_(sizes.place_of(index, buffers)),
        sizes_(sizes.is_packed ? sizes.with_length(at_.length) : sizes),
        places_(places),
        buffers_(buffers),
        floats_(floats),
        ahead_(&ahead) {}

  // A head's rows lie far apart, and the processor does not fetch them ahead by itself.
  void fetch(bool backward) const {
    const int64_t time = ahead_->elapsed();
    ahead_->clear();
    for (const ops::AttentionInput which : {kKeys, kValues, kQueries, kOutputGrad, kOutput}) {
      if (which >= kOutput && !backward) continue;
      ahead_->add(
          region_of(input(which), {0, length_of(which)}, {0, sizes_.inputs[which].shape[3]}));
    }
    for (int which = 0; which <= (backward ? kValues : 0); ++which) {
      const int64_t length = length_of(which);
      const int64_t width = backward ? sizes_.inputs[which].shape[3] : sizes_.value_width;
      ahead_->add(region_of(stored_output(which, length, width), {0, length}, {0, width}));
    }
    ahead_->spread_over(time);
  }

  void forward() const {
    if (sizes_.is_packed && at_.length == 0) return;
    pack_keys(sizes_.keys_across, input(kKeys).transposed(), places_.keys_across);
    sizes_.values_down.pack(input(kValues), floats_ + places_.values);
    for_each_block([&](const Block& block) {
      exponentiate_scores(block);
      const int64_t width = sizes_.value_width;
      const Matrix stored = stored_output(0, sizes_.queries, width).from(block.first, 0);
      const RowSpan y = stored.is_half ? RowSpan{floats_ + places_.unrounded, width}
                                       : output(0, sizes_.queries, width).from(block.first);
      sizes_.values_down.multiply({.a = scores().matrix(),
                                   .rows = block.rows,
                                   .packed = floats_ + places_.values,
                                   .c = y,
                                   .most_depth = block.keys,
                                   .ahead = ahead_});
      // The output is narrower than the scores, so it is what gets normalised.
      for (int64_t row = 0; row < block.rows; ++row) {
        sizes_.loops->scale(y[row], per_query(2, block)[row] * dropout_gain(), width);
        if (stored.is_half)
          sizes_.half->narrow(y[row], const_cast<float*>(stored.from(row, 0).data), width);
      }
    });
  }

  void backward() const {
    if (sizes_.is_packed && sizes_.settings.gives_bias_gradient) clear_bias_gradient();
    if (sizes_.is_packed && at_.length == 0) return;
    pack_keys(sizes_.keys_across, input(kKeys).transposed(), places_.keys_across);
    pack_keys(sizes_.keys_down, input(kKeys), places_.keys_down);
    sizes_.values_across.pack(input(kValues).transposed(), floats_ + places_.values);
    const RowSpan keys_grad = output(kKeys, sizes_.keys, sizes_.width);
    const RowSpan values_grad = output(kValues, sizes_.keys, sizes_.value_width);
    for (int64_t key = 0; key < sizes_.keys; ++key) {
      std::fill_n(keys_grad[key], sizes_.width, 0.0F);
      std::fill_n(values_grad[key], sizes_.value_width, 0.0F);
    }
    for_each_block([&](const Block& block) {
      differentiate_scores(block);
      sizes_.keys_down.multiply(
          {.a = scores_grad().matrix(),
           .rows = block.rows,
           .packed = floats_ + places_.keys_down,
           .c = output(kQueries, sizes_.queries, sizes_.width).from(block.first),
           .most_depth = block.keys,
           .ahead = ahead_});
      add_to_keys(block, scores_grad(), kQueries, sizes_.settings.scale, keys_grad);
      add_to_keys(block, scores(), kOutputGrad, 1, values_grad);
    });
  }

 private:
  int64_t length_of(int which) const {
    return which == kKeys || which == kValues ? sizes_.keys : sizes_.queries;
  }

  // The head's place among all those of the batch.
  int64_t index() const { return at_.row * sizes_.heads + at_.head; }

  void clear_bias_gradient() const {
    const Shape& shape = sizes_.inputs[kScoreBias].shape;
    const int64_t scores = shape[2] * shape[3];
    std::fill_n(buffers_.out<float>(kScoreBias) + index() * scores, scores, 0.0F);
  }

  Matrix input(ops::AttentionInput which) const {
    const Layout& layout = sizes_.inputs[which];
    const Shape& strides = layout.strides;
    const Matrix heads{buffers_.in<float>(which), strides[0], strides[1], is_half(layout.dtype)};
    const bool is_bias = which == kScoreBias;
    const int64_t row = sizes_.is_packed && !is_bias ? 0 : at_.row;
    const Matrix head{heads.from(row, at_.head).data, strides[2], strides[3], heads.is_half};
    return is_bias ? head.from(at_.first, at_.first) : head.from(at_.start, 0);
  }

  Matrix stored_output(int which, int64_t length, int64_t width) const {
    const Matrix all{buffers_.out<float>(which), sizes_.heads * width, 1, is_half(sizes_.result)};
    return all.from(sizes_.is_packed ? at_.start : at_.row * length, at_.head * width);
  }

  RowSpan output(int which, int64_t length, int64_t width) const {
    const Matrix stored = stored_output(which, length, width);
    return {const_cast<float*>(stored.data), stored.row_stride};
  }

  RowSpan scores() const { return {floats_ + places_.scores, sizes_.score_stride}; }
  RowSpan scores_grad() const { return {floats_ + places_.scores_grad, sizes_.score_stride}; }

  // Where a row starts among the scores of all the heads.
  int64_t position(const Block& block, int64_t row, int64_t queries) const {
    return (index() * queries + at_.first + block.first + row) *
               sizes_.inputs[kScoreBias].shape[3] +
           at_.first;
  }

  void pack(const PackedProduct& product, Matrix b, double scale, int64_t place) const {
    product.pack(b, floats_ + place);
    if (scale != 1) product.scale(floats_ + place, static_cast<float>(scale));
  }

  void pack_keys(const PackedProduct& product, Matrix keys, int64_t place) const {
    pack(product, keys, sizes_.settings.scale, place);
  }

  // Keys that a causal or padding mask hides from the whole block are skipped.
  template <class Body>
  void for_each_block(const Body& body) const {
    const Matrix bias = input(kScoreBias);
    const int64_t count = ceil_div(sizes_.queries, kMostRows);
    for (int64_t i = 0; i < count; ++i) {
      const Range rows = part_of(sizes_.queries, count, i, kTileRows);
      int64_t keys = bias.column_stride == 1 ? std::min<int64_t>(sizes_.keys, 1) : sizes_.keys;
      for (int64_t row = rows.end - 1; row >= rows.begin && keys < sizes_.keys; --row) {
        keys += sizes_.loops->visible_width(bias.from(row, keys).data, sizes_.keys - keys);
      }
      body(Block{rows.begin, rows.size(), keys});
    }
  }

  void multiply_across(const PackedProduct& product, const Block& block, ops::AttentionInput left,
                       int64_t place, RowSpan result) const {
    product.multiply({.a = input(left).from(block.first, 0),
                      .rows = block.rows,
                      .packed = floats_ + place,
                      .c = result,
                      .ahead = ahead_},
                     product.panels_for(block.keys));
  }

  void multiply_scores(const Block& block) const {
    multiply_across(sizes_.keys_across, block, kQueries, places_.keys_across, scores());
  }

  // A row of an input, gathered if its elements lie apart. Two of the output's width fit at once.
  const float* dense_row(Matrix x, int64_t row, int64_t width, int64_t slot = 0) const {
    if (x.column_stride == 1 && !x.is_half) return x.from(row, 0).data;
    float* copy = floats_ + places_.rows + slot * width;
    // Only the output may have 16 bits, and its rows are contiguous.
    if (x.is_half) return sizes_.half->widen(x.from(row, 0).data, copy, width), copy;
    if (x.column_stride == 0 && width > 0)
      return std::fill_n(copy, width, *x.from(row, 0).data) - width;
    for (int64_t i = 0; i < width; ++i) copy[i] = *x.from(row, i).data;
    return copy;
  }

  float* per_query(int output, const Block& block) const {
    const int64_t earlier_heads = sizes_.is_packed ? at_.head : index();
    return buffers_.out<float>(output) + earlier_heads * sizes_.inputs[kQueries].shape[2] +
           at_.start + block.first;
  }

  float dropout_gain() const { return static_cast<float>(sizes_.settings.dropout_gain()); }

  // Its dropout draws what one of the whole scores would.
  ScoreRow score_row(const Block& block, int64_t row) const {
    return {scores()[row], block.keys, static_cast<float>(sizes_.settings.dropout_rate),
            random_key_, position(block, row, sizes_.all_queries)};
  }

  // Two sweeps over the rows, so that no row waits for its own greatest score.
  void exponentiate_scores(const Block& block) const {
    multiply_scores(block);
    const Matrix bias = input(kScoreBias).from(block.first, 0);
    float* shifts = per_query(1, block);
    for (int64_t row = 0; row < block.rows; ++row) {
      const float top =
          sizes_.loops->add_bias(scores()[row], dense_row(bias, row, block.keys), block.keys);
      shifts[row] = top == -std::numeric_limits<float>::infinity() ? 0 : top;
    }
    const bool zero_if_masked = sizes_.settings.masked_rows == ops::MaskedRows::kZero;
    float* inverse_totals = per_query(2, block);
    for (int64_t row = 0; row < block.rows; ++row) {
      const float total = sizes_.loops->exponentiate(score_row(block, row), shifts[row]);
      inverse_totals[row] = total == 0 && zero_if_masked ? 0 : 1 / total;
    }
  }

  // Leaves the probabilities, after dropout, in place of the scores.
  void differentiate_scores(const Block& block) const {
    multiply_scores(block);
    multiply_across(sizes_.values_across, block, kOutputGrad, places_.values, scores_grad());
    const auto rows_of = [&](ops::AttentionInput which) {
      return input(which).from(block.first, 0);
    };
    const Matrix y = rows_of(kOutput), g = rows_of(kOutputGrad), bias = rows_of(kScoreBias);
    const Matrix shifts = rows_of(kShift), inverse_totals = rows_of(kInverseTotal);
    const int64_t width = sizes_.value_width;
    for (int64_t row = 0; row < block.rows; ++row) {
      const RowTotals totals{
          *shifts.from(row, 0).data, *inverse_totals.from(row, 0).data, dropout_gain(),
          sizes_.loops->dot(dense_row(y, row, width), dense_row(g, row, width, 1), width)};
      float* grad = scores_grad()[row];
      sizes_.loops->differentiate(score_row(block, row), dense_row(bias, row, block.keys), totals,
                                  grad);
      if (!sizes_.settings.gives_bias_gradient) continue;
      float* bias_grad = buffers_.out<float>(kScoreBias) +
                         position(block, row, sizes_.inputs[kScoreBias].shape[2]);
      std::fill_n(std::copy_n(grad, block.keys, bias_grad), sizes_.keys - block.keys, 0.0F);
    }
  }

  // total += scale * weights^T (the block's rows of an input)
  void add_to_keys(const Block& block, RowSpan weights, ops::AttentionInput which, double scale,
                   RowSpan total) const {
    const PackedProduct product =
        sizes_.widest_block.resized(block.rows, sizes_.inputs[which].shape[3]);
    pack(product, input(which).from(block.first, 0), scale, places_.block);
    product.multiply({.a = weights.matrix().transposed(),
                      .rows = block.keys,
                      .packed = floats_ + places_.block,
                      .c = total,
                      .accumulate = true,
                      .ahead = ahead_});
  }

  HeadPlace at_;
  Sizes sizes_;
  const Places& places_;
  Buffers buffers_;
  float* floats_;
  Lookahead* ahead_;
  uint64_t random_key_ =
      derive_key(*buffers_.in<uint64_t>(kRandomKey), sizes_.settings.dropout_stream);
};

template <bool kBackward>
Kernel prepare(const Signature& signature, ThreadPool& pool) {
  const auto inputs = std::make_shared<std::vector<Layout>>(signature.inputs);
  const Sizes sizes{ops::AttentionSettings::from(signature.attrs()),
                    *inputs,
                    std::max(signature.inputs[kScoreBias].shape[2], signature.dims[0]),
                    signature.attrs().dtype,
                    signature.outputs[0].dtype,
                    pool.threads()};
  const Places places(sizes, kBackward);
  const int64_t heads = signature.inputs[kScoreBias].shape[0] * sizes.heads;
  const Tasks tasks(pool, heads, signature.inputs[kScoreBias].size() * 16);
  return {[=, &pool, kept = inputs](Buffers buffers, std::byte* scratch) {
            pool.run(tasks.count(), [&](int64_t task, int thread) {
              float* floats = reinterpret_cast<float*>(scratch) + thread * places.end;
              const Range own = part_of(heads, tasks.count(), task);
              Lookahead ahead;
              for (int64_t index = own.begin; index < own.end; ++index) {
                if (index + 1 < heads)
                  Head(sizes, places, buffers, index + 1, floats, ahead).fetch(kBackward);
                const Head head(sizes, places, buffers, index, floats, ahead);
                kBackward ? head.backward() : head.forward();
              }
            });
          },
          float_bytes(pool.threads() * places.end)};
}

bool reads_16_bits(const Node& node, int input) {
  return is_half(node.attrs.dtype) && (input <= kValues || input == kOutput);
}

const bool kAdded = add_kernels({
    {.op = ONNXTRAIN_FOR_OP(kAttention),
     .prepare = prepare<false>,
     .strided_inputs = kAllInputs,
     .reads_16_bits = reads_16_bits,
     .writes_16_bits = [](const Node& node,
                          int output) { return is_half(node.attrs.dtype) && output == 0; }},
    {.op = ONNXTRAIN_FOR_OP(kAttentionGrad),
     .prepare = prepare<true>,
     .strided_inputs = kAllInputs,
     .reads_16_bits = reads_16_bits},
});

}  // namespace
}  // namespace onnxtrain::cpu

#include "cpu/cache.h"
#include "cpu/kernels.h"
#include "cpu/packed_product.h"
#include "cpu/stage.h"
#include "ops/conv.h"
#include "ops/fused.h"
#include "ops/norm.h"

// The images are cut into chunks that fit in the L2 cache, and all the stages run on one chunk
// before the next. An array that only passes between them holds just that chunk, in the thread's
// own memory.
namespace onnxtrain::cpu {
namespace {

constexpr size_t kMostArguments = 256;

class Pipeline {
 public:
  Pipeline(const Signature& signature, ThreadPool& pool)
      : pool_(&pool), arrays_(signature.attrs().body->value_count()) {
    const Graph& body = *signature.attrs().body;
    for (int i = 0; i < std::ssize(body.inputs()); ++i) arrays_[body.inputs()[i].id()].input = i;
    for (int i = 0; i < std::ssize(body.outputs); ++i) {
      Array& array = arrays_[body.outputs[i].id()];
      array.output = i;
      if (const DType stored = signature.outputs[i].dtype; stored != body.outputs[i].dtype())
        array.half = &half_loops(stored);
    }
    for (const Node& node : body.nodes()) {
      if (node.op != &kInput) add_member(node, signature);
    }
    choose_chunks();
    place_arrays();
  }

  int64_t scratch_bytes() const { return stage_bytes_ + pool_->threads() * thread_bytes_; }

  void operator()(Buffers buffers, std::byte* scratch) const {
    for_each_stage(buffers, scratch, 0, [](const Stage& stage, const Stage::Context& context) {
      stage.prepare(context);
    });
    pool_->run(tasks_, [&](int64_t task, int thread) {
      for_each_stage(buffers, scratch, task, [](const Stage& stage, const Stage::Context& context) {
        stage.begin_task(context);
      });
      const Range chunks = part_of(chunks_, tasks_, task);
      Lookahead ahead;
      for (int64_t chunk = chunks.begin; chunk < chunks.end; ++chunk) {
        look_ahead(buffers, chunk, ahead);
        run_chunk(buffers, scratch,
                  {task, chunk, scratch + stage_bytes_ + thread * thread_bytes_, &ahead});
      }
      for_each_stage(buffers, scratch, task, [](const Stage& stage, const Stage::Context& context) {
        stage.end_task(context);
      });
    });
    for_each_stage(buffers, scratch, 0, [&](const Stage& stage, const Stage::Context& context) {
      stage.finish(context, tasks_);
    });
  }

 private:
  // One of the body's values: an input, an output or else local.
  struct Array {
    int input = -1, output = -1;
    int maker = -1;  // Which member.
    int64_t pixel_bytes = 0;
    int64_t place = 0;  // In a thread's memory.

    const HalfLoops* half = nullptr;  // For an output in 16 bits, whose floats are local.

    bool is_in_memory() const { return input >= 0 || output >= 0; }
    bool is_local() const { return !is_in_memory() || half != nullptr; }
  };
  struct Member {
    const Node* node;
    StagePointer stage;
    int64_t line;  // The pixels that chunks are multiples of.
    int64_t scratch_at = 0;
    // If windows read what it makes: all those that read it, which decide the pixels that it makes.
    std::vector<int> readers{};
  };
  // An image in memory, and the first member to touch it.
  struct Stream {
    Value value;
    int64_t member;
    bool has_reach;
    int64_t channels;
    bool is_half;
  };
  struct Turn {
    int64_t task = 0, chunk = 0;
    std::byte* locals = nullptr;
    Lookahead* ahead = nullptr;
  };
  using Arguments = std::array<void*, kMostArguments>;

  static bool reads_windows(const Node& node) {
    return rule_for(node)->streaming(node) == Streaming::kWindows;
  }

  void add_member(const Node& node, const Signature& whole) {
    Signature signature = dense_signature(node, *whole.binding);
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      Array& array = arrays_[node.inputs[i].id()];
      if (array.input >= 0) signature.inputs[i] = whole.inputs[array.input];
    }
    const auto note = [&](Value value, const Layout& layout) {
      if (layout.rank() < 2) return;
      arrays_[value.id()].pixel_bytes =
          layout.shape.back() * static_cast<int64_t>(size_of(layout.dtype));
    };
    for (const Value output : node.outputs()) {
      arrays_[output.id()].maker = static_cast<int>(members_.size());
      note(output, signature.outputs[output.index()]);
    }
    const Shape& images = node.op == &ops::kFused            ? signature.dims
                          : node.op == &ops::kConvWeightGrad ? signature.inputs[1].shape
                          : node.op == &ops::kMoments        ? signature.inputs[0].shape
                                                             : signature.outputs[0].shape;
    members_.push_back(
        {&node, rule_for(node)->make_stage(signature), std::max<int64_t>(images.end()[-2], 1)});
    add_streams(signature, members_.back().stage->sizes().pixels);
  }

  // Counts the images that the last member brings into the cache.
  void add_streams(const Signature& signature, int64_t pixels) {
    const Node& node = *signature.node;
    const auto add = [&](Value value, const Layout& layout, bool has_reach) {
      const bool is_image =
          layout.rank() > 2 && (has_reach || layout.size() == pixels * layout.shape.back());
      if (!is_image || std::ranges::count(streams_, value, &Stream::value) > 0) return;
      bytes_ += layout.byte_size();
      const Array& array = arrays_[value.id()];
      if (!array.is_in_memory() || value.dtype() != DType::kFloat32 || !layout.is_dense()) return;
      streams_.push_back({value, std::ssize(members_) - 1, has_reach, layout.shape.back(),
                          array.half != nullptr || is_half(layout.dtype)});
    };
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (node.inputs[i].is(kInput))
        add(node.inputs[i], signature.inputs[i], i == 0 && reads_windows(node));
    }
    for (const Value output : node.outputs()) add(output, signature.outputs[output.index()], false);
  }

  void choose_chunks() {
    const bool has_windows =
        std::ranges::any_of(members_, [](const Member& m) { return reads_windows(*m.node); });
    int64_t lines = 1;
    int64_t work = 0;
    int64_t tasks_per_thread = 4;
    for (Member& member : members_) {
      const Stage::Sizes& sizes = member.stage->sizes();
      if (!has_windows) member.line = 2 * kTileRows;
      lines = std::max(lines, ceil_div(sizes.pixels, member.line));
      work += sizes.work;
      tasks_per_thread = std::min(tasks_per_thread, sizes.tasks_per_thread);
    }
    tasks_ = Tasks(*pool_, lines, work, tasks_per_thread).count();
    // Windows make the lines between two chunks twice, so their chunks are larger.
    const int64_t chunk_bytes = has_windows ? cache_bytes() : cache_bytes() / 2;
    chunks_ =
        std::min(round_up(std::max<int64_t>(ceil_div(bytes_, chunk_bytes), 1), tasks_), lines);
  }

  // Those of the members after it must be known.
  void find_readers(Member& maker) {
    bool overlaps = false;
    for (int i = 0; i < std::ssize(members_); ++i) {
      const Node& reader = *members_[i].node;
      if (std::ranges::count(reader.inputs, maker.node->output()) == 0) continue;
      overlaps = overlaps || !members_[i].readers.empty() ||
                 (reads_windows(reader) && reader.inputs[0] == maker.node->output());
      maker.readers.push_back(i);
    }
    if (!overlaps) maker.readers.clear();
  }

  void place_arrays() {
    for (auto maker = members_.rbegin(); maker != members_.rend(); ++maker) find_readers(*maker);
    for (Member& member : members_) {
      member.scratch_at =
          std::exchange(stage_bytes_, stage_bytes_ + member.stage->scratch_bytes(tasks_));
      int64_t most_pixels = 0;
      for (int64_t chunk = 0; chunk < chunks_; ++chunk)
        most_pixels = std::max(most_pixels, ranges_.emplace_back(pixels_of(member, chunk)).size());
      for (const Value output : member.node->outputs()) {
        Array& array = arrays_[output.id()];
        if (!array.is_local()) continue;
        array.place = std::exchange(
            thread_bytes_, thread_bytes_ + round_up(most_pixels * array.pixel_bytes, kAlignment));
      }
    }
  }

  Range pixels_of(const Member& member, int64_t chunk) const {
    if (member.readers.empty())
      return part_of(member.stage->sizes().pixels, chunks_, chunk, member.line);
    Range all;
    for (const int index : member.readers) {
      const Member& reader = members_[index];
      const Range own = pixels_of(reader, chunk);
      for (size_t i = 0; own.size() > 0 && i < reader.node->inputs.size(); ++i) {
        if (reader.node->inputs[i] != member.node->output()) continue;
        const Range read = i == 0 ? reader.stage->reach(own) : own;
        all = all.size() == 0 ? read
                              : Range{std::min(all.begin, read.begin), std::max(all.end, read.end)};
      }
    }
    return all;
  }

  // A local array gets the address that its first pixel would have if it were whole.
  void* address_of(Value value, Buffers buffers, const Turn& turn) const {
    const Array& array = arrays_[value.id()];
    if (array.input >= 0) return buffers.inputs[array.input];
    if (!array.is_local()) return buffers.outputs[array.output];
    if (turn.locals == nullptr) return nullptr;
    return turn.locals + array.place -
           ranges_[array.maker * chunks_ + turn.chunk].begin * array.pixel_bytes;
  }

  Stage::Context context_of(const Member& member, Buffers buffers, std::byte* scratch,
                            const Turn& turn, Arguments& arguments) const {
    const Node& node = *member.node;
    void** next = arguments.data();
    for (const Value input : node.inputs) *next++ = address_of(input, buffers, turn);
    for (int i = 0; i < std::ssize(node.types); ++i)
      next[i] = address_of(node.output(i), buffers, turn);
    Stage::Context context =
        member.stage->context({arguments.data(), next}, scratch + member.scratch_at, turn.task);
    context.ahead = turn.ahead;
    return context;
  }

  template <class Visit>
  void for_each_stage(Buffers buffers, std::byte* scratch, int64_t task, const Visit& visit) const {
    Arguments arguments;  // NOLINT(*-member-init): filled for each member.
    for (const Member& member : members_)
      visit(*member.stage, context_of(member, buffers, scratch, {task}, arguments));
  }

  // Fetches the next chunk of the images, in a little less time than the last chunk took.
  void look_ahead(Buffers buffers, int64_t chunk, Lookahead& ahead) const {
    const int64_t time = ahead.elapsed();
    ahead.clear();
    for (size_t i = 0; chunk + 1 < chunks_ && i < streams_.size(); ++i) {
      const auto [value, member, has_reach, channels, is_half] = streams_[i];
      const auto pixels_in = [&](int64_t which) {
        const Range own = ranges_[member * chunks_ + which];
        return has_reach && own.size() > 0 ? members_[member].stage->reach(own) : own;
      };
      const Range next = pixels_in(chunk + 1);
      const int64_t first = std::max(next.begin, pixels_in(chunk).end);
      const Array& array = arrays_[value.id()];
      const float* data =
          array.input >= 0 ? buffers.in<float>(array.input) : buffers.out<float>(array.output);
      ahead.add(region_of({data, 0, 1, is_half}, {0, 1}, {first * channels, next.end * channels}));
    }
    ahead.spread_over(time * 3 / 4);
  }

  void run_chunk(Buffers buffers, std::byte* scratch, const Turn& turn) const {
    Arguments arguments;  // NOLINT(*-member-init): filled for each member.
    for (int64_t i = 0; i < std::ssize(members_); ++i) {
      const Range pixels = ranges_[i * chunks_ + turn.chunk];
      if (pixels.size() == 0) continue;
      members_[i].stage->run(context_of(members_[i], buffers, scratch, turn, arguments), pixels);
      narrow_outputs(*members_[i].node, buffers, turn, pixels);
    }
  }

  void narrow_outputs(const Node& node, Buffers buffers, const Turn& turn, Range pixels) const {
    for (int i = 0; i < std::ssize(node.types); ++i) {
      const Array& array = arrays_[node.output(i).id()];
      if (array.half == nullptr) continue;
      const int64_t channels = array.pixel_bytes / float_bytes(1);
      array.half->narrow(reinterpret_cast<const float*>(turn.locals + array.place),
                         buffers.out<uint16_t>(array.output) + pixels.begin * channels,
                         pixels.size() * channels);
    }
  }

  ThreadPool* pool_;
  std::vector<Array> arrays_;
  std::vector<Member> members_;
  std::vector<Range> ranges_;  // The pixels of each member in each chunk.
  std::vector<Stream> streams_;
  int64_t bytes_ = 0;
  int64_t tasks_ = 1, chunks_ = 1;
  int64_t stage_bytes_ = 0, thread_bytes_ = 0;
};

Kernel prepare(const Signature& signature, ThreadPool& pool) {
  Pipeline pipeline(signature, pool);
  const int64_t scratch_bytes = pipeline.scratch_bytes();
  return {std::move(pipeline), scratch_bytes};
}

bool reads_16_bits(const Node& node, int input) {
  const Graph& body = *node.attrs.body;
  return std::ranges::all_of(body.nodes(), [&](const Node& member) {
    return member.op == &ops::kFused ||
           std::ranges::count(member.inputs, body.inputs()[input]) == 0;
  });
}

const bool kAdded = add_kernels({{
    .op = ONNXTRAIN_FOR_OP(kPipeline),
    .prepare = prepare,
    .any_dtype = true,
    .strided_inputs = kAllInputs,
    .reads_16_bits = reads_16_bits,
    .writes_16_bits = [](const Node& node,
                         int output) { return ops::is_image(node.attrs.body->outputs[output]); },
}});

}  // namespace
}  // namespace onnxtrain::cpu

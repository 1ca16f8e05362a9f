#include "runtime/arena_layout.h"

#include "base/memory.h"
#include "base/shape.h"

namespace onnxtrain {
namespace {

int64_t padded(int64_t bytes) { return round_up(std::max<int64_t>(bytes, 1), kAlignment); }

}  // namespace

int64_t ArenaLayout::take(int64_t bytes) {
  bytes = padded(bytes);
  if (const auto fit = gaps_by_size_.lower_bound({bytes, 0}); fit != gaps_by_size_.end()) {
    const auto [size, offset] = *fit;
    remove_gap(offset, size);
    if (size > bytes) add_gap(offset + bytes, size - bytes);
    return offset;
  }
  int64_t offset = end_;
  if (!gap_at_.empty() && gap_at_.rbegin()->first + gap_at_.rbegin()->second == end_) {
    offset = gap_at_.rbegin()->first;
    remove_gap(offset, end_ - offset);
  }
  end_ = offset + bytes;
  return offset;
}

void ArenaLayout::give_back(int64_t offset, int64_t bytes) {
  bytes = padded(bytes);
  if (const auto next = gap_at_.find(offset + bytes); next != gap_at_.end()) {
    bytes += next->second;
    remove_gap(next->first, next->second);
  }
  if (const auto next = gap_at_.lower_bound(offset); next != gap_at_.begin()) {
    const auto [start, size] = *std::prev(next);
    if (start + size == offset) {
      remove_gap(start, size);
      offset = start;
      bytes += size;
    }
  }
  add_gap(offset, bytes);
}

void ArenaLayout::add_gap(int64_t offset, int64_t bytes) {
  gap_at_[offset] = bytes;
  gaps_by_size_.emplace(bytes, offset);
}

void ArenaLayout::remove_gap(int64_t offset, int64_t bytes) {
  gap_at_.erase(offset);
  gaps_by_size_.erase({bytes, offset});
}

}  // namespace onnxtrain

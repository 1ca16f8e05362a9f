#pragma once

#include <cstdint>
#include <map>
#include <set>

namespace onnxtrain {

// Hands out aligned offsets in one block of memory, by best fit, as a run would need them.
class ArenaLayout {
 public:
  int64_t take(int64_t bytes);
  void give_back(int64_t offset, int64_t bytes);

  // The size that the block must have.
  int64_t peak() const { return end_; }

 private:
  void add_gap(int64_t offset, int64_t bytes);
  void remove_gap(int64_t offset, int64_t bytes);

  std::map<int64_t, int64_t> gap_at_;
  std::set<std::pair<int64_t, int64_t>> gaps_by_size_;
  int64_t end_ = 0;
};

}  // namespace onnxtrain

#pragma once

#include <array>
#include <cstdint>

// The transforms of Winograd's F(4x4, 3x3) and F(2x2, 5x5). A patch of 6x6 pixels and a kernel each
// become 36 points, whose products give a tile of results. Each loop runs across the channels.
namespace onnxtrain::cpu {

constexpr int kWinogradPatch = 6;
constexpr int kWinogradPoints = kWinogradPatch * kWinogradPatch;

// The 36 arrays of a transform, `stride` floats apart. Each has room for whole vectors.
struct Points {
  float* first;
  int64_t stride;

  Points from(int64_t offset) const { return {first + offset, stride}; }
  float* operator[](int64_t point) const { return first + point * stride; }
};

// The addresses of a square's pixels, or of a kernel's taps, line by line.
using Square = std::array<float*, kWinogradPoints>;

struct WinogradLoops {
  void (*from_patch)(const Square& pixels, int64_t channels, Points points);
  void (*from_kernel)(const Square& taps, int64_t channels, Points points);
  // `bias` may be null.
  void (*to_tile)(Points points, int64_t channels, const float* bias, const Square& pixels);
  // The transposes of the last two, for the gradient of the weights.
  void (*from_tile)(const Square& pixels, int64_t channels, Points points);
  void (*to_kernel)(Points points, int64_t channels, bool accumulate, const Square& taps);
};

// For kernels whose side is 3 or 5.
const WinogradLoops& winograd_loops(int64_t side);

}  // namespace onnxtrain::cpu

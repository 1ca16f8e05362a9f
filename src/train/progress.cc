#include "train/progress.h"

#include <unistd.h>

#include <cstdio>
#include <utility>

#include "base/error.h"

namespace onnxtrain {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view kClearLine = "\r\x1b[K";
// With the rest of the line, it fits 80 columns.
constexpr int64_t kBarWidth = 10;

std::string describe(const Metrics& metrics) {
  const std::string loss = text("loss {:#.4g}", metrics.loss);
  return metrics.accuracy ? text("{} accuracy {:.2f}%", loss, *metrics.accuracy * 100) : loss;
}

double seconds_since(std::chrono::steady_clock::time_point start) {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

Console Console::standard_error() {
  return {[](std::string_view written) { std::fwrite(written.data(), 1, written.size(), stderr); },
          isatty(STDERR_FILENO) != 0};
}

Progress::Progress(const Console& console, int64_t epochs, int64_t rows, int64_t rows_left)
    : console_(console), epochs_(epochs), rows_(rows), rows_left_(rows_left) {}

Progress::~Progress() {
  try {
    if (bar_is_shown_) console_.write("\n");
  } catch (...) {  // NOLINT(bugprone-empty-catch): the error that ended the run matters more.
  }
}

void Progress::start_epoch(int64_t epoch) {
  epoch_ = epoch;
  rows_in_epoch_ = 0;
  epoch_started_ = Clock::now();
}

double Progress::seconds() const { return seconds_since(epoch_started_); }

std::string Progress::heading() const { return text("epoch {}/{}", epoch_, epochs_); }

std::string Progress::time_left() const {
  const double pace =
      seconds_since(started_) / static_cast<double>(std::max<int64_t>(rows_done_, 1));
  const auto left = static_cast<int64_t>(pace * static_cast<double>(rows_left_ - rows_done_));
  return left < 3600 ? text("{}:{:02} left", left / 60, left % 60)
                     : text("{}h{:02} left", left / 3600, left / 60 % 60);
}

void Progress::advance(int64_t batch_rows, int64_t row, const Metrics& metrics) {
  rows_done_ += batch_rows;
  rows_in_epoch_ += batch_rows;
  if (!console_.write || Clock::now() - last_shown_ < (console_.is_terminal ? 100ms : 10s)) return;
  last_shown_ = Clock::now();
  const std::string status = text("{} {:.0f} samples/s {}", describe(metrics),
                                  static_cast<double>(rows_in_epoch_) / seconds(), time_left());
  if (!console_.is_terminal) return say(text("{} {}% {}", heading(), row * 100 / rows_, status));
  const int64_t filled = row * kBarWidth / rows_;
  // Wrapping is off while the bar is drawn, so a narrow terminal cuts it instead of scrolling.
  console_.write(text("{}\x1b[?7l{}/{} [{}{}] {}\x1b[?7h", kClearLine, epoch_, epochs_,
                      std::string(filled, '#'), std::string(kBarWidth - filled, '.'), status));
  bar_is_shown_ = true;
}

void Progress::finish_epoch(const EpochRecord& record) {
  const std::string validation =
      record.validation ? text(" | validation {}", describe(*record.validation)) : "";
  const std::string skipped =
      record.skipped_steps == 0
          ? ""
          : text(" | skipped {} step{}, loss scale {}", record.skipped_steps,
                 record.skipped_steps == 1 ? "" : "s", record.loss_scale.value_or(1));
  say(text("{} {}{}{} | {:.0f} samples/s {}", heading(), describe(record.training), validation,
           skipped, static_cast<double>(rows_in_epoch_) / record.seconds, time_left()));
}

void Progress::say(const std::string& line) {
  if (console_.write)
    console_.write(text("{}{}\n", std::exchange(bar_is_shown_, false) ? kClearLine : "", line));
  last_shown_ = Clock::now();
}

}  // namespace onnxtrain

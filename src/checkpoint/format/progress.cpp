#include "checkpoint/format/progress.hpp"

#include <unistd.h>

#include <algorithm>
#include <tuple>
#include <utility>

#include "checkpoint/format/fail.hpp"

namespace shoal::checkpoint {
namespace {

constexpr auto kQuietStart = std::chrono::seconds(1);
constexpr auto kRedrawInterval = std::chrono::milliseconds(250);

}  // namespace

Progress::Progress(std::string title, std::int64_t total_bytes)
    : title_(std::move(title)), total_(total_bytes), next_(std::chrono::steady_clock::now() + kQuietStart) {
  if (title_.empty() || total_ == 0) return;
  // A launcher may relay a rank's errors and leave only its output on the terminal.
  for (const int descriptor : {STDOUT_FILENO, STDERR_FILENO}) {
    if (::isatty(descriptor) != 0) terminal_ = descriptor;
  }
}

Progress::~Progress() {
  if (shown_columns_ > 0) show("");
}

void Progress::advance(std::int64_t bytes) {
  done_ += bytes;
  if (terminal_ < 0) return;
  const auto now = std::chrono::steady_clock::now();
  if (now < next_) return;
  next_ = now + kRedrawInterval;
  show(concat("shoal: ", title_, ": ", done_ * 100 / total_, "% (", done_ >> 20, " of ", total_ >> 20, " MiB)"));
}

void Progress::show(const std::string& line) {
  std::string text = line;
  text.resize(std::max(line.size(), std::exchange(shown_columns_, line.size())), ' ');
  // The cursor goes back, so that whatever is printed next starts at the margin.
  text = '\r' + text + '\r';
  std::ignore = ::write(terminal_, text.data(), text.size());
}

}  // namespace shoal::checkpoint

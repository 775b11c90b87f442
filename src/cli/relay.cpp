#include "cli/relay.hpp"

#include <poll.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <utility>

namespace shoal::cli {
namespace {

// A prompt or a progress bar has no newline, so an unfinished line is held only this long, and only up to this size.
constexpr std::chrono::milliseconds kLongestHold{200};
constexpr std::size_t kLargestHold = std::size_t{1} << 20;

bool write_fully(int descriptor, std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = ::write(descriptor, text.data(), text.size());
    if (written >= 0) {
      text.remove_prefix(static_cast<std::size_t>(written));
    } else if (errno == EAGAIN) {
      pollfd writable{descriptor, POLLOUT, 0};
      poll(&writable, 1, -1);
    } else if (errno != EINTR) {
      return false;
    }
  }
  return true;
}

}  // namespace

Descriptor Relay::open(int destination, std::string label) {
  Pipe pipe;
  sources_.push_back({.pipe = std::move(pipe.reader), .destination = destination, .label = std::move(label)});
  return std::move(pipe.writer);
}

void Relay::run() {
  std::vector<pollfd> polled(sources_.size());
  while (std::ranges::any_of(sources_, [](const Source& source) { return static_cast<bool>(source.pipe); })) {
    std::ranges::transform(sources_, polled.begin(), [](const Source& s) { return pollfd{s.pipe.get(), POLLIN, 0}; });
    const bool holding = std::ranges::any_of(sources_, [](const Source& source) { return !source.held.empty(); });
    poll(polled.data(), polled.size(), holding ? static_cast<int>(kLongestHold.count()) : -1);
    for (std::size_t i = 0; i < sources_.size(); ++i) {
      Source& source = sources_[i];
      if (polled[i].revents != 0) read(source);
      if (!source.pipe || source.held.size() > kLargestHold || Clock::now() - source.held_since >= kLongestHold) {
        emit(source, std::exchange(source.held, {}));
      }
    }
  }
  if (unfinished_[STDERR_FILENO] != nullptr) write_fully(STDERR_FILENO, "\n");
}

void Relay::read(Source& source) {
  std::array<char, 65536> buffer;
  const ssize_t count = ::read(source.pipe.get(), buffer.data(), buffer.size());
  if (count <= 0) {
    if (count == 0 || errno != EINTR) source.pipe.close();
    return;
  }
  const std::string_view fresh(buffer.data(), static_cast<std::size_t>(count));
  const std::size_t whole = fresh.rfind('\n') + 1;
  if (whole > 0) emit(source, std::exchange(source.held, {}).append(fresh.substr(0, whole)));
  if (source.held.empty()) source.held_since = Clock::now();
  source.held += fresh.substr(whole);
}

void Relay::emit(Source& source, std::string_view text) {
  if (text.empty()) return;
  const Source*& unfinished = unfinished_[source.destination];
  std::string output = unfinished != nullptr && unfinished != &source ? "\n" : "";
  bool at_line_start = unfinished != &source;
  for (const char character : text) {
    if (at_line_start && character != '\r') output += source.label;
    output += character;
    at_line_start = character == '\n' || (character == '\r' && at_line_start);
  }
  unfinished = text.back() == '\n' ? nullptr : &source;
  // With no one left to read, the rank gets the SIGPIPE that it would get without a launcher.
  if (!write_fully(source.destination, output)) source.pipe.close();
}

}  // namespace shoal::cli

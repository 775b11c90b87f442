#include "cli/relay.hpp"

#include <poll.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <utility>
#include <vector>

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

Descriptor Relay::open(int destination, std::int64_t writer) {
  Pipe pipe;
  const std::scoped_lock lock(mutex_);
  if (opened_.empty()) write_fully(changed_.writer.get(), "+");
  opened_.push_back({.pipe = std::move(pipe.reader), .destination = destination, .writer = writer});
  return std::move(pipe.writer);
}

void Relay::label(std::int64_t writer, std::optional<int> rank) {
  const std::scoped_lock lock(mutex_);
  ranks_[writer] = rank;
}

std::string Relay::label_of(const Source& source) {
  const std::scoped_lock lock(mutex_);
  const std::optional<int> rank = ranks_[source.writer];
  if (rank == 0 && source.destination == STDOUT_FILENO) return "";
  return rank ? "[rank " + std::to_string(*rank) + "] " : "[spare] ";
}

void Relay::run() {
  while (changed_.reader || std::ranges::any_of(sources_, [](const Source& s) { return static_cast<bool>(s.pipe); })) {
    sources_.remove_if(
        [&](const Source& source) { return !source.pipe && unfinished_[source.destination] != &source; });
    std::vector<pollfd> polled{{changed_.reader.get(), POLLIN, 0}};
    for (const Source& source : sources_) polled.push_back({source.pipe.get(), POLLIN, 0});
    const bool holding = std::ranges::any_of(sources_, [](const Source& source) { return !source.held.empty(); });
    poll(polled.data(), polled.size(), holding ? static_cast<int>(kLongestHold.count()) : -1);
    auto news = polled.begin();
    for (Source& source : sources_) {
      if ((++news)->revents != 0) read(source);
      if (!source.pipe || source.held.size() > kLargestHold || Clock::now() - source.held_since >= kLongestHold) {
        emit(source, std::exchange(source.held, {}));
      }
    }
    if (polled[0].revents == 0) continue;
    if (char sign = 0; ::read(changed_.reader.get(), &sign, 1) == 0) changed_.reader = {};
    const std::scoped_lock lock(mutex_);
    sources_.splice(sources_.end(), opened_);
  }
  if (unfinished_[STDERR_FILENO] != nullptr) write_fully(STDERR_FILENO, "\n");
}

void Relay::read(Source& source) {
  std::array<char, 65536> buffer;
  const ssize_t count = ::read(source.pipe.get(), buffer.data(), buffer.size());
  if (count <= 0) {
    if (count == 0 || errno != EINTR) source.pipe = {};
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
  const std::string label = label_of(source);
  bool at_line_start = unfinished != &source;
  for (const char character : text) {
    if (at_line_start && character != '\r') output += label;
    output += character;
    at_line_start = character == '\n' || (character == '\r' && at_line_start);
  }
  unfinished = text.back() == '\n' ? nullptr : &source;
  // With no one left to read, the rank gets the SIGPIPE that it would get without a launcher.
  if (!write_fully(source.destination, output)) source.pipe = {};
}

}  // namespace shoal::cli

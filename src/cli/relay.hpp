#pragma once

#include <chrono>
#include <cstdint>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "cli/posix.hpp"

namespace shoal::cli {

/// Copies the ranks' output to this process's, with a label before each line and no line inside another.
class Relay {
 public:
  /// Returns the descriptor whose bytes will go to `destination`. `writer` is any number, for label().
  Descriptor open(int destination, std::int64_t writer);
  /// Rank 0's standard output is the job's, and has no label, so that it can be piped. A spare has no rank.
  void label(std::int64_t writer, std::optional<int> rank);
  /// No more will be opened.
  void close() { changed_.writer = {}; }
  /// Returns after close(), once every descriptor from open() is closed, in all processes. The other methods may be
  /// called meanwhile, by one thread.
  void run();

 private:
  using Clock = std::chrono::steady_clock;
  struct Source {
    Descriptor pipe;
    int destination = -1;
    std::int64_t writer = 0;
    std::string held;  ///< The start of a line whose end has not come.
    Clock::time_point held_since;
  };

  void read(Source& source);
  void emit(Source& source, std::string_view text);

  std::string label_of(const Source& source);

  std::mutex mutex_;
  std::list<Source> opened_;
  std::map<std::int64_t, std::optional<int>> ranks_;
  /// Wakes run() for what has been opened.
  Pipe changed_;

  // These are run()'s own.
  std::list<Source> sources_;
  /// For each destination, the source that left its last line unfinished.
  std::map<int, const Source*> unfinished_;
};

}  // namespace shoal::cli

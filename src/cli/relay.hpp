#pragma once

#include <chrono>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "cli/posix.hpp"

namespace shoal::cli {

/// Copies the ranks' output to this process's, with a label before each line and no line inside another.
class Relay {
 public:
  /// Returns the descriptor whose bytes will go to `destination`.
  Descriptor open(int destination, std::string label);
  /// Returns once every descriptor from open() is closed, in all processes.
  void run();

 private:
  using Clock = std::chrono::steady_clock;
  struct Source {
    Descriptor pipe;
    int destination = -1;
    std::string label;
    std::string held;  ///< The start of a line whose end has not come.
    Clock::time_point held_since;
  };

  void read(Source& source);
  void emit(Source& source, std::string_view text);

  std::vector<Source> sources_;
  /// For each destination, the source that left its last line unfinished.
  std::map<int, const Source*> unfinished_;
};

}  // namespace shoal::cli

#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace shoal::checkpoint {

/// One line on the terminal that says how far a long task has come. It appears only after a second, and is wiped at
/// the end. With no terminal, or no title, nothing is written.
class Progress {
 public:
  Progress(std::string title, std::int64_t total_bytes);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  void advance(std::int64_t bytes);

 private:
  void show(const std::string& line);

  std::string title_;
  std::int64_t total_;
  std::int64_t done_ = 0;
  /// A descriptor, or -1.
  int terminal_ = -1;
  std::chrono::steady_clock::time_point next_;
  std::size_t shown_columns_ = 0;
};

}  // namespace shoal::checkpoint

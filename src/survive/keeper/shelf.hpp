#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "survive/keeper/line.hpp"

namespace shoal::survival {

/// The memory files that a keeper holds, so that they outlive the ranks that made them. It never reads them.
class Shelf {
 public:
  /// Answers Hold, Release, List or Drop.
  void serve(const Descriptor& line, Message request);
  void clear() { files_.clear(); }

 private:
  struct Key {
    std::string name;
    std::int64_t generation = 0;
    std::uint64_t inode = 0;

    auto operator<=>(const Key&) const = default;
  };

  std::map<Key, Descriptor> files_;
};

std::uint64_t inode_of(const Descriptor& file);

}  // namespace shoal::survival

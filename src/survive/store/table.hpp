#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <vector>

// The store in which a run's ranks meet. LibTorch's TCPStore will not do for a recovery: it asks DNS for the name of
// every peer, which can take seconds, and a forked child keeps its sockets open, so that a dead rank looks alive.
namespace shoal::survival {

/// A request or its answer. A request's first field names one of Table's operations.
using Fields = std::vector<std::string>;

inline constexpr std::size_t kLongestFrame = std::size_t{64} << 20;

/// Removes the first frame of comm::codec from `bytes`, if all of it is there. Throws std::invalid_argument if it is
/// malformed.
std::optional<Fields> take_fields(std::string& bytes);

class Table {
 public:
  /// Throws a std::logic_error if the request is malformed.
  ///
  /// | Request                    | Answer                                       |
  /// |----------------------------|----------------------------------------------|
  /// | set KEY VALUE              |                                              |
  /// | get KEY...                 | The values, or nothing if any key is missing |
  /// | add KEY NUMBER             | The sum                                      |
  /// | compare KEY EXPECTED VALUE | As c10d::Store::compareSet                   |
  /// | delete KEY                 | The key, if it was there                     |
  /// | count                      | The number of keys                           |
  Fields answer(const Fields& request);

 private:
  std::map<std::string, std::string> values_;
};

}  // namespace shoal::survival

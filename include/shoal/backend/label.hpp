#pragma once

#include <string>
#include <string_view>

namespace shoal {

/// Labels the collectives that this thread issues on Shoal's backend while the object lives. Reports show the label,
/// and ranks whose labels differ get a mismatch error. The innermost label applies.
class Label {
 public:
  explicit Label(std::string text);
  ~Label();
  Label(const Label&) = delete;
  Label& operator=(const Label&) = delete;

  /// The label in force on this thread, or an empty string.
  static std::string_view current();

 private:
  std::string outer_;
};

}  // namespace shoal

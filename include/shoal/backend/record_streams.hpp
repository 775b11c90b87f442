#pragma once

#include <optional>

namespace shoal {

/// Chooses how Shoal's backend protects the device tensors of the calls that this thread issues while the object
/// lives. The innermost choice applies, and wins over the group's default.
///
/// With true, a call holds its tensors until it is waited for, and their memory is reusable straight after. With
/// false, it records its streams with the caching allocator, which reuses the memory only once the device is past them.
class AvoidRecordStreams {
 public:
  explicit AvoidRecordStreams(bool avoid);
  ~AvoidRecordStreams();
  AvoidRecordStreams(const AvoidRecordStreams&) = delete;
  AvoidRecordStreams& operator=(const AvoidRecordStreams&) = delete;

  /// The choice in force on this thread, if there is one.
  static std::optional<bool> current();

 private:
  std::optional<bool> outer_;
};

}  // namespace shoal

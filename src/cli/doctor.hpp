#pragma once

namespace shoal::cli {

struct DoctorOptions {
  /// How long to wait for other ranks.
  double timeout_seconds = 60;
};

/// Examines the launcher's job. Rank 0 prints what it looks like, and what is wrong or slow.
void doctor(const DoctorOptions& options);

}  // namespace shoal::cli

#pragma once

#include <optional>
#include <string>

/// What launchers do not put in variables.
namespace shoal::backend {

/// Whether this process was typed into a shell that is the process `task` or runs under it. Empty if `task` is neither
/// this process nor one of its ancestors.
std::optional<bool> was_typed_under(int task);

/// The port at which the mpiexec above this process listens, which is the same on all nodes and differs between jobs.
/// Empty unless the process runs under one of MPICH's proxies.
std::string hydra_control_port();

/// Asks MPICH's proxy at `address`, "host:port", for the size of the job. Throws std::invalid_argument.
int ask_pmi_for_size(const std::string& address, int rank);

}  // namespace shoal::backend

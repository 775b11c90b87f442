#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "shoal/comm/communicator.hpp"
#include "shoal/comm/options.hpp"

namespace shoal {

/// This process's place in its job, and where the job's ranks meet. The default is a world of one.
struct Launch {
  /// "torchrun" (also `shoal run`, and anything else that sets RANK and WORLD_SIZE), "mpirun", "slurm" or "none".
  std::string launcher = "none";
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  /// The address of the job's TCPStore.
  std::string store_host = "127.0.0.1";
  std::uint16_t store_port = 0;
  /// The launcher serves the store. Otherwise rank 0 does.
  bool launcher_serves_store = false;
  /// How often this node's launcher has restarted the job. Other nodes may count differently.
  int attempt = 0;
};

/// Looks up an environment variable.
using Environment = std::function<std::optional<std::string>(const std::string& name)>;

/// Reads the variables of torchrun, Open MPI, Slurm's srun or MPICH; by default from this process's environment.
/// Throws std::invalid_argument, naming the variable, if they are incomplete or malformed.
Launch read_launch(const Environment& environment = {});

/// The job's ranks as a bare communicator, for programs that have no tensors. All ranks must call it.
std::unique_ptr<comm::Communicator> connect(const Launch& launch, comm::Options options = {});

}  // namespace shoal

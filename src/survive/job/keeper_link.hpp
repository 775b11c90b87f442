#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>

#include "survive/keeper/line.hpp"

namespace shoal::survival {

/// Who decides what follows a death.
enum class Overseer : std::uint8_t {
  None,      ///< There is no launcher, so the process is alone.
  ShoalRun,  ///< Its keeper, which may have spares.
  Torchrun,  ///< Its agents, which restart every rank.
  Ranks,     ///< The ranks themselves, as under Slurm and mpirun.
};

struct KeeperLink {
  Overseer overseer = Overseer::None;
  std::string address;
  Descriptor line;
};

/// Connects to this host's keeper for this job, and starts one if there is none.
KeeperLink reach_keeper();

/// A rank's end of the keeper's shelf. Each call returns false, or nothing, if the keeper is gone.
class ShelfLink {
 public:
  ShelfLink(const std::string& address, std::string name);

  bool hold(std::int64_t generation, std::span<const int> files) const;
  bool release(std::uint64_t inode) const;
  bool keep_only(std::int64_t generation) const;
  /// By inode.
  std::map<std::uint64_t, Descriptor> list() const;

 private:
  bool ask(const Message& request, std::span<const int> files = {}) const;

  Descriptor line_;
  std::string name_;
};

}  // namespace shoal::survival

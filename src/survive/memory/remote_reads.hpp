#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <thread>

#include "checkpoint/recovery.hpp"
#include "shoal/comm/communicator.hpp"

namespace shoal::survival {

using checkpoint::EntryRange;

/// While it lives, other hosts can read the records that this rank is to read. All ranks must be done reading before
/// any destroys it.
class RemoteReads {
 public:
  using Find = std::function<std::span<const std::byte>(const EntryRange&)>;

  RemoteReads(comm::Communicator& group, Find find);
  ~RemoteReads();

  void read(int reader, const EntryRange& range, const checkpoint::Sink& sink) const;

 private:
  void serve() const;

  comm::Communicator& group_;
  Find find_;
  std::thread server_;
};

}  // namespace shoal::survival

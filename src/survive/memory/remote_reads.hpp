#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <thread>

#include "checkpoint/format/tensor.hpp"
#include "shoal/comm/communicator.hpp"

namespace shoal::survival {

/// Bytes of one of the tensors in a rank's record.
struct Excerpt {
  std::int64_t rank = 0;
  std::int64_t offer = 0;
  checkpoint::Range bytes;
};

/// While it lives, other hosts can read the records that this rank is to read. All ranks must be done reading before
/// any destroys it.
class RemoteReads {
 public:
  using Find = std::function<std::span<const std::byte>(const Excerpt&)>;

  RemoteReads(comm::Communicator& group, Find find);
  ~RemoteReads();

  void read(int reader, const Excerpt& excerpt, const checkpoint::Sink& sink) const;

 private:
  void serve() const;

  comm::Communicator& group_;
  Find find_;
  std::thread server_;
};

}  // namespace shoal::survival

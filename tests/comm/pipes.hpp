#pragma once

#include <algorithm>
#include <cstring>
#include <random>
#include <string>

#include "comm/transport/connection.hpp"

/// A connection in memory, whose bytes a test can see and change.
namespace shoal::comm::test {

struct Pipe {
  std::string bytes;
  std::size_t written = 0;
};

/// Moves a random part of what it could.
class PipeEnd : public Connection {
 public:
  PipeEnd(Pipe& in, Pipe& out, std::mt19937& random) : in_(in), out_(out), random_(random) {}

  std::optional<std::size_t> write(std::span<const iovec> pieces) override {
    const std::size_t bytes = part_of(pieces.front().iov_len);
    out_.bytes.append(static_cast<const char*>(pieces.front().iov_base), bytes);
    out_.written += bytes;
    return bytes;
  }

  std::optional<std::size_t> read(std::span<const iovec> pieces) override {
    const std::size_t bytes =
        in_.bytes.copy(static_cast<char*>(pieces.front().iov_base), part_of(pieces.front().iov_len));
    in_.bytes.erase(0, bytes);
    return bytes;
  }

  pollfd to_poll(bool /*reading*/, bool /*writing*/) override { return {-1, 0, 0}; }

 private:
  std::size_t part_of(std::size_t bytes) { return random_() % 2 == 0 ? bytes : random_() % (bytes + 1); }

  Pipe& in_;
  Pipe& out_;
  std::mt19937& random_;
};

}  // namespace shoal::comm::test

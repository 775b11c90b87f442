#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "survive/keeper/protocol.hpp"

namespace shoal::survival {

/// The memory files that a keeper holds, so that they outlive the ranks that made them. It never reads them.
class HeldFiles {
 public:
  void serve(const Descriptor& socket, const protocol::FileRequest& request, std::vector<Descriptor> attached);
  void clear() { files_.clear(); }

 private:
  struct Key {
    std::string name;
    std::int64_t generation = 0;
    std::uint64_t inode = 0;

    auto operator<=>(const Key&) const = default;
  };

  std::map<Key, Descriptor> files_;
};

/// A rank's side of that, for the files under one name. Each call returns false, or nothing, if the keeper is gone.
class HeldFilesClient {
 public:
  HeldFilesClient(const std::string& keeper_address, std::string name)
      : socket_(protocol::dial(keeper_address)), name_(std::move(name)) {}

  bool hold(std::int64_t generation, std::span<const int> files) const;
  bool release(std::uint64_t inode) const { return ask(Kind::Release, static_cast<std::int64_t>(inode)); }
  bool keep_only(std::int64_t generation) const { return ask(Kind::KeepOnly, generation); }
  /// By inode.
  std::map<std::uint64_t, Descriptor> list() const;

 private:
  using Kind = protocol::FileRequest::Kind;

  bool ask(Kind kind, std::int64_t number, std::span<const int> files = {}) const;

  Descriptor socket_;
  std::string name_;
};

std::uint64_t inode_of(const Descriptor& file);

}  // namespace shoal::survival

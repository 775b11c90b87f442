#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "comm/os/memory.hpp"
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

/// A rank's side of that, for the files under one name. While there is no keeper, the calls only take note.
class HeldFilesClient {
 public:
  using File = std::shared_ptr<const comm::Mapping>;
  /// Returns once the socket can be read, or throws.
  using Await = std::function<void(const Descriptor&)>;

  HeldFilesClient(std::string keeper_address, std::string name, Await await)
      : address_(std::move(keeper_address)),
        name_(std::move(name)),
        await_(std::move(await)),
        socket_(protocol::dial(address_)) {}

  void hold(std::int64_t generation, std::span<const File> files);
  void release(std::uint64_t inode);
  void keep_only(std::int64_t generation);
  /// By inode.
  std::map<std::uint64_t, Descriptor> list();
  /// Hands a new keeper all that the last one held, and that this process still maps. Any thread may call it.
  void reconnect();

 private:
  using Kind = protocol::FileRequest::Kind;

  void ask(Kind kind, std::int64_t number, std::span<const int> files = {}) const;

  std::string address_;
  std::string name_;
  Await await_;

  std::mutex mutex_;
  Descriptor socket_;
  /// By generation and inode.
  std::map<std::pair<std::int64_t, std::uint64_t>, File::weak_type> held_;
};

std::uint64_t inode_of(const Descriptor& file);

}  // namespace shoal::survival

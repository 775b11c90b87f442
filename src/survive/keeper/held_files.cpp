#include "survive/keeper/held_files.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <array>

#include "comm/os/socket.hpp"

namespace shoal::survival {

std::uint64_t inode_of(const Descriptor& file) {
  struct stat facts {};
  if (fstat(file.get(), &facts) != 0) comm::throw_errno("inspecting protected memory");
  return facts.st_ino;
}

void HeldFiles::serve(const Descriptor& socket, const protocol::FileRequest& request,
                      std::vector<Descriptor> attached) {
  using Kind = protocol::FileRequest::Kind;
  if (request.kind == Kind::Hold) {
    for (Descriptor& file : attached) {
      const Key key{request.name, request.number, inode_of(file)};
      files_[key] = std::move(file);
    }
    comm::make_room_for_descriptors(comm::kMostAttachments);
  } else if (request.kind == Kind::List) {
    for (const auto& [key, file] : files_) {
      if (key.name != request.name && !request.name.empty()) continue;
      protocol::send(socket, protocol::FileRequest{Kind::Hold, key.name, key.generation}, std::array{file.get()});
    }
  }
  // Freeing memory takes a while, which the rank need not wait for.
  protocol::send(socket, protocol::Done{});
  std::erase_if(files_, [&](const auto& entry) {
    const Key& key = entry.first;
    if (key.name != request.name) return false;
    if (request.kind == Kind::Release) return key.inode == static_cast<std::uint64_t>(request.number);
    return request.kind == Kind::KeepOnly && key.generation != request.number;
  });
}

void HeldFilesClient::ask(Kind kind, std::int64_t number, std::span<const int> files) const {
  if (!protocol::send(socket_, protocol::FileRequest{kind, name_, number}, files)) return;
  await_(socket_);
  protocol::receive(socket_);
}

void HeldFilesClient::hold(std::int64_t generation, std::span<const File> files) {
  const std::scoped_lock lock(mutex_);
  std::vector<int> numbers;
  for (const File& each : files) {
    held_[{generation, inode_of(each->file())}] = each;
    numbers.push_back(each->file().get());
  }
  for (std::size_t first = 0; first < numbers.size(); first += comm::kMostAttachments) {
    ask(Kind::Hold, generation,
        std::span(numbers).subspan(first, std::min(comm::kMostAttachments, numbers.size() - first)));
  }
}

void HeldFilesClient::release(std::uint64_t inode) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(held_, [&](const auto& entry) { return entry.first.second == inode; });
  ask(Kind::Release, static_cast<std::int64_t>(inode));
}

void HeldFilesClient::keep_only(std::int64_t generation) {
  const std::scoped_lock lock(mutex_);
  ask(Kind::KeepOnly, generation);
}

std::map<std::uint64_t, Descriptor> HeldFilesClient::list() {
  const std::scoped_lock lock(mutex_);
  std::map<std::uint64_t, Descriptor> files;
  protocol::send(socket_, protocol::FileRequest{Kind::List, name_});
  for (;;) {
    await_(socket_);
    std::vector<Descriptor> attached;
    // Only the Done at the end has no file.
    if (!protocol::receive(socket_, &attached) || attached.empty()) return files;
    const std::uint64_t inode = inode_of(attached[0]);
    files[inode] = std::move(attached[0]);
    comm::make_room_for_descriptors(1);
  }
}

void HeldFilesClient::reconnect() {
  const std::scoped_lock lock(mutex_);
  socket_ = protocol::dial(address_);
  for (const auto& [key, each] : held_) {
    if (const File file = each.lock()) ask(Kind::Hold, key.first, std::array{file->file().get()});
  }
}

}  // namespace shoal::survival

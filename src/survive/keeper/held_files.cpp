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
      if (key.name != request.name) continue;
      protocol::send(socket, protocol::FileRequest{Kind::Hold, key.name, key.generation}, std::array{file.get()});
    }
  }
  // Freeing memory takes a while, which the rank need not wait for.
  protocol::send(socket, protocol::Done{});
  std::erase_if(files_, [&](const auto& entry) {
    const Key& key = entry.first;
    if (request.kind == Kind::Release) return key.inode == static_cast<std::uint64_t>(request.number);
    return request.kind == Kind::KeepOnly && key.name == request.name && key.generation != request.number;
  });
}

bool HeldFilesClient::ask(Kind kind, std::int64_t number, std::span<const int> files) const {
  return protocol::send(socket_, protocol::FileRequest{kind, name_, number}, files) && protocol::receive(socket_);
}

bool HeldFilesClient::hold(std::int64_t generation, std::span<const int> files) const {
  for (std::size_t first = 0; first < files.size(); first += comm::kMostAttachments) {
    const auto some = files.subspan(first, std::min(comm::kMostAttachments, files.size() - first));
    if (!ask(Kind::Hold, generation, some)) return false;
  }
  return true;
}

std::map<std::uint64_t, Descriptor> HeldFilesClient::list() const {
  std::map<std::uint64_t, Descriptor> files;
  protocol::send(socket_, protocol::FileRequest{Kind::List, name_});
  // Only the Done at the end has no file.
  for (std::vector<Descriptor> attached; protocol::receive(socket_, &attached) && !attached.empty();) {
    const std::uint64_t inode = inode_of(attached[0]);
    files[inode] = std::move(attached[0]);
    comm::make_room_for_descriptors(1);
  }
  return files;
}

}  // namespace shoal::survival

#include "survive/keeper/shelf.hpp"

#include <sys/stat.h>

#include <array>
#include <utility>

namespace shoal::survival {

std::uint64_t inode_of(const Descriptor& file) {
  struct stat facts {};
  if (fstat(file.get(), &facts) != 0) comm::throw_errno("inspecting protected memory");
  return facts.st_ino;
}

void Shelf::serve(const Descriptor& line, Message request) {
  if (request.kind == Say::Hold) {
    for (Descriptor& file : request.files) {
      const Key key{request.text(0), request.number(1), inode_of(file)};
      files_[key] = std::move(file);
    }
    comm::make_room_for_descriptors(kFilesInMessage);
  } else if (request.kind == Say::List) {
    for (const auto& [key, file] : files_) {
      if (key.name == request.text(0)) send(line, say(Say::Hold, key.name, key.generation), std::array{file.get()});
    }
  }
  // Freeing memory takes a while, which the rank need not wait for.
  send(line, say(Say::Done));
  std::erase_if(files_, [&](const auto& entry) {
    const Key& key = entry.first;
    if (request.kind == Say::Release) return key.inode == static_cast<std::uint64_t>(request.number(0));
    return request.kind == Say::Drop && key.name == request.text(0) && key.generation != request.number(1);
  });
}

}  // namespace shoal::survival

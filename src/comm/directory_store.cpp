#include <fcntl.h>
#include <unistd.h>

#include <cctype>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <utility>

#include "comm/os/process.hpp"
#include "shoal/comm/store.hpp"

namespace shoal::comm {
namespace {

std::string file_name_for(const std::string& key) {
  std::string name = "key-";
  for (const unsigned char c : key) {
    name += std::isalnum(c) ? std::string(1, static_cast<char>(c)) : "_" + std::to_string(c) + "_";
  }
  return name;
}

}  // namespace

DirectoryStore::DirectoryStore(std::filesystem::path directory) : directory_(std::move(directory)) {
  std::filesystem::create_directories(directory_);
}

void DirectoryStore::set(const std::string& key, const std::string& value) {
  std::string temporary = directory_ / "new-XXXXXX";
  {
    const Descriptor file = Descriptor::from([&] { return mkostemp(temporary.data(), O_CLOEXEC); });
    if (!file || write(file.get(), value.data(), value.size()) != std::ssize(value))
      throw_errno("writing " + temporary);
  }
  std::filesystem::rename(temporary, directory_ / file_name_for(key));
}

std::optional<std::string> DirectoryStore::try_get(const std::string& key) {
  std::ifstream file(directory_ / file_name_for(key), std::ios::binary);
  if (!file) return std::nullopt;
  return std::string(std::istreambuf_iterator<char>(file), {});
}

}  // namespace shoal::comm

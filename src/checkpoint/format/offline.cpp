#include "shoal/checkpoint/offline.hpp"

#include <iomanip>
#include <utility>

#include "checkpoint/format/blocks.hpp"
#include "checkpoint/format/fail.hpp"
#include "checkpoint/format/folder.hpp"
#include "checkpoint/format/inspect.hpp"

namespace shoal::checkpoint {

std::string inspect(const fs::path& path, bool all_tensors) {
  std::ostringstream out;
  const Checkpoint checkpoint = open_newest(path);
  const Manifest& manifest = checkpoint.manifest;
  const auto field = [&](const char* name) -> std::ostream& { return out << std::left << std::setw(12) << name; };
  std::int64_t file_bytes = 0;
  for (const StoredFile& file : manifest.files) file_bytes += file.bytes;
  field("checkpoint") << checkpoint.folder.string() << '\n';
  field("ranks") << manifest.files.size() << '\n';
  field("bytes") << file_bytes << '\n';
  const auto count = [&](const char* title, const auto& has_name) {
    std::int64_t tensors = 0;
    std::int64_t elements = 0;
    for (const StoredTensor& tensor : manifest.tensors) {
      if (!has_name(tensor.names[0])) continue;
      ++tensors;
      elements += tensor.type.elements();
    }
    if (tensors > 0) field(title) << tensors << " tensors, " << elements << " elements\n";
  };
  count("model", [](const std::string& name) { return name.starts_with(kModelPrefix); });
  count("left out", [](const std::string& name) { return name.starts_with(kFrozenPrefix); });
  // The name of an optimizer's own text has no second slash.
  count("optimizer", [](const std::string& name) {
    const bool is_sharded = name.starts_with(concat(kShardedPrefix, "optimizer/"));
    return is_sharded || (name.starts_with("optimizer/") && name.find('/') != name.rfind('/'));
  });
  if (const StoredTensor* extra = manifest.find(kExtraName)) {
    constexpr std::int64_t kMaxShown = 4096;
    const auto bytes = extra->type.bytes();
    field("extra") << (bytes <= kMaxShown ? read_bytes(checkpoint, *extra) : concat(bytes, " bytes")) << '\n';
  }
  out << '\n';
  for (const StoredTensor& tensor : manifest.tensors) {
    const std::string& first = tensor.names[0];
    if (!all_tensors && !first.starts_with(kModelPrefix) && !first.starts_with(kFrozenPrefix)) continue;
    out << std::setw(8) << tensor.type.dtype << ' ' << std::setw(20) << to_string(tensor.type.shape);
    for (const std::string& name : tensor.names) out << (&name == tensor.names.data() ? " " : " = ") << name;
    out << '\n';
  }
  return out.str();
}

}  // namespace shoal::checkpoint

namespace shoal {

std::filesystem::path verify_checkpoint(const std::filesystem::path& path) {
  const auto opened = checkpoint::open_newest(path);
  checkpoint::verify_share(opened, 0, 1, "verifying");
  return opened.folder;
}

}  // namespace shoal

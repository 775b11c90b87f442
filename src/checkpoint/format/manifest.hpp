#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/format/checksum.hpp"
#include "checkpoint/format/selection.hpp"
#include "checkpoint/format/tensor.hpp"

/// The manifest, as docs/checkpoint-format.md defines it.
namespace shoal::checkpoint {

/// A manifest is written with the lowest version that has all it uses.
inline constexpr int kFormatVersion = 3;
inline constexpr std::int64_t kMaxManifestBytes = std::int64_t{256} << 20;
/// The most values in one file's or one tensor's entry. They are parsed one at a time, so this bounds the memory.
inline constexpr std::int64_t kMaxEntryValues = std::int64_t{1} << 21;
inline constexpr std::int64_t kMaxBlockBytes = std::int64_t{64} << 20;
inline constexpr const char* kManifestName = "manifest.json";

/// The names under which a job's state is stored.
inline constexpr std::string_view kModelPrefix = "model/";
inline constexpr std::string_view kFrozenPrefix = "frozen/";
inline constexpr std::string_view kShardedPrefix = "sharded/";
inline constexpr const char* kModulesName = "modules";
inline constexpr const char* kExportName = "export";
inline constexpr const char* kExtraName = "extra";
inline constexpr const char* kConfigName = "config";

/// Some of a tensor's elements, stored in a row. It is an entry of the manifest's "pieces".
struct StoredSlice {
  int file = 0;
  /// In bytes from the start of the file.
  std::int64_t offset = 0;
  Subset subset;
};

/// By dtype, the digest of a tensor after its conversion to that dtype.
using Digests = std::map<std::string, Digest>;

/// Where other ranks that hold the same shard are.
enum class Copies : std::uint8_t { None, InItsMesh, InOtherMeshes };
inline bool is_valid(Copies copies) { return copies <= Copies::InOtherMeshes; }

struct StoredTensor {
  /// Tied weights have several.
  std::vector<std::string> names;
  TensorType type;
  /// They tile the tensor, unless it was left out.
  std::vector<StoredSlice> slices;
  /// Only a tensor that was left out has any.
  Digests digests;
  /// Unless None, some ranks held it, in shards, in the place of the common tensor of its name.
  Copies copy = Copies::None;
};

struct StoredFile {
  std::int64_t bytes = 0;
  /// One for each block of the file.
  std::vector<std::uint64_t> checksums;
  /// In a parsed manifest, where its first slice begins.
  std::int64_t first_slice = kMaxBytes;
};

struct Manifest {
  /// A block is the unit of checksums and of reading. This size stays in the processor's cache between the two.
  std::int64_t block_bytes = std::int64_t{512} << 10;
  /// Above 0, each file is stored as parts of this size, a multiple of a block's.
  std::int64_t part_bytes = 0;
  /// One for each rank that saved.
  std::vector<StoredFile> files;
  std::vector<StoredTensor> tensors;

  std::int64_t blocks_in(const StoredFile& file) const { return (file.bytes + block_bytes - 1) / block_bytes; }
  /// By its first name. Null if there is none.
  const StoredTensor* find(std::string_view name) const;
};

/// Such as rank-00003.safetensors.
std::string rank_file_name(int rank, std::string_view extension = ".safetensors");
/// Such as rank-00003.safetensors.00012.
std::string part_name(const std::string& file, std::int64_t part);
/// The name of a rank's own value, where that differs from the value stored under `name`.
std::string own_name(int rank, const std::string& name);
/// The reverse of own_name(). Any other name stays as it is.
std::string_view common_name(std::string_view name);
inline bool is_frozen(std::string_view name) { return common_name(name).starts_with(kFrozenPrefix); }
/// The name of a tensor that a document refers to.
std::string attachment_name(const std::string& document, std::size_t number);
/// What the model calls a stored tensor of its own, also one that was left out.
std::string name_in_model(const StoredTensor& stored);

std::string print_manifest(const Manifest& manifest);
/// Throws unless the text matches its own checksum. It parses nothing.
void check_seal(std::string_view text);
/// Checks the seal, the version, and that all slices lie inside their files and tile their tensors.
Manifest parse_manifest(std::string_view text);
/// Puts the checksum into a manifest's text.
void seal_manifest(std::string& text);

}  // namespace shoal::checkpoint

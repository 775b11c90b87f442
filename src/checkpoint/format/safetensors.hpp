#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/format/file.hpp"
#include "checkpoint/format/tensor.hpp"

/// A safetensors file is an 8-byte length, a JSON header of that length, and then the tensors' bytes with no gaps.
namespace shoal::checkpoint {

/// The limit of the safetensors library. It also bounds an index.
inline constexpr std::int64_t kMaxHeaderBytes = 100'000'000;

inline constexpr const char* kWeightsName = "model.safetensors";
inline constexpr const char* kIndexName = "model.safetensors.index.json";
inline constexpr const char* kAdapterName = "adapter_model.safetensors";
/// The files of a distributed save_pretrained.
inline constexpr const char* kScatteredPattern = "shard-00000-model-00000-of-00000.safetensors";

/// For comparing the name of a numbered part with a pattern.
std::string with_zeros_for_digits(std::string name);

struct HeaderEntry {
  std::string name;
  TensorType type;
  /// From the start of the file.
  std::int64_t offset = 0;
};

struct FileLayout {
  struct Slot {
    /// Its number among those that were given.
    std::size_t item = 0;
    std::int64_t offset = 0;
  };

  /// The bytes that begin the file.
  std::string header;
  /// In the order of the file.
  std::vector<Slot> slots;
  std::int64_t bytes = 0;
};

/// Places the entries so that their elements are aligned. Their own offsets are not used.
FileLayout lay_out_entries(const std::vector<HeaderEntry>& entries);

/// Parses and checks the JSON header of a file of `file_bytes`. An entry's dtype need not be known.
std::vector<HeaderEntry> parse_header(std::string_view json, std::int64_t file_bytes);
std::string read_header_text(const File& file);

/// Parses a Hugging Face index: for each tensor, the name of its file in the index's own folder.
std::map<std::string, std::string> parse_index(std::string_view json);

struct PretrainedTensor {
  fs::path file;
  HeaderEntry entry;
};

/// Finds the tensors of a safetensors file, of an index, or of a folder that holds either under its usual name.
std::map<std::string, PretrainedTensor> list_pretrained(const fs::path& path);

}  // namespace shoal::checkpoint

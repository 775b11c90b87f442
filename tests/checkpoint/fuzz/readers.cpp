// A libFuzzer target for the readers of manifests, safetensors headers, Hugging Face indexes and recipes. Each must
// throw a CheckpointError, or return something that is safe to read by.

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <string>
#include <string_view>

#include "checkpoint/format/manifest.hpp"
#include "checkpoint/format/recipe_json.hpp"
#include "checkpoint/format/safetensors.hpp"
#include "shoal/checkpoint/error.hpp"

namespace {

using namespace shoal::checkpoint;

void require(bool condition) {
  if (!condition) std::abort();
}

void fuzz_manifest(std::string_view input) {
  // No mutation would get past the checksum by itself.
  std::string text(input);
  seal_manifest(text);
  const Manifest manifest = parse_manifest(text);
  for (const StoredTensor& tensor : manifest.tensors) {
    std::int64_t elements = 0;
    for (const StoredSlice& slice : tensor.slices) {
      const StoredFile& file = manifest.files.at(slice.file);
      const auto end = slice.offset + slice.subset.range.count * tensor.type.element_bytes();
      require(slice.offset >= 0 && end <= file.bytes && (end - 1) / manifest.block_bytes < std::ssize(file.checksums));
      require(slice.subset.range.first >= 0 && slice.subset.range.end() <= tensor.type.elements());
      elements += slice.subset.range.count;
      const Selection stored(tensor.type.shape, slice.subset);
      require(stored.positions_in({0, tensor.type.elements()}) == Range{0, slice.subset.range.count});
      stored.for_each_run(intersect({slice.subset.range.count / 3, 50}, {0, slice.subset.range.count}),
                          [&](Range run, auto position) {
                            require(run.first >= 0 && run.end() <= tensor.type.elements());
                            require(stored.positions_in(run) == Range{position, run.count});
                          });
    }
    require(elements == (tensor.digests.empty() ? tensor.type.elements() : 0));
  }
  try {
    const std::string printed = print_manifest(manifest);
    require(print_manifest(parse_manifest(printed)) == printed);
  } catch (const shoal::CheckpointError&) {
    std::abort();
  }
}

/// The first byte says how many bytes of data follow the header.
void fuzz_header(std::string_view input) {
  if (input.empty()) return;
  const std::int64_t data_start = 8 + std::ssize(input) - 1;
  const std::int64_t file_bytes = data_start + static_cast<unsigned char>(input[0]);
  for (const HeaderEntry& entry : parse_header(input.substr(1), file_bytes)) {
    require(entry.offset >= data_start &&
            entry.offset + (entry.type.is_known() ? entry.type.bytes() : 0) <= file_bytes);
  }
}

void fuzz_index(std::string_view input) {
  for (const auto& [name, file] : parse_index(input)) require((fs::path("folder") / file).parent_path() == "folder");
}

void fuzz_recipe(std::string_view input) {
  const Recipe recipe = parse_recipe(parse_json(input));
  const ReadSource read = [&](const std::string& name, Range range, char* destination) {
    const auto holds = [&](const Recipe* source) {
      return source->source == name && range.end() <= source->elements();
    };
    const auto sources = recipe.sources();
    require(range.first >= 0 && std::any_of(sources.begin(), sources.end(), holds));
    std::fill_n(destination, range.count * 2, 'x');
  };
  const auto first = recipe.elements() / 3;
  assemble(recipe, intersect({first, 500}, {0, recipe.elements()}), 2, read, [](auto, auto) {});
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  if (size == 0) return 0;
  const auto reader = data[0] == 'M'   ? fuzz_manifest
                      : data[0] == 'I' ? fuzz_index
                      : data[0] == 'R' ? fuzz_recipe
                                       : fuzz_header;
  try {
    reader({reinterpret_cast<const char*>(data) + 1, size - 1});
  } catch (const shoal::CheckpointError&) {
    // Refusal is a right answer.
  }
  return 0;
}

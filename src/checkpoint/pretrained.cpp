#include <algorithm>
#include <map>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "checkpoint/format/safetensors.hpp"
#include "checkpoint/load.hpp"
#include "checkpoint/tensors.hpp"
#include "shoal/backend/label.hpp"

namespace shoal::checkpoint {
namespace {

using Pretrained = std::map<std::string, PretrainedTensor>;

/// What a tensor of the model may be called in the files, best first.
std::vector<std::string> spellings(const Part& part, const std::string& prefix) {
  std::vector<std::string> names = part.names;
  for (const std::string& name : part.names) {
    names.push_back(name.starts_with(prefix) ? name.substr(prefix.size()) : prefix + name);
  }
  // BERT's files, and those of models derived from it, still use TensorFlow's names.
  for (const auto& [current, old] : {std::pair<std::string, std::string>{"LayerNorm.weight", "LayerNorm.gamma"},
                                     {"LayerNorm.bias", "LayerNorm.beta"}}) {
    for (std::size_t i = 0; i < 2 * part.names.size(); ++i) {
      if (names[i].ends_with(current)) names.push_back(names[i].substr(0, names[i].size() - current.size()) + old);
    }
  }
  return names;
}

struct Copy {
  const PretrainedTensor* from;
  const LocalTensor* local;
  const Part* part;
};

std::vector<Copy> match_pretrained(const fs::path& path, const Pretrained& tensors, const JobState& state,
                                   const std::string& prefix) {
  std::vector<Copy> copies;
  std::vector<std::string> problems;
  for (const LocalTensor& local : state.model) {
    check_parts(local);
    for (const Part& part : local.parts) {
      auto found = tensors.end();
      for (const std::string& spelling : spellings(part, prefix)) {
        if (found == tensors.end()) found = tensors.find(spelling);
      }
      if (found == tensors.end()) {
        problems.push_back(part.names[0] + " is not there");
      } else if (std::string misfit = find_misfit(found->second.entry.type, local, part); !misfit.empty()) {
        problems.push_back(std::move(misfit));
      } else {
        copies.push_back({&found->second, &local, &part});
      }
    }
  }
  refuse_misfits(path, problems);
  return copies;
}

void copy_pretrained(std::vector<Copy> copies) {
  constexpr std::int64_t kPortionBytes = std::int64_t{512} << 10;
  std::sort(copies.begin(), copies.end(), [](const Copy& a, const Copy& b) {
    return std::tie(a.from->file, a.from->entry.offset) < std::tie(b.from->file, b.from->entry.offset);
  });
  std::string buffer(kPortionBytes, '\0');
  Filler filler;
  for (const auto& [from, local, part] : copies) {
    const File file = File::open(from->file);
    const auto width = from->entry.type.element_bytes();
    const Range bytes{from->entry.offset + part->range.first * width, part->range.count * width};
    const Sink sink = filler.sink(local->tensor, part->offset, torch_dtype(from->entry.type.dtype));
    for (std::int64_t done = 0; done < bytes.count; done += kPortionBytes) {
      const auto count = std::min(kPortionBytes, bytes.count - done);
      file.read(bytes.first + done, buffer.data(), count);
      sink(done, std::string_view(buffer).substr(0, count));
    }
    filler.finish();
  }
}

}  // namespace

std::vector<std::string> load_weights(const Ranks& ranks, const fs::path& path, const std::string& prefix,
                                      const LoadSteps& steps) {
  const Label label("loading pretrained weights");
  JobState state;
  Pretrained tensors;
  ranks.together([&] {
    state = steps.describe();
    tensors = list_pretrained(path);
    match_pretrained(path, tensors, state, prefix);
  });
  ranks.together([&] {
    state = allocated(std::move(state), steps);
    copy_pretrained(match_pretrained(path, tensors, state, prefix));
  });
  // A tied weight is read under one of its names, but has a place under all.
  for (const LocalTensor& local : state.model) {
    for (const Part& part : local.parts) {
      for (const std::string& spelling : spellings(part, prefix)) tensors.erase(spelling);
    }
  }
  std::vector<std::string> unused;
  for (const auto& [name, tensor] : tensors) unused.push_back(name);
  return unused;
}

}  // namespace shoal::checkpoint

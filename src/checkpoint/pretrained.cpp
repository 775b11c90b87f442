#include "checkpoint/pretrained.hpp"

#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <set>
#include <utility>

#include "checkpoint/format/fail.hpp"
#include "checkpoint/format/progress.hpp"
#include "checkpoint/format/published.hpp"
#include "checkpoint/format/recipe_json.hpp"
#include "checkpoint/tensors.hpp"
#include "shoal/backend/label.hpp"

namespace shoal::checkpoint {
namespace {

/// What a tensor of the model may be called in the files, best first.
std::vector<std::string> spellings(const std::string& name, const std::string& prefix) {
  std::vector<std::string> names{name, name.starts_with(prefix) ? name.substr(prefix.size()) : prefix + name};
  // BERT's files, and those of models derived from it, still use TensorFlow's names.
  for (const auto& [current, old] : {std::pair<std::string, std::string>{"LayerNorm.weight", "LayerNorm.gamma"},
                                     {"LayerNorm.bias", "LayerNorm.beta"}}) {
    for (std::size_t i = 0; i < 2; ++i) {
      if (names[i].ends_with(current)) names.push_back(names[i].substr(0, names[i].size() - current.size()) + old);
    }
  }
  return names;
}

/// One rank's side of a load of published weights. Nothing of the model's is changed before copy().
class PretrainedLoad {
 public:
  PretrainedLoad(const WeightSource& source, const JobState& state) : source_(source) {
    for (const fs::path& path : source.paths) files_.add(path);
    source.translate ? translate() : match_names(state);
  }

  void check(const JobState& state) const {
    std::vector<std::string> problems;
    for (const LocalTensor& local : state.model) {
      check_slices(local);
      for (const ShardSlice& slice : local.slices) {
        const std::vector<std::string> given = given_names(state, slice);
        if (given.empty() && !excused_.contains(slice.names[0])) problems.push_back(slice.names[0] + " is not there");
        for (const std::string& name : given) {
          std::string problem = find_problem(recipes_.at(name), local, {{name}, slice.shape});
          if (!problem.empty()) problems.push_back(std::move(problem));
        }
      }
    }
    refuse_misfits(source_.paths.at(0), problems, source_.advice);
  }

  /// The tied names whose values in the files differ from their partner's, within the ranges that this rank holds.
  std::set<std::string> find_untied(const JobState& state) {
    std::set<std::string> untied;
    for (const LocalTensor& local : state.model) {
      for (const ShardSlice& slice : local.slices) {
        const std::vector<std::string> given = given_names(state, slice);
        for (std::size_t i = 1; i < given.size(); ++i) {
          if (are_equal(recipes_.at(given[0]), recipes_.at(given[i]), selection_of(slice).span(),
                        local.tensor.scalar_type()))
            continue;
          if (!state.separable.contains(given[i])) refuse_misfits(source_.paths[0], {describe_tie(given[0], given[i])});
          untied.insert(given[i]);
        }
      }
    }
    return untied;
  }

  void copy(const JobState& state, bool shows_progress) {
    struct Copy {
      const Recipe* recipe;
      const LocalTensor* local;
      const ShardSlice* slice;
      std::pair<fs::path, std::int64_t> place;
    };
    std::vector<Copy> copies;
    std::int64_t bytes = 0;
    for (const LocalTensor& local : state.model) {
      for (const ShardSlice& slice : local.slices) {
        const std::vector<std::string> given = given_names(state, slice);
        if (given.empty()) continue;
        Copy& copy = copies.emplace_back(Copy{&recipes_.at(given[0]), &local, &slice});
        if (const auto sources = copy.recipe->sources(); !sources.empty()) {
          copy.place = files_.place_of(sources[0]->source);
        }
        bytes += slice.count * local.tensor.element_size();
      }
    }
    std::ranges::sort(copies, {}, &Copy::place);
    if (is_url(source_.paths.at(0))) {
      files_.rehearse([&] {
        for (const Copy& copy : copies) {
          make_slice(*copy.recipe, *copy.slice, copy.local->tensor.scalar_type(), ignore_bytes);
        }
      });
    }
    Progress progress(shows_progress ? "loading pretrained weights" : "", bytes);
    Filler filler;
    for (const Copy& copy : copies) {
      const auto dtype = copy.local->tensor.scalar_type();
      const Sink sink = filler.sink(copy.local->tensor, copy.slice->offset, dtype);
      make_slice(*copy.recipe, *copy.slice, dtype, [&](std::int64_t done, std::string_view portion) {
        sink(done, portion);
        progress.advance(std::ssize(portion));
      });
      filler.finish();
    }
  }

  std::vector<std::string> unused() const {
    std::set<std::string> names;
    for (const auto& [name, type] : files_.types()) names.insert(name);
    for (const auto& [name, recipe] : recipes_) {
      for (const Recipe* source : recipe.sources()) names.erase(source->source);
    }
    return {names.begin(), names.end()};
  }

 private:
  void translate() {
    std::map<std::string, Shape> shapes;
    for (const auto& [name, type] : files_.types()) shapes[name] = type.shape;
    const Json translation = parse_json(source_.translate(shapes, files_.is_scattered()));
    for (const auto& [name, recipe] : as_object(member(translation, "recipes"), "recipes")) {
      recipes_[name] = parse_recipe(recipe);
    }
    member(translation, "excused").get_to(excused_);
  }

  void match_names(const JobState& state) {
    for (const LocalTensor& local : state.model) {
      for (const ShardSlice& slice : local.slices) {
        for (const std::string& name : slice.names) {
          for (const std::string& spelling : spellings(name, source_.prefix)) {
            const auto found = files_.types().find(spelling);
            if (found == files_.types().end()) continue;
            recipes_.try_emplace(name, Recipe{.shape = found->second.shape, .source = spelling});
          }
        }
      }
    }
  }

  /// The slice's names that have a recipe. The first is the one that keeps the tensor if the others are untied.
  std::vector<std::string> given_names(const JobState& state, const ShardSlice& slice) const {
    std::vector<std::string> names = inseparable_first(state, slice);
    std::erase_if(names, [&](const std::string& name) { return !recipes_.contains(name); });
    return names;
  }

  std::string find_problem(const Recipe& recipe, const LocalTensor& local, const ShardSlice& slice) const {
    const auto wanted = local.tensor.scalar_type();
    for (const Recipe* source : recipe.sources()) {
      const TensorType& type = files_.types().at(source->source);
      if (!type.is_known()) {
        return concat(source->source, " has the dtype ", type.dtype.substr(0, 32), ", which Shoal cannot read");
      }
      // Tables of indices and masks were published in whatever integers their time used.
      const auto stored = torch_dtype(type.dtype);
      const bool widens = at::isIntegralType(stored, /*includeBool=*/true) && wanted == at::kLong;
      std::string misfit = find_misfit({widens ? "I64" : type.dtype, recipe.shape}, local, slice);
      if (!misfit.empty()) return misfit;
    }
    return find_misfit({stored_dtype(wanted, slice.names[0]), recipe.shape}, local, slice);
  }

  void make(const Recipe& recipe, Range range, at::ScalarType dtype, const Sink& sink) {
    const ReadSource read = [&](const std::string& source, Range wanted, char* destination) {
      const TensorType& type = files_.types().at(source);
      const auto stored = torch_dtype(type.dtype);
      if (stored == dtype) return files_.read(source, wanted, destination);
      unconverted_.resize(wanted.count * type.element_bytes());
      files_.read(source, wanted, unconverted_.data());
      at::from_blob(destination, {wanted.count}, dtype)
          .copy_(at::from_blob(unconverted_.data(), {wanted.count}, stored));
    };
    assemble(recipe, range, static_cast<std::int64_t>(c10::elementSize(dtype)), read, sink);
  }

  void make_slice(const Recipe& recipe, const ShardSlice& slice, at::ScalarType dtype, const Sink& sink) {
    constexpr std::int64_t kShortestRead = 1024;
    const auto width = static_cast<std::int64_t>(c10::elementSize(dtype));
    const Region region = subset_of(slice).region;
    const Selection held = selection_of(slice);
    // A recipe that rearranges its source would read much of it again for each run.
    if (region.empty() || recipe.step != Recipe::Step::Source || region.back()[0].count * width < kShortestRead) {
      return make(recipe, held.span(), dtype, held.sieve(held.span().first, width, sink));
    }
    held.for_each_run({0, slice.count}, [&](Range run, std::int64_t position) {
      make(recipe, run, dtype,
           [&](std::int64_t done, std::string_view bytes) { sink(position * width + done, bytes); });
    });
  }

  bool are_equal(const Recipe& first, const Recipe& second, Range range, at::ScalarType dtype) {
    constexpr std::int64_t kComparedElements = std::int64_t{1} << 17;
    const auto bytes_in = [&](const Recipe& recipe, Range portion) {
      std::string bytes;
      make(recipe, portion, dtype, [&](std::int64_t, std::string_view more) { bytes += more; });
      return bytes;
    };
    if (!first.source.empty() && first.source == second.source) return true;
    for (auto next = range.first; next < range.end(); next += kComparedElements) {
      const Range portion = intersect(range, {next, kComparedElements});
      if (bytes_in(first, portion) != bytes_in(second, portion)) return false;
    }
    return true;
  }

  const WeightSource& source_;
  PublishedFiles files_;
  /// By the names of the model.
  std::map<std::string, Recipe> recipes_;
  std::set<std::string> excused_;
  std::string unconverted_;
};

}  // namespace

std::vector<std::string> load_weights(const Ranks& ranks, const WeightSource& source, const LoadSteps& steps) {
  const Label label("loading pretrained weights");
  JobState state;
  std::optional<PretrainedLoad> load;
  std::set<std::string> untied;
  ranks.together([&] {
    state = steps.describe();
    load.emplace(source, state);
    load->check(state);
    untied = load->find_untied(state);
  });
  untied = ranks.unite(untied);
  ranks.together([&] { state = with_ties_undone(std::move(state), untied, steps); });
  ranks.together([&] {
    state = allocated(std::move(state), steps);
    load->copy(state, ranks.leads());
    steps.install();
  });
  return load->unused();
}

}  // namespace shoal::checkpoint

#include "checkpoint/optimizer_state.hpp"

#include <ATen/ops/empty_like.h>

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "checkpoint/format/fail.hpp"
#include "checkpoint/format/json.hpp"
#include "checkpoint/stage_union.hpp"

namespace shoal::checkpoint {
namespace {

std::string optimizer_name(std::size_t number) { return "optimizer/" + std::to_string(number); }

std::string state_name(const std::string& optimizer, const std::string& parameter, const std::string& key) {
  return optimizer + "/state/" + parameter + '/' + key;
}

void add_optimizer(Outgoing& outgoing, const std::string& name, const OptimizerState& optimizer,
                   const std::vector<LocalTensor>& model) {
  Json groups = Json::array();
  for (const ParameterGroup& group : optimizer.groups) {
    Json names = Json::array();
    for (const auto index : group.parameters) {
      for (const ShardSlice& slice : model.at(index).slices) names.push_back(slice.names[0]);
    }
    groups.push_back({{"parameters", names}, {"settings", parse_json(group.settings)}});
  }
  Json states = Json::object();
  for (const auto& [index, state] : optimizer.states) {
    const LocalTensor& parameter = model.at(index);
    for (ShardSlice slice : parameter.slices) {
      const std::string parameter_name = slice.names[0];
      Json keys = Json::array();
      for (const auto& [key, tensor] : state.elementwise) {
        keys.push_back(key);
        slice.names = {state_name(name, parameter_name, key)};
        outgoing.add("", LocalTensor{.tensor = tensor,
                                     .slices = {slice},
                                     .synchronized = parameter.synchronized,
                                     .may_have_copies = parameter.may_have_copies,
                                     .has_replicas = parameter.has_replicas});
      }
      states[parameter_name] = {{"elementwise", keys}, {"values", parse_json(state.values)}};
    }
  }
  Json document{{"kind", optimizer.kind}, {"groups", groups}, {"state", states}};
  if (Json rest = parse_json(optimizer.rest); !rest.empty()) document["rest"] = std::move(rest);
  // Earlier releases put only those shares together that refer to no tensors.
  if (optimizer.share) document["share"] = optimizer.tensors.empty() ? "portable" : "fixed";
  const std::string text = document.dump();
  check_json_limits(text);
  outgoing.add(name, Document{text, optimizer.tensors, optimizer.shards});
}

/// Fits one saved optimizer to one of the job's.
class OptimizerReader {
 public:
  OptimizerReader(Incoming& incoming, std::string name, const JobState& job, const Matches& matches)
      : incoming_(incoming), name_(std::move(name)), job_(job), model_(job.model), matches_(matches) {}

  OptimizerState read(const OptimizerState& live) {
    Document document = *incoming_.read_document(name_);
    saved_ = parse_json(document.text);
    if (!unite_ranks(document)) check_layout(document, live);
    if (const auto& kind = as_string(member(saved_, "kind"), "kind"); kind != live.kind && kind != live.wrapper) {
      fail(Kind::Unfit, "it was saved from ", kind, " and cannot be loaded into ", live.kind,
           "; load without an optimizer to get only the weights");
    }
    if (live.share && saved_["kind"] == live.wrapper) {
      TORCH_WARN("this checkpoint is from a release that did not save the state of a ", live.wrapper,
                 ", so the optimizer starts afresh.");
    }
    const auto& groups = as_array(member(saved_, "groups"), "groups");
    if (groups.size() != live.groups.size()) {
      fail(Kind::Unfit, "it was saved with ", groups.size(), " parameter groups but now has ", live.groups.size());
    }
    OptimizerState result{.kind = live.kind, .groups = live.groups, .tensors = std::move(document.tensors)};
    if (saved_.contains("rest")) result.rest = Json(as_object(saved_["rest"], "rest")).dump();
    for (std::size_t number = 0; number < groups.size(); ++number) {
      ParameterGroup& group = result.groups[number];
      check_members(number, groups[number], group);
      group.settings = Json(as_object(member(groups[number], "settings"), "settings")).dump();
      for (const auto index : group.parameters) {
        if (live.share && !live.share->contains(index)) continue;
        if (auto state = read_state(index)) result.states[index] = std::move(*state);
      }
    }
    return result;
  }

 private:
  /// The name under which a slice's parameter was saved, which for tied weights may be another of its names.
  std::string saved_name(std::size_t index, std::size_t slice) const { return name_in_model(*matches_[index][slice]); }

  /// The stages of a pipeline, and ranks that divide whole parameters among them, save the state of different
  /// parameters under the same settings. This job may divide them in another way, or not at all. Returns false, and
  /// changes nothing, if the ranks differed in any other way.
  bool unite_ranks(Document& document) {
    const auto& files = incoming_.checkpoint().manifest.files;
    if (saved_.contains("share") && std::ranges::count(files, 0, &StoredFile::bytes) > 0) {
      fail(Kind::Unfit, "its ranks divided the parameters among them, and the share of one is lost");
    }
    if (!incoming_.varies(name_)) return false;
    StageUnion stages;
    for (int rank = 0; rank < std::ssize(files); ++rank) {
      if (!stages.add(*incoming_.read_document(name_, rank))) return false;
    }
    saved_ = std::move(stages.saved);
    document.tensors = std::move(stages.tensors);
    return true;
  }

  bool is_in_model(const std::string& name) const {
    const auto is_it = [&](const StoredTensor* stored) { return name_in_model(*stored) == name; };
    return std::ranges::any_of(matches_, [&](const auto& slices) { return std::ranges::any_of(slices, is_it); });
  }

  /// Whether the checkpoint shows that this rank held other elements of the parameter when it saved.
  bool has_moved(std::size_t index, std::size_t number) const {
    const ShardSlice& slice = model_[index].slices[number];
    const StoredTensor& stored = *matches_[index][number];
    if (stored.slices.empty() || stored.type.shape != slice.shape || incoming_.wrote(stored, slice)) return false;
    const auto is_slice = [&](const StoredSlice& each) { return each.subset == subset_of(slice); };
    // A replica may have written it.
    return std::ranges::count(stored.slices, incoming_.rank(), &StoredSlice::file) > 0 ||
           (slice.count > 0 && std::ranges::none_of(stored.slices, is_slice));
  }

  /// What differed between the ranks may belong to the elements that each held.
  void check_layout(const Document& document, const OptimizerState& live) const {
    bool varies = incoming_.varies(name_);
    for (std::size_t i = 0; i < document.tensors.size(); ++i) varies |= incoming_.varies(attachment_name(name_, i));
    if (varies && incoming_.resized()) {
      fail(Kind::Unfit, "its ranks had different settings, parameters or unsharded state, so it loads only on ",
           incoming_.checkpoint().manifest.files.size(), " ranks; load without an optimizer to get only the weights");
    }
    if (varies && saved_.contains("share") && !live.share) {
      fail(Kind::Unfit, "its ranks divided the parameters among them and had different settings, so it loads only ",
           "into such an optimizer; load without an optimizer to get only the weights");
    }
    for (std::size_t group = 0; varies && group < live.groups.size(); ++group) {
      for (const auto index : live.groups[group].parameters) {
        for (std::size_t slice = 0; slice < model_.at(index).slices.size(); ++slice) {
          if (!has_moved(index, slice)) continue;
          fail(Kind::Unfit,
               "its ranks had settings or state of their own, so it loads only into the layout that saved ", "it, and ",
               saved_name(index, slice), " is sharded in another way now; load without an optimizer to get ",
               "only the weights");
        }
      }
    }
  }

  /// A parameter that neither is trained nor has state may be left out on either side.
  void check_members(std::size_t number, const Json& saved_group, const ParameterGroup& group) const {
    std::set<std::string> saved;
    for (const Json& name : as_array(member(saved_group, "parameters"), "parameters")) {
      saved.insert(as_string(name, "a parameter"));
    }
    std::set<std::string> live;
    for (const auto index : group.parameters) {
      for (std::size_t slice = 0; slice < model_.at(index).slices.size(); ++slice) {
        const std::string& name = *live.insert(saved_name(index, slice)).first;
        if (!saved.contains(name) && model_[index].tensor.requires_grad()) {
          fail(Kind::Unfit, name, " is in parameter group ", number, " now, but was not when it was saved");
        }
      }
    }
    for (const std::string& name : saved) {
      if (!live.contains(name) && member(saved_, "state").contains(name) && is_in_model(name)) {
        fail(Kind::Unfit, name, " was saved with state in parameter group ", number, ", but is not in that group now");
      }
    }
  }

  std::optional<ParameterState> read_state(std::size_t index) {
    const auto& slices = model_[index].slices;
    if (slices.empty()) return std::nullopt;
    const auto& states = as_object(member(saved_, "state"), "state");
    const auto entry_of = [&](std::size_t slice) {
      const auto found = states.find(saved_name(index, slice));
      return found == states.end() ? Json() : found->second;
    };
    const Json entry = entry_of(0);
    for (std::size_t slice = 1; slice < slices.size(); ++slice) {
      if (entry_of(slice) == entry) continue;
      fail(Kind::Unfit, slices[0].names[0], " and ", slices[slice].names[0], " were not stepped alike, so they cannot ",
           "share the state of one flat parameter; load with use_orig_params on");
    }
    if (entry.is_null()) return std::nullopt;
    ParameterState state{.values = Json(as_object(member(entry, "values"), "values")).dump()};
    for (const Json& item : as_array(member(entry, "elementwise"), "elementwise")) {
      const std::string& key = as_string(item, "a key");
      state.elementwise[key] = read_elementwise(index, key);
    }
    return state;
  }

  at::Tensor read_elementwise(std::size_t index, const std::string& key) {
    const LocalTensor& parameter = model_[index];
    at::Tensor tensor;
    std::int64_t filled = 0;
    for (std::size_t slice = 0; slice < parameter.slices.size(); ++slice) {
      const std::string name = state_name(name_, saved_name(index, slice), key);
      const StoredTensor* stored = incoming_.find(name, parameter, parameter.slices[slice]);
      if (stored == nullptr || stored->type.shape != parameter.slices[slice].shape) {
        fail(Kind::Damaged, name, " is missing or has the wrong shape");
      }
      incoming_.check_copies(name, parameter, parameter.slices[slice]);
      if (!tensor.defined()) {
        // State that had its parameter's dtype follows the parameter to a new one.
        const bool follows = stored->type.dtype == matches_[index][slice]->type.dtype;
        const at::Tensor like = parameter.tensor.detach();
        const at::ScalarType dtype = follows ? like.scalar_type() : torch_dtype(stored->type.dtype);
        const bool is_plain = like.is_cpu() && like.is_contiguous();
        if (ShardSlice only = parameter.slices[0];
            job_.inherit_state && is_plain && parameter.slices.size() == 1 && only.count == like.numel()) {
          only.names = {name};
          if (const at::Tensor kept = job_.inherit_state(only, dtype); kept.defined()) return kept.view(like.sizes());
        }
        tensor =
            job_.allocate_state && is_plain ? job_.allocate_state(like.sizes(), dtype) : at::empty_like(like, dtype);
      }
      incoming_.queue(*stored, tensor, parameter.slices[slice]);
      filled += parameter.slices[slice].count;
    }
    if (filled < tensor.numel()) tensor.zero_();
    return tensor;
  }

  Incoming& incoming_;
  std::string name_;
  const JobState& job_;
  const std::vector<LocalTensor>& model_;
  const Matches& matches_;
  Json saved_;
};

}  // namespace

void add_optimizers(Outgoing& outgoing, const JobState& state) {
  for (std::size_t number = 0; number < state.optimizers.size(); ++number) {
    add_optimizer(outgoing, optimizer_name(number), state.optimizers[number], state.model);
  }
}

std::vector<OptimizerState> read_optimizers(Incoming& incoming, const JobState& state, const Matches& matches) {
  const std::string folder = incoming.checkpoint().folder;
  std::size_t saved = 0;
  while (incoming.find(optimizer_name(saved)) != nullptr) ++saved;
  if (!state.optimizers.empty() && saved != state.optimizers.size()) {
    fail(Kind::Unfit, folder, " holds ", saved, " optimizers, but the load was given ", state.optimizers.size());
  }
  std::vector<OptimizerState> optimizers;
  for (const OptimizerState& live : state.optimizers) {
    OptimizerReader reader(incoming, optimizer_name(optimizers.size()), state, matches);
    optimizers.push_back(reading("the optimizer in " + folder, [&] { return reader.read(live); }));
  }
  incoming.read_queued("the optimizer");
  return optimizers;
}

}  // namespace shoal::checkpoint

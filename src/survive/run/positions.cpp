#include "survive/run/positions.hpp"

#include <utility>

#include "checkpoint/recovery.hpp"
#include "comm/hash.hpp"
#include "shoal/checkpoint/error.hpp"

namespace shoal::survival {
namespace {

using checkpoint::Document;
using checkpoint::Documents;

constexpr const char* kAtStepPrefix = "run/at step/";
constexpr const char* kExtra = "extra";
constexpr const char* kInputs = "inputs";
constexpr const char* kChangedExtra =
    "a tensor in the `extra` of run.step was changed before the next forward, so it is not known which value a "
    "recovery should give back. Give protect that state in `state`, and write the loop with run.steps";

Document cloned(Document document) {
  for (at::Tensor& tensor : document.tensors) tensor = tensor.detach().clone();
  return document;
}

/// Reading those on an accelerator would stall it.
std::string describe_inputs(std::vector<at::Tensor> inputs) {
  std::erase_if(inputs,
                [](const at::Tensor& each) { return !each.is_cpu() || each.is_nested() || !each.has_storage(); });
  return std::to_string(digest_of(Document{"", std::move(inputs)}));
}

}  // namespace

std::uint64_t digest_of(const Document& document) {
  comm::Hash hash;
  hash.add(std::string_view(document.text));
  const auto add = [&](const at::Tensor& tensor) {
    if (tensor.is_meta()) return;
    const at::Tensor plain = tensor.detach().to_dense().cpu().resolve_conj().resolve_neg().contiguous();
    hash.add(digest_of({static_cast<const std::byte*>(plain.const_data_ptr()), plain.nbytes()}));
  };
  for (const at::Tensor& tensor : document.tensors) add(tensor);
  for (const checkpoint::LocalTensor& shard : document.shards) add(shard.tensor);
  return hash.value();
}

void check_same(const checkpoint::Loaded& loaded, const std::string& document, const std::string& what) {
  if (loaded.has_same_ranks || !loaded.differing.contains(document)) return;
  throw CheckpointError(CheckpointError::Kind::Damaged,
                        what +
                            " cannot be restored: each rank had its own, and the number of ranks has changed. "
                            "Keep it the same on all ranks, or give the job spares and a min_ranks");
}

void check_restorable(const checkpoint::Loaded& loaded, const std::string& object, bool may_differ) {
  const std::string what = "state['" + object + "']";
  if (!loaded.documents.contains(kStatePrefix + object)) {
    throw CheckpointError(CheckpointError::Kind::Damaged,
                          what +
                              " cannot be restored: the run that was saved had nothing of that name. To add it, "
                              "load that checkpoint and use another folder");
  }
  if (!may_differ) check_same(loaded, kStatePrefix + object, what);
}

Documents Positions::now(Front& front, bool all) const {
  Documents positions = front.positions(all);
  positions.merge(checkpoint::generator_states(accelerator_));
  return positions;
}

void Positions::install(Front& front, const Documents& positions) const {
  checkpoint::set_generator_states(accelerator_, positions);
  front.set_positions(positions);
}

void Positions::note_step(Front& front) {
  at_step_.clear();
  digests_at_step_.clear();
  for (const auto& [name, document] : now(front, /*all=*/true)) {
    if (name != kExtra && !document.shards.empty()) continue;
    digests_at_step_[name] = digest_of(document);
    at_step_[name] = name == kExtra ? Document{"{}"} : cloned(document);
  }
}

void Positions::note_loop_end(Front& front) { at_step_ = now(front, /*all=*/false); }

void Positions::add_to_record(Front& front, const std::vector<at::Tensor>& inputs, Documents& documents) {
  documents[std::string(kAtStepPrefix) + kInputs] = {describe_inputs(inputs)};
  for (const auto& [name, document] : now(front, /*all=*/true)) {
    if (!digests_at_step_.contains(name) || digest_of(document) == digests_at_step_.at(name)) continue;
    documents[kAtStepPrefix + name] = at_step_.at(name);
    if (name == kExtra && !std::exchange(has_warned_, true)) TORCH_WARN("shoal: ", kChangedExtra, ".");
  }
}

void Positions::add_wanted(Front& front, Documents& wanted) {
  for (const auto& [name, document] : now(front, /*all=*/false)) before_load_.try_emplace(name, cloned(document));
  Documents names = now(front, /*all=*/true);
  names.insert(wanted.begin(), wanted.end());
  names[kInputs], names[kOwnGenerators];
  for (const auto& [name, document] : names) wanted[kAtStepPrefix + name];
}

void Positions::accept(const checkpoint::Loaded& loaded) {
  has_same_ranks_ = loaded.has_same_ranks;
  at_step_.clear();
  for (const auto& [stored, document] : loaded.documents) {
    if (!stored.starts_with(kAtStepPrefix)) continue;
    const std::string name = stored.substr(std::string_view(kAtStepPrefix).size());
    if (name == kExtra) throw CheckpointError(CheckpointError::Kind::Damaged, kChangedExtra);
    // Other ranks draw other numbers anyway.
    const bool is_common = name == kOwnGenerators && !loaded.differing.contains(stored);
    if (has_same_ranks_ || is_common || !(checkpoint::is_generator(name) || name == kInputs)) at_step_[name] = document;
  }
}

void Positions::add_noted(Documents& documents) const {
  for (const auto& [name, document] : at_step_) documents[kAtStepPrefix + name] = document;
}

void Positions::note_restored(Front& front, bool is_at_forward) {
  restored_.clear();
  for (const auto& [name, document] : now(front, is_at_forward)) {
    if (name != kExtra && document.shards.empty()) restored_[name] = cloned(document);
  }
  if (!is_at_forward) return;
  Documents copies;
  for (const auto& [name, document] : at_step_) {
    if (name != kInputs) copies[name] = cloned(document);
  }
  install(front, copies);
}

void Positions::leave_generators_to_set_up(Front& front, bool is_at_forward) const {
  Documents generators = before_load_;
  std::erase_if(generators, [&](const auto& entry) {
    return is_at_forward && (!has_same_ranks_ || entry.first == kOwnGenerators || at_step_.contains(entry.first));
  });
  install(front, generators);
}

void Positions::go_to_loop_end(Front& front) const {
  Documents generators = at_step_;
  std::erase_if(generators, [](const auto& entry) { return !checkpoint::is_generator(entry.first); });
  install(front, generators);
}

void Positions::reinstall_generators(Front& front) const {
  Documents generators = restored_;
  std::erase_if(generators, [](const auto& entry) { return !checkpoint::is_generator(entry.first); });
  install(front, generators);
}

bool Positions::arrive(Front& front) const {
  bool lacks_buffer = false;
  Documents supplied;
  for (const auto& [name, document] : now(front, /*all=*/true)) {
    if (!restored_.contains(name) || (!has_same_ranks_ && checkpoint::is_generator(name))) continue;
    const std::uint64_t digest = digest_of(document);
    if (digest == digest_of(restored_.at(name))) continue;
    // Either the job had not moved it, and the program's set-up has, or it was moved as the last turn ended.
    if (at_step_.contains(name) && digest != digest_of(at_step_.at(name))) {
      throw CheckpointError(
          CheckpointError::Kind::Unfit,
          c10::str(name,
                   " could not be restored: the program has moved it otherwise since protect than it had between ",
                   "its last step and this forward, so this would be another batch. Write the loop with run.steps"));
    }
    supplied[name] = restored_.at(name);
    lacks_buffer |= name.starts_with(kBufferPrefix);
  }
  install(front, supplied);
  return lacks_buffer;
}

void Positions::check_inputs(const std::vector<at::Tensor>& inputs) const {
  if (!at_step_.contains(kInputs) || at_step_.at(kInputs).text == describe_inputs(inputs)) return;
  throw CheckpointError(
      CheckpointError::Kind::Unfit,
      "the job cannot go on as it was: the program changes tensors of the model between run.step and "
      "the next forward, and this forward's inputs are not what they were. Write the loop with run.steps");
}

}  // namespace shoal::survival

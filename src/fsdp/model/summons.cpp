#include "fsdp/model/summons.hpp"

#include <algorithm>
#include <deque>
#include <utility>

#include "fsdp/runtime/attempts.hpp"
#include "fsdp/runtime/tensors.hpp"
#include "fsdp/unit/own_memory.hpp"

namespace shoal::fsdp {
namespace {

std::int64_t version_of(const at::Tensor& copy) { return copy.defined() && !copy.is_inference() ? copy._version() : 0; }

}  // namespace

Summons::Summons(Unit::List units, Summoning purpose) : units_(std::move(units)), purpose_(purpose) {
  for (const auto& unit : units_) {
    TORCH_CHECK(!unit->is_summoned(), "The full parameters of ", unit->leader().title(), " are summoned already.");
  }
  if (purpose == Summoning::Write) check_have_own_memory();
  try {
    for (const auto& unit : units_) {
      std::vector<at::Tensor> copies(unit->parameter_count());
      for (const ParameterGroup& group : unit->groups_) {
        const bool is_left =
            purpose == Summoning::Substitute || (purpose == Summoning::Initialise && group.has_codecs());
        if (!is_left) group.scatter(group.gather_whole(), copies);
      }
      for (const ParameterGroup& group : unit->groups_) {
        group.state->phase = Phase::Summoned;
        group.state->gradients.stash();
      }
      std::ranges::transform(copies, std::back_inserter(versions_.emplace_back()), version_of);
      copies_.push_back(std::move(copies));
    }
  } catch (...) {
    end({});
    throw;
  }
}

/// The copies of two parameters that share memory would be independent, and the last to be written back would win.
void Summons::check_have_own_memory() const {
  const PlainOps plain;
  std::vector<const UnitState*> all;
  std::deque<CurrentShards> current;
  for (const auto& unit : units_) {
    if (std::ranges::count(all, &unit->leader()) > 0) continue;
    for (const auto& other : *unit->model_.lock()) {
      for (const ParameterGroup& group : other->groups_) {
        all.push_back(group.state.get());
        if (!other->is_summoned()) current.emplace_back(*group.state);
      }
    }
  }
  for (const auto& unit : units_) {
    for (const ParameterGroup& group : unit->groups_) {
      if (!group.has_codecs()) check_has_own_memory(*group.state, all, "whole copies of them cannot be written back");
    }
  }
}

void Summons::take_back(std::size_t unit, const ParameterGroup& group, const std::vector<at::Tensor>& whole) const {
  if (!group.has_codecs()) return group.take_back(group.select(whole), purpose_ != Summoning::Read);
  // There is no way back from a decoded parameter to its shards.
  for (std::size_t index = 0; purpose_ == Summoning::Write && index < group.parameters.size(); ++index) {
    const std::size_t place = group.parameters[index];
    TORCH_CHECK(whole.at(place).is_same(copies_[unit][place]) && version_of(whole[place]) == versions_[unit][place],
                "The parameter ", group.state->parameters[index].name(), " is a tensor subclass, and a change to its ",
                "summoned copy cannot be written back. Use load_state_dict.");
  }
}

void Summons::end(const Copies& whole) {
  Attempts attempt;
  for (std::size_t unit = 0; unit < copies_.size(); ++unit) {
    for (const ParameterGroup& group : units_[unit]->groups_) {
      ScheduledUnit& state = *group.state;
      state.phase = Phase::Resting;
      if (!whole.empty()) attempt([&] { take_back(unit, group, whole.at(unit)); });
      // A language may have pointed the whole parameters themselves at the copies.
      state.decoys.drop();
      state.forget_writes();
      state.gradients.unstash();
    }
  }
  copies_.clear();
  attempt.rethrow();
}

}  // namespace shoal::fsdp

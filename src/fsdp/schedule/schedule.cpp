#include "fsdp/schedule/schedule.hpp"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <exception>
#include <stdexcept>
#include <string>
#include <utility>

#include "fsdp/runtime/tensors.hpp"

namespace shoal::fsdp {
namespace {

constexpr std::int64_t kMaxPrefetches = 2;
/// Enough for the root, the unit that runs and the next one.
constexpr std::size_t kBuffersKeptByReshard = 3;
constexpr std::size_t kMaxRecordings = 1024;

std::int64_t version_of(const UnitState& unit) {
  std::int64_t sum = 0;
  for (const Parameter& parameter : unit.parameters) sum += parameter.tensor._version();
  return sum;
}

}  // namespace

Schedule::Schedule(std::vector<std::shared_ptr<UnitState>> units, Calls calls)
    : units_(std::move(units)),
      entries_(units_.size()),
      style_(calls),
      context_(units_.front()->device),
      touch_watch_(storage_owners_, [this](std::span<const std::size_t> touched) { touch(touched); }) {
  for (std::size_t index = 0; index < units_.size(); ++index) {
    const auto parent = std::ranges::find(units_, units_[index]->parent.lock());
    if (parent != units_.end()) entries_[index].parent = parent - units_.begin();
    for (const Parameter& parameter : units_[index]->parameters) {
      tensor_owners_[parameter.tensor.unsafeGetTensorImpl()] = index;
    }
  }
}

Schedule::~Schedule() {
  drop_weights();
  forget_dead_observers();
}

void Schedule::start() {
  for (const auto& unit : units_) {
    if (const auto earlier = unit->schedule.lock()) earlier->retire(*this);
  }
  for (std::size_t index = 0; index < units_.size(); ++index) {
    units_[index]->schedule = weak_from_this();
    units_[index]->index = index;
  }
  watch_backwards(shared_from_this());
}

void Schedule::retire(Schedule& successor) {
  const std::lock_guard lock(mutex_);
  TORCH_CHECK(pass_depth_ == 0, "A sharded model cannot be given a new root while ", units_.front()->title(), " runs.");
  for (const auto& unit : units_) reshard(*unit);
  // Their graphs may still have a backward to come.
  for (const auto& recording : std::exchange(recordings_, {})) {
    for (Span& span : recording->spans) {
      span.unit = std::ranges::find(successor.units_, units_[span.unit]) - successor.units_.begin();
      span.begin.tick += successor.ticks_;
      span.end.tick += successor.ticks_;
    }
    std::erase_if(recording->spans, [&](const Span& span) { return span.unit == successor.units_.size(); });
    successor.recordings_.push_back(recording);
  }
  successor.ticks_ += ticks_;
  drop_weights();
  for (const auto& unit : units_) unit->schedule.reset();
  retired_ = true;
}

void Schedule::drop_weights() noexcept {
  if (retired_) return;
  for (const auto& unit : units_) {
    try {
      if (const auto weights = std::move(unit->weights)) weights->release(/*backward_follows=*/false);
    } catch (const std::exception&) {
      unit->withdraw_weights();
    }
  }
}

std::size_t Schedule::index_of(const UnitState& unit) const {
  TORCH_CHECK(!retired_ && unit.schedule.lock().get() == this, "This root does not run ", unit.title(), ".");
  return unit.index;
}

bool Schedule::is_within(std::size_t unit, std::size_t ancestor) const {
  for (std::optional<std::size_t> next = unit; next; next = entries_[*next].parent) {
    if (*next == ancestor) return true;
  }
  return false;
}

bool Schedule::is_weight(const at::Tensor& tensor) const {
  const std::lock_guard lock(mutex_);
  return tensor.defined() &&
         storage_owners_.contains(tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl());
}

void Schedule::open_pass(const char* kind) {
  if (pass_depth_++ > 0) return;
  ++pass_number_;
  pass_kind_ = kind;
  context_.collectives.begin_pass();
}

/// Returns whether it wrote to the shards.
bool Schedule::prepare_weights(std::size_t index) {
  UnitState& unit = *units_[index];
  Entry& entry = entries_[index];
  if (backwards_.empty()) unit.gradients.check_none_missed();
  const bool moved = unit.adopt_shards() != Adoption::Nothing;
  if (unit.weights && unit.weights->resident() == unit.needs_gathering()) {
    std::exchange(unit.weights, nullptr)->release(/*backward_follows=*/false);
  }
  if (!unit.weights) {
    unit.weights = unit.needs_gathering() ? make_gathered_weights(unit, context_) : make_resident_weights(unit);
    any_gathered_ = std::ranges::any_of(units_, &UnitState::needs_gathering);
    std::erase_if(storage_owners_, [&](const auto& owner) { return owner.second == index; });
    for (const at::Tensor& placeholder : unit.weight_handles)
      storage_owners_[placeholder.storage().unsafeGetStorageImpl()] = index;
  }
  const bool still_valid = std::exchange(entry.carried, false) || entry.pin;
  if (moved || !still_valid || unit.weights->resident()) unit.weights->renew();
  return moved;
}

void Schedule::note_shared(const UnitState& unit, std::vector<Group>& groups) const {
  if (unit.store.sharing() != Sharing::Host || !unit.weights || !unit.weights->resident()) return;
  const auto same = [&](const Group& group) { return group.backend() == unit.mesh.shard->backend(); };
  if (std::ranges::none_of(groups, same)) groups.push_back(*unit.mesh.shard);
}

void Schedule::await_shards(const Marker& written) {
  context_.streams.wait(StreamRole::Cast, written);    // order: the optimizer's step comes before the cast
  context_.streams.wait(StreamRole::Gather, written);  // order: the optimizer's step comes before the gather
}

void Schedule::prepare(std::span<const std::size_t> units, bool forward) {
  std::vector<Group> groups;
  std::vector<std::size_t> prepared;
  bool written = false;
  for (const std::size_t index : units) {
    UnitState& unit = *units_[index];
    Entry& entry = entries_[index];
    if (entry.prepared || (!forward && !unit.weights)) continue;
    entry.prepared = true;
    prepared.push_back(index);
    if (!entry.pin) entry.version = version_of(unit);
    if (forward) {
      written |= prepare_weights(index);
    } else {
      unit.adapter->refresh(unit.store.shards());
    }
    unit.copy_requires_grad();
    note_shared(unit, groups);
  }
  if (prepared.empty()) return;

  const Marker stepped = forward ? std::exchange(post_optimizer_, nullptr) : nullptr;
  await_shards(stepped && !written ? stepped : context_.streams.mark(StreamRole::Compute));
  for (const Group& group : groups) {
    context_.collectives.barrier(group,
                                 c10::str("begin ", pass_kind_, ", pass ", pass_number_, units_[0]->label(" of")));
  }
  for (const std::size_t index : prepared) {
    UnitState& unit = *units_[index];
    note_shared(unit, pass_groups_);
    if (unit.weights->resident()) unit.weights->make_present();
    set_exposed(index, true);
  }
}

void Schedule::set_exposed(std::size_t unit, bool exposed) {
  if (std::exchange(entries_[unit].exposed, exposed) != exposed) units_[unit]->adapter->expose(exposed);
}

void Schedule::end_transfers(bool barrier) {
  bool offloaded = false;
  for (std::size_t index = 0; index < units_.size(); ++index) {
    UnitState& unit = *units_[index];
    if (!entries_[index].prepared || !unit.weights) continue;
    offloaded |= unit.store.home() != context_.device;
    // A prefetch that was not needed after all still reads shards, which may now be written.
    if (unit.weights->presence() == Presence::Arriving && !entries_[index].pin) unit.weights->release(false);
  }
  const Streams& streams = context_.streams;
  if (offloaded)
    Streams::block_host(streams.mark(StreamRole::Cast));  // order: shards are copied before the host steps them
  if (!barrier) return;
  for (const Group& group : pass_groups_) {
    context_.collectives.barrier(group, c10::str("end ", pass_kind_, ", pass ", pass_number_, units_[0]->label(" of")));
  }
}

void Schedule::check_unwritten(std::size_t index) {
  const UnitState& unit = *units_[index];
  const std::int64_t version = version_of(unit);
  if (std::exchange(entries_[index].version, version) == version || unit.options.writes_weights) return;
  if (unit.store.sharing() == Sharing::Alone && !unit.options.mixed_precision.param_dtype) return;
  TORCH_CHECK(false, "The weights of ", unit.title(), " were changed in place while they were whole. Such a write is ",
              "lost, or races with other ranks. If forward must make it, set writes_weights for the unit. Otherwise ",
              "write to the shards, or inside the scope that summons full parameters.");
}

void Schedule::close_pass(bool failed, bool barrier) {
  if (--pass_depth_ > 0) return;
  std::exception_ptr error;
  const auto attempt = [&](const auto& action) {
    try {
      action();
    } catch (...) {
      if (!error) error = std::current_exception();
    }
  };
  attempt([&] {
    const PlainOps plain;
    end_transfers(barrier);
  });
  pass_groups_.clear();
  for (std::size_t index = 0; index < units_.size(); ++index) {
    UnitState& unit = *units_[index];
    Entry& entry = entries_[index];
    if (!std::exchange(entry.prepared, false)) continue;
    if (unit.weights && unit.weights->resident() && !entry.pin) unit.weights->release(/*backward_follows=*/false);
    attempt([&] { set_exposed(index, entry.pin && unit.weights && unit.weights->presence() == Presence::Present); });
    attempt([&] { unit.adapter->rest(unit.store.shards()); });
    attempt([&] { check_unwritten(index); });
  }
  context_.collectives.end_pass();
  if (!error && !failed) attempt([&] { run_gradient_hooks(); });
  hooks_due_.clear();
  if (error && !failed) std::rethrow_exception(error);
}

void Schedule::run_gradient_hooks() {
  const c10::NoGradGuard no_grad;
  for (const at::Tensor& shard : std::exchange(hooks_due_, {})) {
    if (const auto& hook = torch::autograd::impl::post_acc_grad_hooks(shard)) (*hook)(shard);
  }
}

std::shared_ptr<Recording> Schedule::begin_recording(bool lasting) {
  auto recording = std::make_shared<Recording>();
  recording->thread = at::RecordFunction::currentThreadId();
  recording->first_node = at::sequence_number::peek();
  if (!lasting) return recomputations_.emplace_back(std::move(recording));
  return recordings_.emplace_back(std::move(recording));
}

void Schedule::end_recording(const std::shared_ptr<Recording>& recording) {
  recording->end_node = at::sequence_number::peek();
  // Node numbers mean nothing on another thread, where a backward may end an explicit unshard.
  if (recording->first_node == recording->end_node || recording->thread != at::RecordFunction::currentThreadId()) {
    const auto found = std::find(recordings_.rbegin(), recordings_.rend(), recording);
    if (found != recordings_.rend()) recordings_.erase(std::next(found).base());
  }
  // Calling each unit on its own takes a recording for each, so the limit also grows with the model.
  const auto limit = [&] { return kMaxRecordings * units_.size() / std::max<std::size_t>(recording->spans.size(), 1); };
  while (recordings_.size() > std::max(kMaxRecordings, limit())) recordings_.pop_front();
}

Schedule::Hold Schedule::begin_span(std::size_t unit, std::shared_ptr<Recording> recording, std::uint64_t node,
                                    bool grad_enabled) {
  if (!recording) return {unit};
  recording->spans.push_back({unit, {node, ++ticks_}, {}, grad_enabled && units_[unit]->trainable()});
  const std::size_t span = recording->spans.size() - 1;
  return {unit, std::move(recording), span};
}

bool Schedule::end_span(const Hold& hold) {
  if (!hold.recording) return false;
  Span& span = hold.recording->spans[hold.span];
  span.end = {at::sequence_number::peek(), ++ticks_};
  return span.needs_backward();
}

void Schedule::prefetch(std::size_t index) {
  const UnitState& unit = *units_[index];
  if (!entries_[index].prepared) return;
  if (unit.options.limit_all_gathers && context_.prefetches_in_flight >= kMaxPrefetches) return;
  unit.weights->prefetch();
}

void Schedule::prefetch(const UnitState::Links& units) {
  for (const auto& link : units) {
    const auto unit = link.lock();
    if (unit && unit->schedule.lock().get() == this) prefetch(unit->index);
  }
}

void Schedule::unshard(UnitState& unit, bool async) {
  const std::lock_guard lock(mutex_);
  const std::size_t index = index_of(unit);
  Entry& entry = entries_[index];
  open_pass("unshard");
  try {
    const PlainOps plain;
    prepare({&index, 1}, /*forward=*/true);
    if (async) {
      prefetch(index);
    } else {
      unit.weights->make_present();
    }
    if (!entry.pin) entry.pin = begin_span(index, begin_recording(true), at::sequence_number::peek(), true);
  } catch (...) {
    close_pass(/*failed=*/true);
    throw;
  }
  close_pass(/*failed=*/false);
}

void Schedule::unpin(std::size_t unit) {
  if (const std::optional<Hold> pin = std::exchange(entries_[unit].pin, std::nullopt)) {
    end_span(*pin);
    end_recording(pin->recording);
  }
}

void Schedule::reshard(UnitState& unit) {
  const std::lock_guard lock(mutex_);
  const std::size_t index = index_of(unit);
  Entry& entry = entries_[index];
  entry.carried = false;
  const bool pinned = entry.pin.has_value();
  unpin(index);
  if (unit.weights && !unit.weights->resident() && entry.holds == 0) {
    const PlainOps plain;
    unit.weights->release(/*backward_follows=*/false);
    if (pinned) context_.gathered.trim(kBuffersKeptByReshard);
  }
  if (!pinned || entry.prepared) return;
  open_pass("reshard");
  unit.adapter->refresh(unit.store.shards());
  entry.prepared = true;
  note_shared(unit, pass_groups_);
  close_pass(/*failed=*/false);
}

void Schedule::prepare_for_writes(UnitState& unit) {
  const std::lock_guard lock(mutex_);
  TORCH_CHECK(pass_depth_ == 0, "The full parameters of ", unit.title(), " cannot be summoned or written inside a ",
              "forward or backward pass.");
  reshard(unit);
}

void Schedule::reset() {
  const std::lock_guard lock(mutex_);
  while (!backwards_.empty()) abandon(*backwards_.back());
  // Without their barriers, since other ranks need not have been in the same calls.
  pass_groups_.clear();
  while (!calls_.empty()) end_call(/*failed=*/true);
  touch_watch_.take_error();
  discard_gradients();
}

}  // namespace shoal::fsdp

#include "survive/run/loop.hpp"

#include <c10/util/ScopeExit.h>

#include <utility>

#include "shoal/checkpoint/error.hpp"
#include "survive/job/job.hpp"

namespace shoal::survival {

using Moment = Whereabouts::Moment;

constexpr const char* kIntoLastTurn =
    "Move that code into the last turn of the loop before it, or call protect again for each phase";

void Loop::check_usable() const {
  TORCH_CHECK(!is_broken_, "An earlier step of this run raised an error half way. Let that error end the function ",
              "that survives, or call protect again.");
  TORCH_CHECK(
      protection_.is_current(),
      "This run ended when protect was called again, since a death between the steps of two runs would restore ",
      "them at different steps. Protect one module that holds all the models, with all their optimizers, and ",
      "step them in one turn of `for step in run.steps(n)`.");
}

checkpoint::LoadSteps Loop::steps_to_load(Front& front) {
  checkpoint::LoadSteps steps = front.steps_to_load();
  const auto model = std::make_shared<std::vector<checkpoint::LocalTensor>>();
  steps.describe = [this, &front, model, describe = std::move(steps.describe)] {
    checkpoint::JobState state = describe();
    positions_.set_accelerator(state.accelerator);
    positions_.add_wanted(front, state.documents);
    state.documents.insert({{kWhereaboutsName, {}}, {kGradientsName, {}}});
    // References to tensors on the meta device would stand in the way of swapping them.
    const auto is_meta = [](const checkpoint::LocalTensor& local) { return local.tensor.is_meta(); };
    if (std::ranges::none_of(state.model, is_meta)) *model = state.model;
    return state;
  };
  steps.accept = [this, model, accept = std::move(steps.accept)](checkpoint::Loaded loaded) {
    positions_.accept(loaded);
    restored_gradients_ = read_gradients(loaded, std::exchange(*model, {}));
    const auto whereabouts = loaded.documents.extract(kWhereaboutsName);
    whereabouts_ = whereabouts ? Whereabouts::from_json(whereabouts.mapped().text) : Whereabouts();
    std::erase_if(loaded.documents,
                  [](const auto& entry) { return entry.first.starts_with("run/") && entry.first != kRunName; });
    accept(std::move(loaded));
  };
  return steps;
}

void Loop::install_gradients(Front& front) {
  front.set_gradients(restored_gradients_.all);
  if (Recorder* recorder = protection_.recorder()) {
    for (const at::Tensor& lost : restored_gradients_.lost) recorder->spent_gradients().note_lost(lost);
  }
}

void Loop::start(Front& front) {
  const Settings given = front.settings();
  std::optional<Protection::Restored> restored = protection_.restore(steps_to_load(front));
  front.report_forwards(protection_.recorder() != nullptr);
  save_observer_ = std::make_shared<const std::function<void()>>([this] { note_use("saves the model"); });
  checkpoint::observe_saves(save_observer_);
  if (!restored) return;
  if (restored->is_from_folder) {
    whereabouts_.moment = Moment::Loaded;
    whereabouts_.save.reset();
    if (restored->steps == 0) restored->steps = front.step_in_extra().value_or(-1);
  }
  if (restored->steps < 0) {
    throw CheckpointError(CheckpointError::Kind::Unfit,
                          "the checkpoint in the run's folder does not say how many steps it has behind it: no run "
                          "saved it, and its extra has no \"step\"");
  }
  steps_done_ = restored->steps;
  install_gradients(front);
  if (protection_.recorder() != nullptr) {
    count_at_record_ = front.count_steps();
    Snapshot snapshot = describe(front);
    positions_.add_noted(snapshot.state.documents);
    protection_.write(steps_done_, &snapshot, /*goes_on=*/false);
    protection_.settle();
    protection_.note_step(steps_done_);
    is_surveyed_ = true;
  }
  positions_.note_restored(front, whereabouts_.moment == Moment::Forward);
  is_catching_up_ = true;
  protection_.announce(*restored, given, front.settings());
  const std::optional<Whereabouts::Save> save = whereabouts_.save;
  if (save && save->step > protection_.steps_on_disk() && protection_.has_folder())
    save_now(front, save->options, /*in_background=*/false);
  const bool is_at_forward = whereabouts_.moment == Moment::Forward;
  if (is_at_forward || awaits_loop()) positions_.leave_generators_to_set_up(front, is_at_forward);
}

bool Loop::awaits_loop() const {
  const Moment moment = whereabouts_.moment;
  return is_catching_up_ && whereabouts_.limit >= 0 && (moment == Moment::Turn || moment == Moment::Loaded);
}

void Loop::note_use(const std::string& what) {
  if (open_loop_ != 0 || loops_ == 0 || !protection_.is_current()) return;
  if (use_after_loop_.empty()) use_after_loop_ = what;
  if (!awaits_loop() || skipped_loop_.value_or(steps_done_) == steps_done_) return;
  throw CheckpointError(
      CheckpointError::Kind::Unfit,
      c10::str("the job cannot go on as it was: the program ", what, " after run.steps(", *skipped_loop_,
               "), but the state that is left is that of step ", steps_done_, ". ", kIntoLastTurn));
}

void Loop::warn_of_use(const std::string& what) {
  if (!can_restore() || std::exchange(has_warned_of_use_, true)) return;
  TORCH_WARN("shoal: the program ", what,
             " between two loops of run.steps. A recovery from a later step will fail if "
             "it runs that code again. ",
             kIntoLastTurn, ".");
}

void Loop::note_loop_end(Front& front) {
  open_loop_ = 0;
  positions_.note_loop_end(front);
  front.report_forwards(can_restore());
}

Snapshot Loop::describe(Front& front) {
  Snapshot snapshot = front.describe();
  if (snapshot.is_new) model_ = snapshot.state.model;
  positions_.set_accelerator(snapshot.state.accelerator);
  SpentGradients& spent = protection_.recorder()->spent_gradients();
  const std::int64_t count = front.count_steps();
  spent.begin(std::exchange(count_at_record_, count) != count);
  const bool keeps_values = !whereabouts_.has_spent || whereabouts_.carries_gradients;
  checkpoint::Documents& documents = snapshot.state.documents;
  documents[kGradientsName] = describe_gradients(model_, front.gradients(), keeps_values ? nullptr : &spent);
  documents[kWhereaboutsName] = {whereabouts_.to_json()};
  return snapshot;
}

bool Loop::revert(Front& front, bool with_positions) {
  front.reinstall(with_positions);
  Snapshot snapshot = describe(front);
  std::erase_if(snapshot.state.documents, [&](const auto& entry) {
    return !with_positions && entry.first.starts_with(kStatePrefix) && entry.second.shards.empty();
  });
  return protection_.recorder()->revert(snapshot);
}

bool Loop::end_catching_up(Front& front) {
  if (!std::exchange(is_catching_up_, false)) return false;
  Job::of_this_process().refuse_to_end("");
  restored_gradients_ = {};
  positions_.forget_load();
  front.forget_load();
  return true;
}

void Loop::load_again(Front& front) {
  protection_.load_folder(steps_to_load(front));
  install_gradients(front);
}

bool Loop::catch_up_at_loop(Front& front, std::int64_t limit) {
  const Whereabouts::Meeting meeting = whereabouts_.meet(limit, steps_done_);
  if (meeting == Whereabouts::Meeting::Refuse) {
    throw CheckpointError(
        CheckpointError::Kind::Unfit,
        c10::str("the job was in run.steps(", whereabouts_.limit, ") after step ", steps_done_, ", but now asks for ",
                 "run.steps(", limit, "), so the code between its loops would not run as it did. Give each loop the ",
                 "same number in every try, and let finished loops run: they yield nothing"));
  }
  if (meeting == Whereabouts::Meeting::Skip) {
    skipped_loop_ = limit;
    front.report_forwards(true);
    if (awaits_loop()) positions_.go_to_loop_end(front);
    if (whereabouts_.moment == Moment::Turn) {
      Job::of_this_process().refuse_to_end(
          c10::str("the job was in run.steps(", whereabouts_.limit, ") after step ", steps_done_, ", and has not come ",
                   "back to that loop: the code between its loops has decided otherwise on the restored state. Move ",
                   "that code into the turns of one loop"));
    }
    return false;
  }
  if (whereabouts_.moment == Moment::Turn) {
    install_gradients(front);
    revert(front, /*with_positions=*/true);
  } else if (whereabouts_.moment == Moment::Loaded && skipped_loop_) {
    load_again(front);
  }
  positions_.reinstall_generators(front);
  return true;
}

std::int64_t Loop::begin_loop(Front& front, std::int64_t limit) {
  TORCH_CHECK_VALUE(limit >= 0, "run.steps takes the number of steps at which the loop ends, not ", limit, ".");
  check_usable();
  leave_turn(front);
  const std::int64_t loop = ++loops_;
  const std::string use = std::exchange(use_after_loop_, {});
  // What Shoal itself reads here is no use.
  open_loop_ = loop;
  if (is_catching_up_ && !catch_up_at_loop(front, limit)) return open_loop_ = 0, loop;
  const bool has_caught_up = end_catching_up(front);
  front.report_forwards(false);
  awaits_forward_ = has_seen_forward_ = false;
  if (limit <= steps_done_) return note_loop_end(front), loop;

  whereabouts_.saves_after_loop = 0;
  const bool follows_use = !use.empty() && whereabouts_.limit != limit;
  if (follows_use) warn_of_use(use);
  const bool is_new_loop = std::exchange(whereabouts_.limit, limit) != limit || !has_caught_up;
  if (protection_.recorder() == nullptr) return loop;
  protection_.settle();
  // Otherwise a recovery could not tell whether the code before this loop has run. If that has read the model, it is
  // better run again.
  if (steps_done_ > 0 && is_new_loop && !follows_use) record_turn(front);
  if (!std::exchange(is_surveyed_, true)) protection_.recorder()->survey(describe(front));
  return loop;
}

bool Loop::next_turn(Front& front, std::int64_t loop) {
  if (loop != open_loop_) return false;
  check_usable();
  if (is_in_turn_) end_turn(front);
  is_in_turn_ = steps_done_ < whereabouts_.limit;
  if (!is_in_turn_) note_loop_end(front);
  count_at_turn_ = front.count_steps();
  return is_in_turn_;
}

void Loop::end_turn(Front& front) {
  is_in_turn_ = false;
  ++steps_done_;
  whereabouts_.has_spent = front.count_steps() != count_at_turn_;
  make_asked_save(front);
  record_turn(front);
}

void Loop::record_turn(Front& front) {
  Recorder* const recorder = protection_.recorder();
  // Each rank has other gradients then, in the engine. The last record stays, so the turns since are one.
  if (recorder == nullptr || front.has_unsynced_gradients()) return;
  whereabouts_.moment = Moment::Turn;
  std::erase_if(whereabouts_.left_early, [&](std::int64_t limit) { return limit <= steps_done_; });
  const auto record = [&] {
    Snapshot snapshot = describe(front);
    positions_.add_noted(snapshot.state.documents);
    protection_.write(steps_done_, &snapshot, /*goes_on=*/false);
    return protection_.settle(recorder->spent_gradients().are_carried() && !whereabouts_.carries_gradients);
  };
  if (record()) {
    whereabouts_.carries_gradients = true;
    record();
  }
  is_surveyed_ = true;
  protection_.note_step(steps_done_);
}

void Loop::leave_turn(Front& front) {
  if (!std::exchange(is_in_turn_, false)) return;
  const auto ends = c10::make_scope_exit([&] { open_loop_ = 0; });
  whereabouts_.left_early.insert(whereabouts_.limit);
  positions_.note_loop_end(front);
  front.report_forwards(can_restore());
  if (front.count_steps() != count_at_turn_) {
    ++steps_done_;
    whereabouts_.has_spent = true;
  }
  make_asked_save(front);
}

void Loop::leave_loop(Front& front, std::int64_t loop) noexcept {
  try {
    if (loop == open_loop_) leave_turn(front);
  } catch (const c10::DistError&) {
    // The fault has reached the program too, or will at its next call.
  } catch (const std::exception& error) {
    checkpoint::report_failed_save(error.what());
  }
}

void Loop::step(Front& front) {
  check_usable();
  if (is_in_turn_) return front.step();
  Recorder* const recorder = protection_.recorder();
  if (awaits_loop()) positions_.reinstall_generators(front);
  end_catching_up(front);
  if (recorder != nullptr) {
    if (std::exchange(awaits_forward_, false)) protection_.write(steps_done_, nullptr, /*goes_on=*/true);
    protection_.settle();
    TORCH_CHECK(has_seen_forward_ || whereabouts_.moment != Moment::Step || !recorder->has_written_parameters(),
                "The program has changed parameters outside run.step, and Shoal sees no call of the model, so a ",
                "recovery could not tell whether to make that change again. Write the loop with run.steps.");
    if (!std::exchange(is_surveyed_, true)) recorder->survey(describe(front));
  }
  is_broken_ = true;
  front.step();
  ++steps_done_;
  is_broken_ = false;
  whereabouts_.has_spent = false;
  if (recorder == nullptr) return;
  protection_.note_step(steps_done_);
  front.report_forwards(true);
  awaits_forward_ = std::exchange(has_seen_forward_, false);
  awaits_forward_ ? positions_.note_step(front) : record_step(front, Moment::Step, {});
}

void Loop::record_step(Front& front, Moment moment, const std::vector<at::Tensor>& inputs) {
  whereabouts_.moment = moment;
  Snapshot snapshot = describe(front);
  if (moment == Moment::Forward) positions_.add_to_record(front, inputs, snapshot.state.documents);
  protection_.write(steps_done_, &snapshot, /*goes_on=*/true);
}

void Loop::catch_up_at_forward(Front& front, bool trains, const std::vector<at::Tensor>& inputs) {
  if (!trains && has_evaluated_) return;
  const bool lacked_buffer = trains && positions_.arrive(front);
  const bool has_rewritten = revert(front, /*with_positions=*/false);
  if (trains && (lacked_buffer || has_rewritten)) positions_.check_inputs(inputs);
  if (has_rewritten && has_evaluated_) {
    throw CheckpointError(
        CheckpointError::Kind::Unfit,
        "the job cannot go on as it was: the program changes parameters between an evaluation and the "
        "forward that trains, and that evaluation has seen them changed. Write the loop with run.steps");
  }
  has_evaluated_ = true;
}

void Loop::before_forward(Front& front, bool trains, const std::vector<at::Tensor>& inputs) {
  const bool was_unused = use_after_loop_.empty();
  note_use("calls the model");
  if (was_unused && !use_after_loop_.empty() && !awaits_forward_ && !is_catching_up_)
    return front.report_forwards(false);
  if (protection_.recorder() == nullptr || !protection_.is_current() || is_broken_) return front.report_forwards(false);
  const bool catches_up = is_catching_up_ && whereabouts_.moment == Moment::Forward;
  if (catches_up) catch_up_at_forward(front, trains, inputs);
  if (!trains) return;
  if (catches_up) end_catching_up(front);
  has_seen_forward_ = true;
  front.report_forwards(false);
  if (std::exchange(awaits_forward_, false)) record_step(front, Moment::Forward, inputs);
}

std::function<void()> Loop::save_now(Front& front, const SaveOptions& options, bool in_background, bool is_after_turn) {
  TORCH_CHECK(steps_done_ > 0 && !is_broken_, "This run has no whole step to save.");
  const auto describe = [&] {
    TORCH_CHECK(!front.has_unsynced_gradients() || loops_ == 0,
                "This turn has left gradients that are not synced, which no checkpoint can hold. Save in a turn that "
                "syncs them.");
    checkpoint::JobState state = front.describe_for_save(options.trainable_only, is_after_turn);
    state.documents[kWhereaboutsName] = {whereabouts_.to_json()};
    if (loops_ > 0 || awaits_loop()) positions_.add_noted(state.documents);
    if (loops_ > 0 && (!whereabouts_.has_spent || whereabouts_.carries_gradients))
      state.documents[kGradientsName] = describe_gradients(state.model, front.gradients(), nullptr);
    return state;
  };
  std::function<void()> wait = protection_.save(steps_done_, describe, options.keep_last, in_background);
  whereabouts_.save = {steps_done_, options};
  return wait;
}

void Loop::make_asked_save(Front& front) {
  if (const std::optional<AskedSave> asked = std::exchange(asked_save_, std::nullopt))
    *asked->wait = save_now(front, asked->options, asked->in_background, /*is_after_turn=*/true);
}

std::function<void()> Loop::save(Front& front, const SaveOptions& options, bool in_background) {
  TORCH_CHECK_VALUE(protection_.has_folder(), "This run cannot save, because protect was given no folder.");
  // The job has made that save, of an earlier step than the one that the program has now.
  if (awaits_loop() && skipped_loop_) {
    if (skipped_loop_ == whereabouts_.limit && ++saves_skipped_ == whereabouts_.saves_after_loop) {
      load_again(front);
      positions_.reinstall_generators(front);
      end_catching_up(front);
    }
    return [] {};
  }
  if (!is_in_turn_) {
    const auto is_no_use = c10::make_scope_exit([this, use = use_after_loop_] { use_after_loop_ = use; });
    if (loops_ > 0 && steps_done_ == whereabouts_.limit)
      ++whereabouts_.saves_after_loop;
    else
      whereabouts_.saves_after_loop = 0;
    return save_now(front, options, in_background);
  }
  TORCH_CHECK_VALUE(options.keep_last >= 1, "keep_last must be at least 1, not ", options.keep_last);
  if (!asked_save_) asked_save_ = {.in_background = true, .wait = std::make_shared<std::function<void()>>()};
  asked_save_->options = options;
  asked_save_->in_background &= in_background;
  return [wait = asked_save_->wait] {
    TORCH_CHECK(*wait,
                "A save is made as its turn of run.steps ends, so wait for it in a later turn, or after the loop.");
    (*wait)();
  };
}

}  // namespace shoal::survival

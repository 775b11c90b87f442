#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "survive/run/front.hpp"
#include "survive/run/left_gradients.hpp"
#include "survive/run/positions.hpp"
#include "survive/run/protection.hpp"
#include "survive/run/whereabouts.hpp"

namespace shoal::survival {

/// What the two languages' runs have in common: when a record or a checkpoint is taken, and how a restored program
/// gets back to that moment. All ranks make the same calls, and always with the same front.
///
/// A restored program runs its set-up again, and the code between the loops that it had finished. Until it has *caught
/// up*, by reaching the loop or the forward at which the record was taken, what it does to the state is taken back.
class Loop {
 public:
  Loop(const c10::intrusive_ptr<c10d::Backend>& group, ProtectOptions options)
      : protection_(group, std::move(options)) {}

  /// Restores the last whole step, if there is one.
  void start(Front& front);
  std::int64_t steps_done() const { return steps_done_; }
  /// Of the last loop of turns that the job has begun, or -1.
  std::int64_t limit() const { return whereabouts_.limit; }
  /// Whether memory or a folder could give a later try this run's state.
  bool can_restore() const { return protection_.recorder() != nullptr || protection_.has_folder(); }
  /// For a run that has restored nothing, in a framework that has loaded a checkpoint of its own.
  void count_from(std::int64_t steps) { steps_done_ = steps; }

  /// Begins a loop of turns, and returns its number.
  std::int64_t begin_loop(Front& front, std::int64_t limit);
  /// Ends the loop's open turn, if there is one. Returns whether it has begun another.
  bool next_turn(Front& front, std::int64_t loop);
  /// The program has left the loop, by a break or an exception. Its open turn counts if an optimizer has stepped in it.
  void leave_loop(Front& front, std::int64_t loop) noexcept;

  /// The program is about to read the model, in the way that `what` says. Throws if it has skipped a finished loop and
  /// not yet caught up, since it would get a later state than the job did.
  void note_use(const std::string& what);

  void step(Front& front);
  /// `trains` tells the forward of the next step from an evaluation.
  void before_forward(Front& front, bool trains, const std::vector<at::Tensor>& inputs);

  /// Inside a turn, it is made as that ends. Returns how to wait for it.
  std::function<void()> save(Front& front, const SaveOptions& options, bool in_background);

 private:
  struct AskedSave {
    SaveOptions options;
    bool in_background = false;
    /// Empty until it has been started.
    std::shared_ptr<std::function<void()>> wait;
  };

  void check_usable() const;
  /// Whether the program has yet to reach the loop of turns that the job was in.
  bool awaits_loop() const;
  checkpoint::LoadSteps steps_to_load(Front& front);
  void install_gradients(Front& front);
  Snapshot describe(Front& front);
  void record_turn(Front& front);
  void record_step(Front& front, Whereabouts::Moment moment, const std::vector<at::Tensor>& inputs);
  void end_turn(Front& front);
  void leave_turn(Front& front);
  void note_loop_end(Front& front);
  void warn_of_use(const std::string& what);
  void make_asked_save(Front& front);
  std::function<void()> save_now(Front& front, const SaveOptions& options, bool in_background,
                                 bool is_after_turn = false);
  /// Returns false for a loop that the job had finished.
  bool catch_up_at_loop(Front& front, std::int64_t limit);
  /// For a program that has skipped loops, on the way to where the checkpoint was saved.
  void load_again(Front& front);
  void catch_up_at_forward(Front& front, bool trains, const std::vector<at::Tensor>& inputs);
  /// Returns whether the program had still been catching up.
  bool end_catching_up(Front& front);
  /// Returns whether any parameter had been changed.
  bool revert(Front& front, bool with_positions);

  Protection protection_;
  Positions positions_;
  Whereabouts whereabouts_;
  std::int64_t steps_done_ = 0;
  /// The model's part of the last description.
  std::vector<checkpoint::LocalTensor> model_;
  bool is_surveyed_ = false;
  /// A step was left half done.
  bool is_broken_ = false;

  // Of a restored program.
  bool is_catching_up_ = false;
  /// The limit of the last loop that it has skipped.
  std::optional<std::int64_t> skipped_loop_;
  int saves_skipped_ = 0;
  bool has_evaluated_ = false;
  RestoredGradients restored_gradients_;

  // Of turns.
  std::int64_t loops_ = 0;
  /// The loop that may go on, or 0.
  std::int64_t open_loop_ = 0;
  bool is_in_turn_ = false;
  std::int64_t count_at_turn_ = 0;
  std::int64_t count_at_record_ = 0;
  std::optional<AskedSave> asked_save_;
  /// How the program has first read the model since a loop ended.
  std::string use_after_loop_;
  bool has_warned_of_use_ = false;
  std::shared_ptr<const std::function<void()>> save_observer_;

  // Of Run::step.
  bool has_seen_forward_ = false;
  bool awaits_forward_ = false;
};

}  // namespace shoal::survival

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "checkpoint/load.hpp"
#include "survive/memory/recorder.hpp"

namespace shoal::survival {

/// The document in which a front keeps what it wants, and what precedes the name of each object in `state`.
inline constexpr const char* kRunName = "run/values";
inline constexpr const char* kStatePrefix = "state/";
/// The position that has the generators which the program has made itself.
inline constexpr const char* kOwnGenerators = "random/own";
/// What precedes a buffer's name among the positions. Its document has one tensor.
inline constexpr const char* kBufferPrefix = "buffer/";

/// The settings that a program chose for its optimizers and schedulers, as text and by name.
using Settings = std::map<std::string, std::string>;
/// This rank's part of each, by the first name of its parameter.
using Gradients = std::map<std::string, at::Tensor>;

/// How a run reaches the objects of one language. It decides nothing.
class Front {
 public:
  virtual ~Front() = default;

  virtual Snapshot describe() = 0;
  /// After Run::step, and not a turn, the modules' modes are those of that step, since an evaluation may have followed.
  virtual checkpoint::JobState describe_for_save(bool trainable_only, bool is_after_turn) = 0;
  virtual checkpoint::LoadSteps steps_to_load() = 0;
  /// Puts back what the last load installed, apart from the generators and the values of tensors. The objects in
  /// `state` count only if they are wanted too, and have changed.
  virtual void reinstall(bool with_objects) = 0;
  /// That will not be needed any more.
  virtual void forget_load() = 0;
  virtual Settings settings() = 0;
  /// What `extra` says, for a checkpoint that no run wrote.
  virtual std::optional<std::int64_t> step_in_extra() = 0;

  /// Of the model as it was last described.
  virtual Gradients gradients() = 0;
  /// All other parameters are to have none.
  virtual void set_gradients(const Gradients& gradients) = 0;
  virtual bool has_unsynced_gradients() = 0;

  /// The documents of the language's default generators, and kOwnGenerators. With `all`, in place of that, those of
  /// `extra`, the objects in `state`, and the buffers that are not sharded.
  virtual checkpoint::Documents positions(bool all) = 0;
  /// Takes some of those, with no sharded tensors, and never `extra`.
  virtual void set_positions(const checkpoint::Documents& positions) = 0;

  /// Steps the optimizers and the schedulers, and clears the gradients.
  virtual void step() = 0;
  /// A number that changes whenever an optimizer steps.
  virtual std::int64_t count_steps() = 0;
  /// Whether to call Loop::before_forward.
  virtual void report_forwards(bool reports) = 0;
};

}  // namespace shoal::survival

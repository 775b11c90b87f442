#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>

#include "shoal/checkpoint/checkpoint.hpp"

namespace shoal::survival {

inline constexpr const char* kWhereaboutsName = "run/whereabouts";

/// Where in its program a job was when a record or a checkpoint was taken. A loop is known by its limit.
struct Whereabouts {
  enum class Moment : std::uint8_t {
    Loaded,   ///< The state is a checkpoint's, and the program's set-up has yet to act on it.
    Turn,     ///< At the start of a loop, or the end of a turn.
    Forward,  ///< At the forward that follows Run::step.
    Step,     ///< At Run::step itself, since Shoal sees no forwards.
  };
  struct Save {
    std::int64_t step = 0;
    SaveOptions options;
  };
  /// What a restored program that reaches a loop is to do with it.
  enum class Meeting : std::uint8_t { Skip, CatchUp, Refuse };

  Moment moment = Moment::Loaded;
  /// Of the last loop of turns, or -1.
  std::int64_t limit = -1;
  /// Of the loops that the program left early.
  std::set<std::int64_t> left_early;
  /// The last that it asked for, which a death may have cut off.
  std::optional<Save> save;
  /// Whether the last turn had a step, and whether the program has ever used gradients after one. See SpentGradients.
  bool has_spent = false;
  bool carries_gradients = false;
  /// How many saves the program has made since that loop came to its limit.
  int saves_after_loop = 0;

  Meeting meet(std::int64_t loop_limit, std::int64_t steps_done) const;

  std::string to_json() const;
  static Whereabouts from_json(const std::string& text);
};

}  // namespace shoal::survival

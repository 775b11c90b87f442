#include "survive/run/whereabouts.hpp"

#include <nlohmann/json.hpp>

namespace shoal::survival {

Whereabouts::Meeting Whereabouts::meet(std::int64_t loop_limit, std::int64_t steps_done) const {
  // Some of the code after that loop has acted on the state, so the program catches up at its save.
  if (loop_limit == limit && moment == Moment::Loaded && saves_after_loop > 0) return Meeting::Skip;
  if (loop_limit == limit && moment != Moment::Forward && moment != Moment::Step) return Meeting::CatchUp;
  if (loop_limit <= steps_done || left_early.contains(loop_limit)) return Meeting::Skip;
  // Another job may train for longer than the one that saved.
  return moment == Moment::Turn ? Meeting::Refuse : Meeting::CatchUp;
}

std::string Whereabouts::to_json() const {
  nlohmann::json values{{"moment", moment},
                        {"limit", limit},
                        {"left early", left_early},
                        {"has spent", has_spent},
                        {"carries gradients", carries_gradients},
                        {"saves after loop", saves_after_loop}};
  if (save) values["save"] = {save->step, save->options.keep_last, save->options.trainable_only};
  return values.dump();
}

Whereabouts Whereabouts::from_json(const std::string& text) {
  const nlohmann::json values = nlohmann::json::parse(text);
  Whereabouts found{values.at("moment"), values.at("limit"),     values.at("left early"),
                    std::nullopt,        values.at("has spent"), values.at("carries gradients")};
  found.saves_after_loop = values.value("saves after loop", 0);
  if (values.contains("save")) found.save = {values["save"].at(0), {values["save"].at(1), values["save"].at(2)}};
  return found;
}

}  // namespace shoal::survival

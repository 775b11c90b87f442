#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "survive/run/front.hpp"

namespace shoal::survival {

/// A digest of a document's text and of all its tensors' bytes on this rank.
std::uint64_t digest_of(const checkpoint::Document& document);

/// Throws if each rank had its own such document, and their number has changed. `what` names it for the user.
void check_same(const checkpoint::Loaded& loaded, const std::string& document, const std::string& what);
/// Throws unless the load has the state of that object in `state`, and it is this rank's. With `may_differ`, another
/// number of ranks takes rank 0's.
void check_restorable(const checkpoint::Loaded& loaded, const std::string& object, bool may_differ);

/// A *position* is a generator, a buffer, or an object in `state`, which may be a loader.
///
/// With Run::step a record is taken at the next forward, when the program may have made that forward's inputs. So the
/// record also has the positions as they were at the step. A recovery starts from those, and checks at the forward that
/// it has arrived where the job was. With turns, it has the generators as they were when the last loop ended, so that
/// the code between two loops draws what it drew. The program's set-up keeps the generators that it came with.
class Positions {
 public:
  void set_accelerator(const std::optional<at::Device>& accelerator) { accelerator_ = accelerator; }

  void note_step(Front& front);
  void note_loop_end(Front& front);
  /// Adds those that have moved since the step.
  void add_to_record(Front& front, const std::vector<at::Tensor>& inputs, checkpoint::Documents& documents);

  /// For a load: names the documents to read, and takes them.
  void add_wanted(Front& front, checkpoint::Documents& wanted);
  void accept(const checkpoint::Loaded& loaded);
  /// Adds what was accepted, for the record of the restored state, or what was noted at a loop's end.
  void add_noted(checkpoint::Documents& documents) const;

  void forget_load() { restored_.clear(); }
  /// Follows the load, and that record. With `is_at_forward` it goes back to the step.
  void note_restored(Front& front, bool is_at_forward);
  /// Gives the set-up the generators that it had before the load, unless it must start from the step's.
  void leave_generators_to_set_up(Front& front, bool is_at_forward) const;
  /// The program has skipped a loop.
  void go_to_loop_end(Front& front) const;
  /// Puts the generators back as they were loaded.
  void reinstall_generators(Front& front) const;
  /// At the first forward that trains. It throws if the program has drawn other numbers than before. Returns whether
  /// the program has left a buffer as it was at the step, which the job had not.
  bool arrive(Front& front) const;
  /// For a program that has seen other tensors on its way than the job did. Throws if that shows in the inputs.
  void check_inputs(const std::vector<at::Tensor>& inputs) const;

 private:
  checkpoint::Documents now(Front& front, bool all) const;
  void install(Front& front, const checkpoint::Documents& positions) const;

  std::optional<at::Device> accelerator_;
  /// Of `extra` there is only a digest, and of the inputs that is the text.
  checkpoint::Documents at_step_;
  std::map<std::string, std::uint64_t> digests_at_step_;
  checkpoint::Documents before_load_;
  checkpoint::Documents restored_;
  bool has_same_ranks_ = true;
  bool has_warned_ = false;
};

}  // namespace shoal::survival

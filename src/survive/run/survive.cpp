#include "shoal/survive/survive.hpp"

#include <c10/util/ScopeExit.h>

#include <exception>

#include "checkpoint/tensors.hpp"
#include "shoal/comm/error.hpp"
#include "survive/job/job.hpp"

namespace shoal {
namespace {

survival::Trouble classify(const std::exception_ptr& thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const c10::DistError& error) {
    return {true, error.what_without_backtrace()};
  } catch (const comm::Error& error) {
    return {true, error.what()};
  } catch (const std::exception& error) {
    return {false, error.what()};
  } catch (...) {
    return {};
  }
}

}  // namespace

bool survive(const std::function<void()>& train, const SurviveOptions& options) {
  using survival::Verdict;
  auto& job = survival::Job::of_this_process();
  job.enter(options, {});
  const auto leave = c10::make_scope_exit([&] { job.end(); });
  at::Generator generator = checkpoint::generators_of({}).front().second;
  const at::Tensor random_state = generator.get_state();
  for (Verdict verdict = job.begin();;) {
    if (verdict != Verdict::Run) return verdict == Verdict::Done;
    generator.set_state(random_state);
    try {
      train();
    } catch (...) {
      verdict = job.fail(classify(std::current_exception()));
      if (verdict == Verdict::Rethrow) throw;
      continue;
    }
    verdict = job.finish();
  }
}

}  // namespace shoal

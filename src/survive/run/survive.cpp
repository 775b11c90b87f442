#include "shoal/survive/survive.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <c10/util/ScopeExit.h>

#include <exception>

#include "shoal/backend/error.hpp"
#include "survive/job/job.hpp"

namespace shoal {
namespace {

survival::Failure classify(const std::exception_ptr& thrown) try {
  std::rethrow_exception(thrown);
} catch (const GroupError& error) {
  return {error.kind(), error.what_without_backtrace()};
} catch (const c10::DistStoreError& error) {
  return {comm::ErrorKind::Timeout, error.what_without_backtrace()};
} catch (const c10::DistError& error) {
  return {comm::ErrorKind::System, error.what_without_backtrace()};
} catch (const comm::Error& error) {
  return {error.kind(), error.what()};
} catch (const std::exception& error) {
  return {std::nullopt, error.what()};
} catch (...) {
  return {};
}

}  // namespace

bool survive(const std::function<void()>& train, const SurviveOptions& options) {
  using survival::Action;
  auto& job = survival::Job::of_this_process();
  job.enter(options, {});
  const auto leave = c10::make_scope_exit([&] { job.end(); });
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const at::Tensor random_state = generator.get_state();
  for (Action action = job.begin();;) {
    if (action != Action::Run) return action == Action::Done;
    generator.set_state(random_state);
    try {
      train();
    } catch (...) {
      action = job.fail(classify(std::current_exception()));
      if (action == Action::Rethrow) throw;
      continue;
    }
    action = job.finish();
  }
}

}  // namespace shoal

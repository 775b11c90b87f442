// Every process draws a ticket from a counter. Rank 0's is the run's number, which it keeps publishing together with
// the highest ticket so far. A rank believes a notice that covers its own ticket: only a live rank 0 can have seen
// that.

#include "backend/startup/run_number.hpp"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <sstream>
#include <string>
#include <thread>

#include "backend/runtime/interpreter.hpp"
#include "shoal/backend/error.hpp"

namespace shoal::backend {
namespace {

constexpr const char* kTickets = "shoal/tickets";
constexpr const char* kNotice = "shoal/notice";

std::string arrivals_key(std::int64_t run) { return c10::str("shoal/arrived/", run); }

/// The run's number, or 0 if rank 0 has not seen `ticket` yet.
std::int64_t read_notice(c10d::Store& store, std::int64_t ticket) {
  std::int64_t run = 0;
  std::int64_t seen = 0;
  if (store.check({kNotice})) std::istringstream(store.get_to_str(kNotice)) >> run >> seen;
  return seen >= ticket ? run : 0;
}

std::string absent_ranks(c10d::Store& store, std::int64_t run, int size) {
  if (run == 0) return "rank 0";
  std::string text;
  for (int rank = 0; rank < size; ++rank) {
    if (!store.check({c10::str(arrivals_key(run), "/", rank)}))
      text += c10::str(text.empty() ? "" : ", ", "rank ", rank);
  }
  return text;
}

}  // namespace

std::int64_t number_this_run(c10d::Store& store, const Launch& launch, std::chrono::milliseconds timeout) {
  using std::chrono::milliseconds;
  const auto start = std::chrono::steady_clock::now();
  const std::int64_t ticket = store.add(kTickets, 1);
  std::int64_t run = 0;
  for (milliseconds pause{1};; pause = std::min(2 * pause, kInterruptPoll)) {
    const std::int64_t latest = launch.rank == 0 ? store.add(kTickets, 0) : 0;
    if (run == 0) {
      run = launch.rank == 0 ? ticket : read_notice(store, ticket);
      if (run != 0) {
        store.set(c10::str(arrivals_key(run), "/", launch.rank), std::string("+"));
        store.add(arrivals_key(run), 1);
      }
    }
    // Checked after reading the counter, so a notice never covers a ticket that was drawn for the next run.
    if (run != 0 && store.add(arrivals_key(run), 0) >= launch.size) return run;
    if (launch.rank == 0) store.set(kNotice, c10::str(run, " ", latest));

    if (interrupted()) throw_if_interrupted();
    if (std::chrono::floor<milliseconds>(std::chrono::steady_clock::now() - start) > timeout) {
      const std::string absent = absent_ranks(store, run, launch.size);
      if (absent.empty()) return run;
      throw_group_error(
          {comm::ErrorKind::Timeout,
           c10::str(absent, " did not join the group within ", std::chrono::duration<double>(timeout).count(),
                    " s\nCheck that every rank was started, and that it can reach the launcher's store at ",
                    launch.store_host, ":", launch.store_port, ".")});
    }
    std::this_thread::sleep_for(pause);
  }
}

}  // namespace shoal::backend

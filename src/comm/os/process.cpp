#include "comm/os/process.hpp"

#include <pthread.h>
#include <sched.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <system_error>
#include <vector>

namespace shoal::comm {
namespace {

std::atomic<std::uint32_t> fork_depth{0};

struct ProcessState {
  std::mutex mutex;
  std::vector<bool> owned;  // By descriptor.
};

ProcessState& process_state();

void close_owned_in_child() {
  ProcessState& state = process_state();
  for (std::size_t fd = 0; fd < state.owned.size(); ++fd) {
    if (state.owned[fd]) close(static_cast<int>(fd));
    state.owned[fd] = false;
  }
  fork_depth.fetch_add(1, std::memory_order_relaxed);
  state.mutex.unlock();
}

ProcessState& process_state() {
  // Never destroyed: threads of a group that was not shut down still use it during exit.
  static ProcessState* const state = [] {
    auto* made = new ProcessState;
    pthread_atfork([] { process_mutex().lock(); }, [] { process_mutex().unlock(); }, close_owned_in_child);
    return made;
  }();
  return *state;
}

}  // namespace

std::mutex& process_mutex() { return process_state().mutex; }

OwnerProcess::OwnerProcess() : forks_(fork_depth.load(std::memory_order_relaxed)) {
  process_state();  // Forks are counted only once its handlers are installed.
}

bool OwnerProcess::is_this_process() const { return forks_ == fork_depth.load(std::memory_order_relaxed); }

Descriptor Descriptor::from(const std::function<int()>& open) {
  int error = 0;
  Descriptor made = std::move(from_each([&] {
    const int fd = open();
    error = errno;
    return std::vector{fd};
  })[0]);
  errno = error;
  return made;
}

std::vector<Descriptor> Descriptor::from_each(const std::function<std::vector<int>()>& open) {
  std::vector<Descriptor> made;
  ProcessState& state = process_state();
  const std::lock_guard lock(state.mutex);
  for (const int fd : open()) {
    made.emplace_back(fd).only_in_.emplace();
    if (fd < 0) continue;
    state.owned.resize(std::max<std::size_t>(state.owned.size(), fd + 1));
    state.owned[fd] = true;
  }
  return made;
}

Descriptor::~Descriptor() {
  if (fd_ < 0 || (only_in_ && !only_in_->is_this_process())) return;
  const int saved = errno;
  ProcessState& state = process_state();
  const std::lock_guard lock(state.mutex);
  if (only_in_) state.owned[fd_] = false;
  close(fd_);
  errno = saved;
}

void throw_errno(const std::string& action) { throw std::system_error(errno, std::generic_category(), action); }

std::thread start_thread(const char* name, std::function<void()> body) {
  struct BlockSignals {
    sigset_t previous{};
    BlockSignals() {
      sigset_t all;
      sigfillset(&all);
      for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&all, fault);
      pthread_sigmask(SIG_SETMASK, &all, &previous);
    }
    ~BlockSignals() { pthread_sigmask(SIG_SETMASK, &previous, nullptr); }
  } const blocked;
  return std::thread([name, body = std::move(body)] {
    pthread_setname_np(pthread_self(), name);
    body();
  });
}

void ask_for_short_slices() {
  // The kernel's sched_attr, which older C libraries do not declare.
  struct {
    std::uint32_t size, policy;
    std::uint64_t flags;
    std::int32_t nice;
    std::uint32_t priority;
    std::uint64_t runtime_ns, deadline_ns, period_ns;
  } attributes{};
  if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) != 0 || attributes.policy != SCHED_OTHER) return;
  attributes.runtime_ns = 200'000;
  syscall(SYS_sched_setattr, 0, &attributes, 0);
}

void fill_random(void* data, std::size_t bytes) {
  if (getentropy(data, bytes) != 0) throw_errno("reading random bytes");
}

std::string machine_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::string environment_value(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr ? value : "";
}

void make_room_for_descriptors(std::size_t count) {
  constexpr rlim_t kForTheProgram = 960;
  const std::lock_guard lock(process_mutex());
  const std::vector<bool>& owned = process_state().owned;
  const rlim_t wanted = count + kForTheProgram + std::count(owned.begin(), owned.end(), true);
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= wanted) return;
  limit.rlim_cur = std::min(limit.rlim_max, wanted);
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace shoal::comm

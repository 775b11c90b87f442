#include "comm/os/library.hpp"

#include <dlfcn.h>

#include <array>
#include <atomic>
#include <csignal>
#include <stdexcept>
#include <thread>

#include "comm/os/clock.hpp"

namespace shoal::comm {
namespace {

std::atomic<int> library_calls{0};
std::atomic<bool> library_calls_forbidden{false};

}  // namespace

SharedLibrary::SharedLibrary(std::initializer_list<const char*> names) {
  // Some libraries that libfabric links take these signals for themselves as they load.
  constexpr std::array kSignals = {SIGSEGV, SIGBUS, SIGILL, SIGABRT, SIGINT, SIGTERM};
  std::array<struct sigaction, kSignals.size()> before{};
  for (std::size_t index = 0; index < kSignals.size(); ++index) sigaction(kSignals[index], nullptr, &before[index]);
  std::string reason;
  for (const char* name : names) {
    name_ = name;
    handle_ = dlopen(name, RTLD_NOW | RTLD_LOCAL);
    if (handle_) break;
    const char* failure = dlerror();  // NOLINT(concurrency-mt-unsafe): glibc keeps it for each thread.
    if (reason.empty() && failure) reason = failure;
  }
  for (std::size_t index = 0; index < kSignals.size(); ++index) sigaction(kSignals[index], &before[index], nullptr);
  if (!handle_) throw std::runtime_error(reason);
}

SharedLibrary::Symbol SharedLibrary::operator[](const char* name) const {
  void* address = dlsym(handle_, name);
  if (!address) throw std::runtime_error(name_ + " has no " + name);
  return {address};
}

LibraryCall::LibraryCall() {
  ++library_calls;
  allowed_ = !library_calls_forbidden;
}

LibraryCall::~LibraryCall() { --library_calls; }

void LibraryCall::forbid_all() {
  if (library_calls_forbidden.exchange(true)) return;
  // A forked child may have inherited a count that nothing will lower.
  for (const Instant deadline = Clock::now() + Milliseconds(200); library_calls > 0 && Clock::now() < deadline;)
    std::this_thread::sleep_for(std::chrono::microseconds(100));
}

}  // namespace shoal::comm

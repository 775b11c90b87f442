#include "checkpoint/format/lock.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdio>
#include <future>
#include <map>
#include <optional>
#include <thread>
#include <utility>

#include "checkpoint/format/checksum.hpp"
#include "checkpoint/format/fail.hpp"
#include "checkpoint/format/local_files.hpp"
#include "comm/os/process.hpp"
#include "comm/os/procfs.hpp"

namespace shoal::checkpoint {
namespace {

using namespace std::chrono_literals;
using LockClock = std::chrono::steady_clock;

constexpr std::string_view kLockName = ".shoal-lock";
constexpr std::int64_t kMaxLockBytes = 1024;

/// What an identity says. Two processes with the same `boot` have one kernel, and with the same `pids` too, they see
/// each other.
struct Process {
  explicit Process(const std::string& identity) { std::istringstream(identity) >> pid >> boot >> pids >> host; }

  bool shares_kernel() const { return boot == Process(own_identity()).boot; }
  bool is_known_dead() const {
    const Process own(own_identity());
    return boot == own.boot && pids == own.pids && pids != 0 && pid > 0 && ::kill(pid, 0) != 0 && errno == ESRCH;
  }

  pid_t pid = 0;
  std::string boot;
  ino_t pids = 0;
  std::string host;
};

std::string first_line(const std::string& text) { return text.substr(0, text.find('\n')); }

[[noreturn]] void refuse_second_job(const fs::path& root, const Process& holder) {
  fail(Kind::Unfit, "another job is using ", root.string(),
       holder.pid > 0 ? concat(" (process ", holder.pid, " on ", holder.host, ")") : "",
       ", and the two would delete each other's checkpoints; choose another folder, or end that job");
}

class KernelLock : public FolderLock {
 public:
  KernelLock(const fs::path& root, const std::set<std::string>& job, const LockTimes& times) : path_(root / kLockName) {
    make_folders(root);
    const auto start = LockClock::now();
    for (bool has_warned = false; !try_to_lock();) {
      std::string text(kMaxLockBytes, '\0');
      text.resize(std::max<std::int64_t>(::pread(file_.get(), text.data(), text.size(), 0), 0));
      if (job.contains(first_line(text)) && is_in_place()) remove_file(path_);
      const Process holder(text);
      const auto waited = LockClock::now() - start;
      if (waited > (text.empty() || holder.shares_kernel() ? times.to_die : times.to_forget_host)) {
        refuse_second_job(root, holder);
      }
      if (waited > 2 * times.to_die && !std::exchange(has_warned, true)) {
        std::fprintf(stderr, "shoal: waiting to see whether the job on %s that locked %s is still alive\n",
                     holder.host.c_str(), root.c_str());
      }
      std::this_thread::sleep_for(20ms);
    }
    // The next job may be another user's.
    ::fchmod(file_.get(), 0666);
    const std::string text = own_identity() + '\n';
    if (::pwrite(file_.get(), text.data(), text.size(), 0) < 0) {
      const int code = errno;
      KernelLock::release();
      refused("write", path_, code);
    }
  }
  ~KernelLock() override { KernelLock::release(); }

  bool is_held() const override { return owner_process_.is_this_process() && is_in_place(); }

  void release() noexcept override {
    if (KernelLock::is_held()) ::unlink(path_.c_str());
    file_ = {};
  }

 private:
  bool try_to_lock() {
    file_ =
        comm::Descriptor::from([&] { return ::open(path_.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666); });
    if (!file_) refused("create", path_);
    // The holder before may have deleted the file since it was opened.
    if (::flock(file_.get(), LOCK_EX | LOCK_NB) == 0) return is_in_place();
    if (errno == EWOULDBLOCK || errno == EINTR) return false;
    std::fprintf(stderr, "shoal: warning: the file system cannot lock %s, so nothing keeps a second job out\n",
                 path_.c_str());
    return true;
  }

  bool is_in_place() const {
    struct stat opened {};
    struct stat named {};
    return file_ && ::fstat(file_.get(), &opened) == 0 && ::lstat(path_.c_str(), &named) == 0 &&
           opened.st_ino == named.st_ino;
  }

  fs::path path_;
  comm::Descriptor file_;
  comm::OwnerProcess owner_process_;
};

/// It needs no conditional write: of two jobs that each write a lease and then list the folder, one sees the other.
/// And it compares no clocks: a lease has run out when it has been watched for long enough and has not changed.
class Lease : public FolderLock {
 public:
  Lease(const fs::path& root, const std::set<std::string>& job, const LockTimes& times)
      : root_(root), times_(times), name_(concat(kLockName, '-', to_hex(random_number()))) {
    constexpr int kAttempts = 5;
    for (int attempt = 1;; ++attempt) {
      outwait_others(job);
      write();
      if (list_others().empty()) break;
      remove_file(root_ / name_);
      if (attempt == kAttempts) refuse_second_job(root_, Process(""));
      std::this_thread::sleep_for(random_number() % 1000 * 1ms);
    }
    renewer_ = std::make_unique<Renewer>();
    renewer_->thread = comm::start_thread("shoal-lease", [this] { renew(); });
  }
  ~Lease() override { Lease::release(); }

  bool is_held() const override { return owner_process_.is_this_process() && is_present(root_ / name_); }

  void release() noexcept override {
    if (!owner_process_.is_this_process()) std::ignore = renewer_.release();
    if (!renewer_) return;
    renewer_->stop.set_value();
    renewer_->thread.join();
    renewer_.reset();
    attempt([&] { remove_file(root_ / name_); });
  }

 private:
  /// A forked child can neither join nor destroy these.
  struct Renewer {
    std::promise<void> stop;
    std::future<void> stopped = stop.get_future();
    std::thread thread;
  };

  /// If a store cannot be reached, the next save says so. A lease that stays behind runs out.
  static void attempt(const std::function<void()>& action) noexcept {
    try {
      action();
    } catch (const std::exception&) {
      return;
    }
  }

  void write() { write_file(root_ / name_, concat(own_identity(), '\n', ++renewals_, '\n')); }

  void renew() {
    while (renewer_->stopped.wait_for(times_.renewal) == std::future_status::timeout) {
      attempt([&] {
        if (is_held()) write();
      });
    }
  }

  std::vector<std::string> list_others() const {
    std::vector<std::string> names = list_folder(root_);
    std::erase_if(names, [&](const std::string& name) {
      return !name.starts_with(kLockName) || name.size() != name_.size() || name == name_;
    });
    return names;
  }

  /// Nothing if it has just been released. It is empty if a store took a request that was cut off.
  std::optional<std::string> read_lease(const std::string& name) const {
    try {
      return read_file(root_ / name, kMaxLockBytes);
    } catch (const CheckpointError& error) {
      if (error.kind() != Kind::Damaged) throw;
      return std::nullopt;
    }
  }

  void outwait_others(const std::set<std::string>& job) const {
    std::map<std::string, std::pair<std::string, LockClock::time_point>> first_seen;
    for (bool waits = true; std::exchange(waits, false);) {
      for (const std::string& name : list_others()) {
        const std::optional<std::string> lease = read_lease(name);
        if (!lease) continue;
        const std::string& text = *lease;
        const auto& [before, since] = first_seen.try_emplace(name, text, LockClock::now()).first->second;
        const bool is_free = job.contains(first_line(text)) || Process(text).is_known_dead();
        if (!is_free && text != before) refuse_second_job(root_, Process(text));
        if (is_free || LockClock::now() - since > times_.lease) {
          remove_file(root_ / name);
        } else {
          waits = true;
        }
      }
      if (waits) std::this_thread::sleep_for(500ms);
    }
  }

  fs::path root_;
  LockTimes times_;
  std::string name_;
  std::int64_t renewals_ = 0;
  std::unique_ptr<Renewer> renewer_;
  comm::OwnerProcess owner_process_;
};

}  // namespace

std::string own_identity() {
  // It tells this process from an earlier one with the same number.
  static const std::uint64_t nonce = random_number();
  std::string boot = comm::boot_id();
  if (boot.empty()) boot = to_hex(nonce);
  return concat(::getpid(), ' ', boot, ' ', comm::pid_namespace(), ' ', comm::machine_name(), ' ', to_hex(nonce));
}

std::unique_ptr<FolderLock> lock_folder(const fs::path& root, const std::set<std::string>& job,
                                        const LockTimes& times) {
  if (is_url(root)) return std::make_unique<Lease>(root, job, times);
  return std::make_unique<KernelLock>(root, job, times);
}

}  // namespace shoal::checkpoint

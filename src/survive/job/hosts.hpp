#pragma once

#include <chrono>
#include <string>

#include "survive/keeper/protocol.hpp"

namespace shoal::survival {

/// Where a job's members are, and how its hosts agree on who goes on. This class is for a job on one host, where the
/// keeper's word is final. `last` is always the membership of the last run.
class Hosts {
 public:
  virtual ~Hosts() = default;

  virtual std::string address(int /*member*/) const { return "127.0.0.1"; }
  virtual bool is_local(int /*member*/) const { return true; }
  virtual std::string host_of(int /*member*/) const { return {}; }
  /// The one to dismiss if there are too many.
  virtual int least_missed(const Membership& members) const { return members.rbegin()->first; }

  struct Result {
    Membership members;
    /// Why there are none.
    std::string refusal;
    auto fields() { return std::tie(members, refusal); }
  };
  /// `local` is from this host's keeper. Waits at most `timeout` for hosts that live but have not said theirs.
  virtual Result agree(const Membership& local, const Membership& /*last*/, std::chrono::milliseconds /*timeout*/) {
    return {local};
  }
  /// Its host has left for good, so it no longer counts towards a majority.
  virtual void note_left(int /*member*/) {}
  virtual bool has_left(int /*member*/) const { return false; }
  /// Makes the other hosts stop, and not go on without this one.
  virtual void veto(const std::string& /*why*/, const Membership& /*last*/) const {}
  /// Whether another host has begun to agree or has vetoed, or the process of `watched`, unless that is kNoMember, has
  /// certainly ended. This host's keeper would know of neither. Any thread may ask.
  virtual bool has_fault(int /*watched*/) const { return false; }
};

}  // namespace shoal::survival

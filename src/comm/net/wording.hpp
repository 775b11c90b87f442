#pragma once

#include <string>

#include "comm/net/messages.hpp"
#include "comm/os/clock.hpp"
#include "comm/text.hpp"

/// Phrases that reports share. Ranks here are names, as in Options::names.
namespace shoal::comm {

std::string seconds_text(Milliseconds duration);

Fault interruption(int name);
/// For a connection between the two whose bytes have failed the key's check.
Fault forgery(int name, int other);
Fault failed_send(int name, int other, const std::string& why);
Fault silent_link(int name, int other, const std::string& interface, Milliseconds silence);

/// How long a wait lasts before it warns.
inline Milliseconds warning_delay(Milliseconds timeout) { return std::min(timeout / 2, Milliseconds(60'000)); }

}  // namespace shoal::comm

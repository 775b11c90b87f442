#include "comm/net/wording.hpp"

#include <array>
#include <cstdio>

namespace shoal::comm {

std::string rank_text(int name) { return "rank " + std::to_string(name); }

std::string ranks_text(const std::vector<int>& names) {
  constexpr std::size_t kMostListed = 64;
  std::string text;
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (i == kMostListed) return text + " and " + std::to_string(names.size() - i) + " more";
    if (i > 0) text += i + 1 == names.size() ? " and " : ", ";
    text += rank_text(names[i]);
  }
  return text;
}

std::string seconds_text(Milliseconds duration) {
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%g s", std::chrono::duration<double>(duration).count());
  return text.data();
}

Fault interruption(int name) { return {ErrorKind::Aborted, rank_text(name) + " was interrupted", {name}}; }

}  // namespace shoal::comm

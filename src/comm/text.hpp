#pragma once

#include <cstddef>
#include <string>
#include <vector>

/// How reports name ranks, which here are names as in Options::names.
namespace shoal::comm {

inline std::string rank_text(int name) { return "rank " + std::to_string(name); }

/// "rank 1, rank 2 and rank 5". A very long list is cut short.
inline std::string ranks_text(const std::vector<int>& names) {
  constexpr std::size_t kMostListed = 64;
  std::string text;
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (i == kMostListed) return text + " and " + std::to_string(names.size() - i) + " more";
    if (i > 0) text += i + 1 == names.size() ? " and " : ", ";
    text += rank_text(names[i]);
  }
  return text;
}

}  // namespace shoal::comm

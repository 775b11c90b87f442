#pragma once

#include <array>
#include <string>

namespace shoal::comm {

/// What all ranks of a job must have: the SHA-256 of their key file's text.
using Key = std::array<unsigned char, 32>;

/// Throws std::invalid_argument for a file that cannot be a key, and std::runtime_error if OpenSSL is missing.
Key read_key(const std::string& path);

}  // namespace shoal::comm

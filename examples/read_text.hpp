#pragma once

#include <filesystem>
#include <fstream>
#include <iterator>
#include <stdexcept>
#include <string>
#include <string_view>

/// UTF-16 that starts with its byte-order mark, as UTF-8.
inline std::string from_utf16(std::string_view bytes, const std::string& path) {
  const std::size_t high = bytes[0] == '\xFE' ? 0 : 1;
  const auto unit = [&](std::size_t at) {
    if (at + 1 >= bytes.size()) throw std::runtime_error(path + " is UTF-16, and ends in the middle of a character");
    return static_cast<unsigned char>(bytes[at + high]) << 8 | static_cast<unsigned char>(bytes[at + 1 - high]);
  };
  std::string text;
  for (std::size_t at = 0; at < bytes.size(); at += 2) {
    int code = unit(at);
    if (code >> 10 == 0x36) code = 0x10000 + ((code & 0x3FF) << 10) + (unit(at += 2) & 0x3FF);  // A surrogate pair.
    const int more = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
    text += static_cast<char>(more == 0 ? code : 0xFF80 >> more | code >> 6 * more);
    for (int i = more - 1; i >= 0; --i) text += static_cast<char>(0x80 | (code >> 6 * i & 0x3F));
  }
  return text;
}

/// A text file's bytes, the same however an editor saved it: with or without a byte-order mark, with any line ends, and
/// as UTF-8 or UTF-16. Eight-bit encodings are left as they are.
inline std::string read_text(const std::string& path, std::size_t least_bytes) {
  if (!std::filesystem::exists(path)) throw std::runtime_error(path + " does not exist");
  if (std::filesystem::is_directory(path)) throw std::runtime_error(path + " is a folder, not a text file");
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error(path + " cannot be opened for reading");
  std::string bytes(std::istreambuf_iterator<char>(file), {});

  if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF")) bytes = from_utf16(bytes, path);
  if (bytes.find('\0') != bytes.npos) {
    throw std::runtime_error(path + " holds zero bytes, so it is not text, or is UTF-32, or is UTF-16 without a " +
                             "byte-order mark; save it as UTF-8");
  }
  std::string text;
  for (std::size_t at = bytes.starts_with("\xEF\xBB\xBF") ? 3 : 0; at < bytes.size(); ++at) {
    if (bytes[at] != '\r' || bytes[at + 1] != '\n') text += bytes[at] == '\r' ? '\n' : bytes[at];
  }
  if (text.empty()) throw std::runtime_error(path + " is empty");
  if (text.size() < least_bytes) {
    throw std::runtime_error(path + " is too short: it has " + std::to_string(text.size()) +
                             " bytes of text, and training needs " + std::to_string(least_bytes));
  }
  return text;
}

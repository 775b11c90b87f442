#pragma once

#include <iconv.h>

#include <filesystem>
#include <fstream>
#include <iterator>
#include <stdexcept>
#include <string>

/// UTF-16 that starts with its byte-order mark, as UTF-8.
inline std::string from_utf16(std::string bytes, const std::string& path) {
  std::string text(2 * bytes.size(), '\0');
  char* in = bytes.data();
  char* out = text.data();
  std::size_t unread = bytes.size();
  std::size_t room = text.size();
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  iconv(converter, &in, &unread, &out, &room);
  iconv_close(converter);
  if (unread > 0) throw std::runtime_error(path + " is not valid UTF-16");
  return text.erase(text.size() - room);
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

#include "comm/transport/tls/key.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <sstream>
#include <stdexcept>
#include <string_view>
#include <system_error>

#include "comm/os/process.hpp"
#include "comm/transport/tls/openssl.hpp"

namespace shoal::comm {
namespace {

constexpr std::size_t kShortestKey = 32;
constexpr std::size_t kLongestKey = 16384;
constexpr const char* kMakeNewKey =
    "Make a new one, and give every rank a copy: (umask 077; head -c 32 /dev/urandom | base64 > new.key)";
constexpr const char* kMountSecret =
    "Mount a Kubernetes Secret with defaultMode: 0440, and with fsGroup for a pod that is not root.";

/// Leaves out what editors add.
std::string_view key_in(std::string_view text) {
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  return text.substr(0, text.find_last_not_of(" \t\r\n") + 1);
}

}  // namespace

Key read_key(const std::string& path) {
  const auto refusal = [&](const std::string& what, const std::string& remedy = kMakeNewKey) {
    return std::invalid_argument("the key file '" + path + "' (SHOAL_KEY_FILE) " + what + " on " + machine_name() +
                                 "\n" + remedy);
  };
  const auto unreadable = [&] {
    const int error = errno;
    return refusal("cannot be read (" + std::generic_category().message(error) + ")",
                   error == EACCES ? std::string("Let this user read it. ") + kMountSecret
                                   : "Check the path. Every host needs a copy there, and Shoal does not expand a ~.");
  };
  const Descriptor file = Descriptor::from([&] { return open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK); });
  struct stat facts {};
  if (!file || fstat(file.get(), &facts) != 0) throw unreadable();
  if (!S_ISREG(facts.st_mode))
    throw refusal("is not a regular file", "For a folder, such as a Secret's, name the file inside.");
  // Root may let a group read it, which is how Kubernetes gives a Secret to a pod that has another user.
  const mode_t forbidden = S_IWGRP | S_IROTH | S_IWOTH | (facts.st_uid == 0 ? 0 : S_IRGRP);
  if ((facts.st_mode & forbidden) != 0) {
    std::ostringstream what;
    what << "is open to other users (mode 0" << std::oct << (facts.st_mode & 0777) << ")";
    throw refusal(what.str(),
                  std::string("Close it with chmod 600, and replace it if others may have read it. ") + kMountSecret);
  }

  std::string contents(kLongestKey + 1, '\0');
  std::size_t size = 0;
  for (ssize_t got = 1; got != 0 && size < contents.size(); size += got) {
    got = read(file.get(), &contents[size], contents.size() - size);
    if (got < 0) throw unreadable();
  }
  if (size > kLongestKey) throw refusal("is longer than " + std::to_string(kLongestKey) + " bytes");
  const std::string_view text = key_in({contents.data(), size});
  if (text.empty()) throw refusal("is empty");
  if (text.size() < kShortestKey) throw refusal("is shorter than " + std::to_string(kShortestKey) + " bytes");

  Key key{};
  const openssl::Api& ssl = openssl::api();
  if (ssl.digest(text.data(), text.size(), key.data(), nullptr, ssl.sha256(), nullptr) != 1)
    throw openssl::Unusable("it has no SHA-256 (" + openssl::take_reason() + ")");
  explicit_bzero(contents.data(), contents.size());
  return key;
}

}  // namespace shoal::comm

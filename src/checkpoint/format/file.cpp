#include "checkpoint/format/file.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <map>
#include <mutex>
#include <utility>

#include "checkpoint/format/fail.hpp"
#include "checkpoint/format/local_files.hpp"

namespace shoal::checkpoint {
namespace {

struct Storages {
  std::mutex mutex;
  /// The last for a scheme counts. A save in the background may still use an earlier one.
  std::map<std::string, std::vector<std::shared_ptr<Storage>>> by_scheme;
  std::function<std::shared_ptr<Storage>(const std::string&)> open;
};

/// Never destroyed, because a save may finish while the process exits.
Storages& storages() {
  static auto* const all = new Storages;
  return *all;
}

/// Returns the scheme. Paths appear in messages, so one that may hold a secret is refused without being shown.
std::string check_url(const std::string& url) {
  const auto slash = url.find('/');
  const std::string scheme = url.substr(0, slash - 1);
  const auto start = std::min(url.find_first_not_of('/', slash), url.size());
  const auto at = url.find('@', start);
  const bool has_password = at != url.npos && url.find(':', start) < std::min(at, url.find('/', start));
  if (has_password || url.find('?') != url.npos) {
    fail(Kind::Unfit, "a URL with a password or a query is refused, because messages would show it; put the ",
         "credentials for ", scheme, " where its client looks for them, such as the environment");
  }
  if (url.find("::") != url.npos && url.find("::") < url.find('[')) {
    fail(Kind::Unfit, "a chain of URLs, joined by ::, is refused; give the URL of the store itself");
  }
  if (start == slash + 1) {
    fail(Kind::Unfit, url, " is a URL that has lost a slash, as in a pathlib.Path; pass it as a string, or put ./ ",
         "before a local name");
  }
  if (start == url.size()) fail(Kind::Unfit, url, " names no bucket or folder");
  // Some servers tidy such a key when they store it, and not when they list it.
  const std::string steps = '/' + url.substr(start) + (url.ends_with('/') ? "" : "/");
  if (std::ranges::any_of(std::array{"//", "/./", "/../"}, [&](auto odd) { return steps.find(odd) != steps.npos; })) {
    fail(Kind::Unfit, url, " has a step that is empty, . or .., which stores do not resolve; write the URL without it");
  }
  return scheme;
}

}  // namespace

bool is_url(const fs::path& path) {
  const std::string& text = path.native();
  const auto slash = text.find('/');
  return slash != text.npos && slash >= 2 && text[slash - 1] == ':' &&
         std::isalpha(static_cast<unsigned char>(text[0])) != 0;
}

Storage& storage_of(const fs::path& path) {
  if (!is_url(path)) return local_files();
  const std::string scheme = check_url(path);
  Storages& all = storages();
  std::unique_lock lock(all.mutex);
  if (const auto found = all.by_scheme.find(scheme); found != all.by_scheme.end()) return *found->second.back();
  if (!all.open) {
    fail(Kind::Unfit, path.string(), " is a URL, and this program has no storage for ", scheme,
         "; give it one with shoal::register_storage");
  }
  lock.unlock();
  const std::shared_ptr<Storage> opened = all.open(scheme);
  register_storage(scheme, opened);
  return *opened;
}

void set_storage_opener(std::function<std::shared_ptr<Storage>(const std::string&)> open) {
  const std::scoped_lock lock(storages().mutex);
  storages().open = std::move(open);
}

void File::read(std::int64_t offset, char* destination, std::int64_t bytes) const {
  if (bytes > 0 && reader_->read(offset, {destination, static_cast<std::size_t>(bytes)}) != bytes) {
    fail(Kind::Damaged, path_.string(), " is truncated: it ends before byte ", offset + bytes);
  }
}

std::string read_file(const fs::path& path, std::int64_t max_bytes) {
  const File file(path);
  const auto bytes = file.size();
  if (bytes > max_bytes) fail(Kind::Damaged, path.string(), " has ", bytes, " bytes; the limit is ", max_bytes);
  std::string contents(bytes, '\0');
  file.read(0, contents.data(), bytes);
  return contents;
}

void write_file(const fs::path& path, std::string_view contents) {
  const auto file = storage_of(path).create(path, std::ssize(contents));
  file->append(contents);
  file->finish();
}

void check_stored_size(const fs::path& path, std::int64_t stored, std::int64_t sent) {
  if (stored == sent) return;
  fail(Kind::System, "cannot write ", path.string(), ": the store has ", stored, " bytes, and was sent ", sent);
}

bool is_plain_name(std::string_view name) {
  return !name.empty() && name != "." && name != ".." && name.find_first_of(std::string_view("/\0", 2)) == name.npos;
}

std::vector<std::string> list_folder(const fs::path& folder) {
  std::vector<std::string> names = storage_of(folder).list(folder);
  std::sort(names.begin(), names.end());
  return names;
}

}  // namespace shoal::checkpoint

namespace shoal {

std::map<std::string, std::int64_t> Storage::sizes(const std::string& folder) {
  std::map<std::string, std::int64_t> found;
  for (const std::string& name : list(folder)) found[name] = open(std::filesystem::path(folder) / name)->size();
  return found;
}

void register_storage(const std::string& scheme, std::shared_ptr<Storage> storage) {
  if (!storage || !checkpoint::is_url(scheme + "://") || scheme.find(':') != scheme.npos) {
    throw std::invalid_argument("register_storage needs a storage, and a scheme such as s3");
  }
  const std::scoped_lock lock(checkpoint::storages().mutex);
  checkpoint::storages().by_scheme[scheme].push_back(std::move(storage));
}

}  // namespace shoal

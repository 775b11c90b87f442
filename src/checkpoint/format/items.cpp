// Write items as text. Every tensor of every rank passes through here in a save, so it is plainer than JSON: numbers
// that end with a space, and lists and strings that begin with their length.

#include <algorithm>
#include <bit>
#include <charconv>

#include "checkpoint/format/fail.hpp"
#include "checkpoint/format/plan.hpp"

namespace shoal::checkpoint {
namespace {

/// UTF-8 never uses this byte, so it can stand for a line end in a name.
constexpr char kLineEnd = '\xff';

class ItemPrinter {
 public:
  void put(std::uint64_t number) { (text += std::to_string(number)) += ' '; }
  void put(const Range& range) {
    put(range.first);
    put(range.count);
  }
  void put(const std::string& name) {
    put(name.size());
    text += name;
    std::replace(text.end() - std::ssize(name), text.end(), '\n', kLineEnd);
  }
  template <typename Item>
  void put(const std::vector<Item>& items) {
    put(items.size());
    for (const Item& item : items) put(item);
  }

  std::string text;
};

class ItemParser {
 public:
  explicit ItemParser(std::string_view text) : rest_(text) {}

  bool is_done() const { return rest_.find_first_not_of(' ') == rest_.npos; }

  std::uint64_t number() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(' '), rest_.size()));
    std::uint64_t value = 0;
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
    if (error != std::errc() || end == rest_.data() + rest_.size()) {
      fail(Kind::Damaged, "a rank's list of tensors is malformed; all ranks must run the same release of Shoal");
    }
    rest_.remove_prefix(end + 1 - rest_.data());
    return value;
  }
  void get(std::int64_t& value) { value = static_cast<std::int64_t>(number()); }
  void get(Range& range) {
    get(range.first);
    get(range.count);
  }
  void get(std::string& name) {
    const auto length = number();
    name = rest_.substr(0, length);
    rest_.remove_prefix(name.size());
    std::ranges::replace(name, kLineEnd, '\n');
  }
  template <typename Item>
  void get(std::vector<Item>& items) {
    for (auto left = number(); left > 0; --left) get(items.emplace_back());
  }

 private:
  std::string_view rest_;
};

}  // namespace

std::string print_items(const std::vector<WriteItem>& items) {
  ItemPrinter out;
  for (const auto& [names, type, subset, checksum, copies, norm, digests] : items) {
    out.put(names);
    out.put(type.dtype);
    out.put(type.shape);
    out.put(subset.range);
    out.put(checksum ? 1 : 0);
    if (checksum) out.put(*checksum);
    out.put(subset.region);
    out.put(static_cast<std::uint64_t>(copies));
    out.put(std::bit_cast<std::uint64_t>(norm));
    out.put(digests.size());
    for (const auto& [dtype, value] : digests) {
      out.put(dtype);
      for (const auto word : value.words()) out.put(word);
    }
  }
  return std::move(out.text);
}

std::vector<WriteItem> parse_items(std::string_view text) {
  std::vector<WriteItem> items;
  for (ItemParser in(text); !in.is_done();) {
    WriteItem& item = items.emplace_back();
    in.get(item.names);
    in.get(item.type.dtype);
    in.get(item.type.shape);
    in.get(item.subset.range);
    if (in.number() != 0) item.checksum = in.number();
    in.get(item.subset.region);
    item.copies = static_cast<Copies>(in.number());
    item.norm = std::bit_cast<double>(in.number());
    for (auto left = in.number(); left > 0; --left) {
      std::string dtype;
      in.get(dtype);
      item.digests[dtype] = Digest({in.number(), in.number()});
    }
  }
  return items;
}

}  // namespace shoal::checkpoint

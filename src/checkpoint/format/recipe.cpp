#include "checkpoint/format/recipe.hpp"

#include <algorithm>
#include <cstring>
#include <span>

namespace shoal::checkpoint {
namespace {

constexpr std::int64_t kPageBytes = 4096;
constexpr std::int64_t kPlainPortionBytes = std::int64_t{512} << 10;
/// A transposed tensor is read in strips of columns, and narrow strips would take many small reads.
constexpr std::int64_t kMixedPortionBytes = std::int64_t{16} << 20;

/// One dimension of a block of elements, with its strides where they are and where they go.
struct Axis {
  std::int64_t size;
  std::int64_t from;
  std::int64_t to;
};

class Assembler {
 public:
  Assembler(std::int64_t width, const ReadSource& read) : width_(width), read_(read) {}

  void make(const Recipe& recipe, Range range, char* out) const {
    if (range.count == 0) return;
    switch (recipe.step) {
      case Recipe::Step::Source:
        return read_(recipe.source, range, out);
      case Recipe::Step::Zeros:
        std::memset(out, 0, range.count * width_);
        return;
      case Recipe::Step::View:
        if (recipe.shape.empty()) return make(recipe.inputs[0], {recipe.offset, 1}, out);
        return make_view(recipe, 0, recipe.offset, range, out);
      case Recipe::Step::Join:
        return make_join(recipe, range, out);
    }
  }

 private:
  std::string made(const Recipe& recipe, Range range) const {
    std::string bytes(range.count * width_, '\0');
    make(recipe, range, bytes.data());
    return bytes;
  }

  /// The tensor is a series of rows, to each of which every input gives one run of elements.
  void make_join(const Recipe& join, Range range, char* out) const {
    const auto row = product_from(join.shape, join.dimension);
    std::int64_t start = 0;
    for (const Recipe& input : join.inputs) {
      const auto run = product_from(input.shape, join.dimension);
      const auto given_before = [&](std::int64_t at) {
        return at / row * run + std::clamp<std::int64_t>(at % row - start, 0, run);
      };
      const auto place = [&](std::int64_t at) {
        return out + (at / run * row + start + at % run - range.first) * width_;
      };
      const Range needed{given_before(range.first), given_before(range.end()) - given_before(range.first)};
      if (needed.count > 0 && needed.first % run + needed.count <= run) {
        make(input, needed, place(needed.first));
      } else if (needed.count > 0) {
        const std::string bytes = made(input, needed);
        for (auto at = needed.first; at < needed.end();) {
          const auto count = std::min(run - at % run, needed.end() - at);
          bytes.copy(place(at), count * width_, (at - needed.first) * width_);
          at += count;
        }
      }
      start += run;
    }
  }

  /// Cuts a range of the dimensions from `dimension` on into whole blocks.
  void make_view(const Recipe& view, std::size_t dimension, std::int64_t offset, Range range, char* out) const {
    const auto inner = product_from(view.shape, dimension + 1);
    while (range.count > 0) {
      const auto start = offset + range.first / inner * view.strides[dimension];
      auto taken = std::min(range.count, inner - range.first % inner);
      if (taken < inner) {
        make_view(view, dimension + 1, start, {range.first % inner, taken}, out);
      } else {
        taken = range.count / inner * inner;
        std::vector<Axis> axes{{taken / inner, view.strides[dimension], inner}};
        for (auto next = dimension + 1; next < view.shape.size(); ++next) {
          axes.push_back({view.shape[next], view.strides[next], product_from(view.shape, next + 1)});
        }
        make_block(view.inputs[0], start, axes, out);
      }
      range = {range.first + taken, range.count - taken};
      out += taken * width_;
    }
  }

  /// A block with gaps is halved until its halves have none, or are small.
  void make_block(const Recipe& input, std::int64_t offset, std::vector<Axis> axes, char* out) const {
    std::erase_if(axes, [](const Axis& axis) { return axis.size == 1; });
    std::int64_t span = 1;
    std::int64_t count = 1;
    for (const Axis& axis : axes) {
      span += (axis.size - 1) * axis.from;
      count *= axis.size;
    }
    if (span == count && std::ranges::all_of(axes, [](const Axis& axis) { return axis.from == axis.to; })) {
      return make(input, {offset, span}, out);
    }
    if (span <= count || span * width_ <= kPageBytes) return scatter(axes, made(input, {offset, span}).data(), out);
    Axis& widest = *std::ranges::max_element(axes, {}, &Axis::from);
    const Axis whole = widest;
    const auto half = widest.size /= 2;
    make_block(input, offset, axes, out);
    widest.size = whole.size - half;
    make_block(input, offset + half * whole.from, axes, out + half * whole.to * width_);
  }

  void scatter(std::span<const Axis> axes, const char* from, char* to) const {
    const Axis axis = axes[0];
    if (axes.size() > 1) {
      for (std::int64_t i = 0; i < axis.size; ++i) {
        scatter(axes.subspan(1), from + i * axis.from * width_, to + i * axis.to * width_);
      }
    } else if (axis.from == 1 && axis.to == 1) {
      std::memcpy(to, from, axis.size * width_);
    } else if (width_ == 2) {
      copy_along(axis, from, to, 2);
    } else if (width_ == 4) {
      copy_along(axis, from, to, 4);
    } else {
      copy_along(axis, from, to, width_);
    }
  }

  /// With a constant width, the compiler makes each copy one move.
  [[gnu::always_inline]] static void copy_along(Axis axis, const char* from, char* to, std::int64_t width) {
    for (std::int64_t i = 0; i < axis.size; ++i) {
      std::memcpy(to + i * axis.to * width, from + i * axis.from * width, width);
    }
  }

  std::int64_t width_;
  const ReadSource& read_;
};

}  // namespace

std::int64_t Recipe::elements() const { return product_from(shape, 0); }

std::vector<const Recipe*> Recipe::sources() const {
  if (step == Step::Source) return {this};
  std::vector<const Recipe*> found;
  for (const Recipe& input : inputs) std::ranges::copy(input.sources(), std::back_inserter(found));
  return found;
}

void assemble(const Recipe& recipe, Range range, std::int64_t width, const ReadSource& read, const Sink& sink) {
  const auto portion = (recipe.step == Recipe::Step::Source ? kPlainPortionBytes : kMixedPortionBytes) / width;
  std::string buffer(std::min(portion, range.count) * width, '\0');
  for (std::int64_t done = 0; done < range.count; done += portion) {
    const auto count = std::min(portion, range.count - done);
    Assembler(width, read).make(recipe, {range.first + done, count}, buffer.data());
    sink(done * width, std::string_view(buffer).substr(0, count * width));
  }
}

}  // namespace shoal::checkpoint

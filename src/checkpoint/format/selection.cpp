#include "checkpoint/format/selection.hpp"

#include <algorithm>
#include <limits>
#include <set>
#include <span>
#include <string>
#include <utility>

namespace shoal::checkpoint {
namespace {

bool is_whole(const std::vector<Range>& runs, std::int64_t size) { return runs == std::vector<Range>{{0, size}}; }

/// Empty unless the range is whole rows.
Region rows_as_region(Range range, const Shape& shape) {
  const std::int64_t row = product_from(shape, 1);
  if (range.first % row != 0 || range.count % row != 0) return {};
  Region region{{{range.first / row, range.count / row}}};
  for (const std::int64_t size : std::span(shape).subspan(1)) region.push_back({{0, size}});
  return region;
}

}  // namespace

bool fits(const Region& region, const Shape& shape) {
  const auto runs_fit = [](const std::vector<Range>& runs, std::int64_t size) {
    std::int64_t end = -1;
    for (const Range& run : runs) {
      if (run.first <= end || run.count <= 0 || run.count > size - run.first) return false;
      end = run.end();
    }
    return !runs.empty();
  };
  return !region.empty() && std::equal(region.begin(), region.end(), shape.begin(), shape.end(), runs_fit);
}

Subset subset_of(const Region& region, const Shape& shape) {
  const std::int64_t count = product_from(shape_of(region), 0);
  if (count == 0 || region.empty()) return {{0, count}, {}};
  if (region[0].size() > 1 || !std::equal(region.begin() + 1, region.end(), shape.begin() + 1, shape.end(), is_whole)) {
    return {{0, count}, region};
  }
  return {{region[0][0].first * (count / region[0][0].count), count}, {}};
}

bool tiles(const std::vector<Subset>& subsets, const Shape& shape) {
  if (std::all_of(subsets.begin(), subsets.end(), [](const Subset& subset) { return subset.region.empty(); })) {
    std::vector<Range> ranges(subsets.size());
    std::ranges::transform(subsets, ranges.begin(), &Subset::range);
    return tiles(std::move(ranges), product_from(shape, 0));
  }
  std::set<Region> regions;
  for (const auto& [range, region] : subsets) {
    const auto [added, is_new] = regions.insert(region.empty() ? rows_as_region(range, shape) : region);
    if (!is_new || !fits(*added, shape)) return false;
  }
  // The different runs along each dimension must tile it, and every combination of them must be there.
  std::size_t combinations = 1;
  for (std::size_t dim = 0; dim < shape.size() && combinations <= regions.size(); ++dim) {
    std::set<std::vector<Range>> different;
    for (const Region& region : regions) different.insert(region[dim]);
    std::vector<Range> all;
    for (const std::vector<Range>& runs : different) all.insert(all.end(), runs.begin(), runs.end());
    if (!tiles(std::move(all), shape[dim])) return false;
    combinations *= different.size();
  }
  return combinations == regions.size();
}

bool are_apart(const Region& a, const Region& b) {
  for (std::size_t dim = 0; dim < std::min(a.size(), b.size()); ++dim) {
    if (a[dim].back().end() <= b[dim].front().first || b[dim].back().end() <= a[dim].front().first) return true;
  }
  return false;
}

Selection::Selection(const Shape& shape, Subset subset)
    : shape_(shape), region_(std::move(subset.region)), count_(subset.range.count) {
  if (region_.empty()) {
    shape_ = {std::numeric_limits<std::int64_t>::max()};
    region_ = {{subset.range}};
  }
  // Dimensions at the end that are not cut only make the runs of the one before them longer.
  while (region_.size() > 1 && is_whole(region_.back(), shape_.back())) {
    const std::int64_t size = shape_.back();
    region_.pop_back();
    shape_.pop_back();
    shape_.back() *= size;
    for (Range& run : region_.back()) run = {run.first * size, run.count * size};
  }
  lengths_ = shape_of(region_);
}

Range Selection::span() const {
  if (count_ == 0) return {};
  const std::int64_t first = run_from(0).first;
  return {first, run_from(count_ - 1).first + 1 - first};
}

std::int64_t Selection::count_before(std::int64_t index) const {
  // From the last dimension to the first: `before` counts within the `inside` elements that one index of it has.
  std::int64_t before = 0;
  std::int64_t inside = 1;
  for (std::size_t dim = region_.size(); dim-- > 0;) {
    const std::int64_t at = dim == 0 ? index : index % shape_[dim];
    index /= shape_[dim];
    std::int64_t passed = 0;
    bool held = false;
    for (const Range& run : region_[dim]) {
      passed += std::clamp<std::int64_t>(at - run.first, 0, run.count);
      held = held || (run.first <= at && at < run.end());
    }
    before = passed * inside + (held ? before : 0);
    inside *= lengths_[dim];
  }
  return before;
}

Range Selection::positions_in(Range indices) const {
  const std::int64_t first = count_before(indices.first);
  return {first, count_before(indices.end()) - first};
}

Range Selection::run_from(std::int64_t position) const {
  Range found;
  std::int64_t stride = 1;
  for (std::size_t dim = region_.size(); dim-- > 0;) {
    std::int64_t skipped = position % lengths_[dim];
    position /= lengths_[dim];
    auto run = region_[dim].begin();
    for (; skipped >= run->count; ++run) skipped -= run->count;
    found.first += (run->first + skipped) * stride;
    if (dim + 1 == region_.size()) found.count = run->count - skipped;
    if (dim > 0) stride *= shape_[dim];
  }
  return found;
}

void Selection::for_each_run(Range positions, const std::function<void(Range, std::int64_t)>& visit) const {
  for (std::int64_t position = positions.first; position < positions.end();) {
    Range run = run_from(position);
    run.count = std::min(run.count, positions.end() - position);
    visit(run, position);
    position += run.count;
  }
}

Sink Selection::sieve(std::int64_t first, std::int64_t width, Sink sink) const {
  return [selection = *this, first, width, sink = std::move(sink)](std::int64_t done, std::string_view bytes) {
    const Range indices{first + done / width, std::ssize(bytes) / width};
    const Range positions = selection.positions_in(indices);
    if (positions.count == indices.count) return sink(positions.first * width, bytes);
    std::string kept;
    selection.for_each_run(positions, [&](Range run, std::int64_t /*position*/) {
      kept += bytes.substr((run.first - indices.first) * width, run.count * width);
    });
    if (!kept.empty()) sink(positions.first * width, kept);
  };
}

}  // namespace shoal::checkpoint

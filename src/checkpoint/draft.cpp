#include "checkpoint/draft.hpp"

#include <algorithm>
#include <future>
#include <mutex>
#include <stdexcept>
#include <utility>

#include "checkpoint/folder_locks.hpp"
#include "checkpoint/format/fail.hpp"
#include "checkpoint/format/folder.hpp"
#include "checkpoint/format/progress.hpp"
#include "checkpoint/optimizer_state.hpp"

namespace shoal::checkpoint {

void add_tensors(Outgoing& outgoing, const JobState& state) {
  for (const LocalTensor& local : state.model) outgoing.add(local.left_out ? kFrozenPrefix : kModelPrefix, local);
  add_optimizers(outgoing, state);
}

void add_documents(Outgoing& outgoing, const JobState& state) {
  for (const auto& [name, document] : state.documents) outgoing.add(name, document);
  for (auto& [name, generator] : generators_of(state)) {
    const std::scoped_lock lock(generator.mutex());
    outgoing.add(name, generator.get_state());
  }
}

Draft::Draft(const Ranks& ranks, const fs::path& root, const Describe& describe, int keep_last, bool copy)
    : rank_(ranks.rank()), keep_last_(keep_last) {
  Outgoing outgoing(ranks.size() > 1 ? Outgoing::Compare::Now : Outgoing::Compare::Never);
  ranks.together([&] {
    if (keep_last < 1) throw std::invalid_argument(concat("keep_last must be at least 1, not ", keep_last));
    if (root.empty()) throw std::invalid_argument("the path to save to is empty");
    // A bad URL fails here, on all ranks, and a store's client is not loaded in the background.
    storage_of(root);
    // The working directory may change while a background save runs.
    root_ = is_url(root) ? root : fs::absolute(root);
    const JobState state = describe();
    add_tensors(outgoing, state);
    add_documents(outgoing, state);
  });

  const std::vector<std::vector<WriteItem>> items = ranks.gather(outgoing.items());
  const std::set<std::string> job = identities_of_job(ranks);
  SavePlan plan;
  ranks.together([&] {
    if (leads()) plan = plan_save(items);
  });
  manifest_ = std::move(plan.manifest);
  manifest_.part_bytes = is_url(root_) ? kPartBytes : 0;
  const std::string duties = ranks.broadcast(plan.duties).at(rank_);

  const auto begin = [&] {
    // Training waits for the copy anyway, so a distant store is asked meanwhile.
    std::future<void> folder = std::async(copy && leads() ? std::launch::async : std::launch::deferred, [&] {
      if (!leads()) return;
      lock_ = use_folder(ranks, root_, job);
      name_ = begin_draft(root_);
    });
    take_sources(outgoing, duties, copy);
    folder.get();
  };
  ranks.together(begin, [&] { discard(); });
  name_ = ranks.broadcast(name_);
}

void Draft::take_sources(const Outgoing& outgoing, std::string_view duties, bool copy) {
  layout_ = lay_out_file(rank_, outgoing.items(), duties);
  for (const FileLayout::Slot& slot : layout_.slots) {
    Outgoing::Source& source = sources_.emplace_back(outgoing.sources()[slot.item]);
    if (copy) source = {host_elements(source.tensor, source.range, /*copy=*/true), {0, source.range.count}};
  }
}

std::string Draft::write(bool shows_progress) {
  auto sources = std::exchange(sources_, {});
  if (!is_url(root_) && !is_present(root_ / name_)) {
    fail(Kind::System, "the folder ", (root_ / name_).string(),
         " that rank 0 made is not here. All ranks must save to ", "the same path, on a file system that they share");
  }
  BlockWriter writer(root_ / name_ / rank_file_name(rank_), layout_.bytes, manifest_);
  writer.append(layout_.header);
  Progress progress(shows_progress && leads() ? "saving a checkpoint" : "", layout_.bytes - std::ssize(layout_.header));
  for (auto& [tensor, range] : sources) {
    with_host_bytes(std::exchange(tensor, {}), range, [&](std::string_view bytes) { writer.append(bytes, &progress); });
  }
  std::string receipt;
  for (const auto value : writer.finish()) receipt += to_hex(value);
  return receipt;
}

void Draft::post_receipt(const std::string& receipt) const {
  write_file(root_ / name_ / rank_file_name(rank_, kReceiptExtension), receipt);
}

bool Draft::collect_receipts(std::vector<std::string>& receipts) const {
  // Asking for a receipt by name before it is there would hide it from this host for as long as NFS remembers.
  // A store remembers nothing, and has many parts to list.
  const std::vector<std::string> posted = is_url(root_) ? std::vector<std::string>() : list_folder(root_ / name_);
  while (receipts.size() < manifest_.files.size()) {
    const auto rank = static_cast<int>(receipts.size());
    const auto length = manifest_.blocks_in(manifest_.files[rank]) * static_cast<std::int64_t>(kChecksumDigits);
    const std::string file = rank_file_name(rank, kReceiptExtension);
    if (is_url(root_) ? !is_present(root_ / name_ / file) : !std::ranges::binary_search(posted, file)) return false;
    std::string receipt = read_file(root_ / name_ / file, length);
    // A network file system may show a file's size before its contents.
    if (std::ssize(receipt) != length || receipt.find('\0') != receipt.npos) return false;
    receipts.push_back(std::move(receipt));
  }
  return true;
}

void Draft::commit(const std::vector<std::string>& receipts) {
  if (!leads()) return;
  for (std::size_t rank = 0; rank < manifest_.files.size(); ++rank) {
    auto& checksums = manifest_.files[rank].checksums;
    checksums.clear();
    for (std::string_view rest = receipts.at(rank); !rest.empty(); rest.remove_prefix(kChecksumDigits)) {
      checksums.push_back(from_hex(rest.substr(0, kChecksumDigits)));
    }
  }
  if (!lock_ || !lock_->is_held()) {
    fail(Kind::System, "this job lost its lock on ", root_.string(),
         " during the save: another job took it for dead, or the folder was deleted");
  }
  has_tried_commit_ = true;
  commit_draft(root_, name_, manifest_, keep_last_);
  unlock();
}

void Draft::discard() noexcept {
  if (leads() && !name_.empty() && !(is_url(root_) && has_tried_commit_)) discard_draft(root_, name_);
  unlock();
}

}  // namespace shoal::checkpoint

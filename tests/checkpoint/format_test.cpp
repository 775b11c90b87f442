#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <numeric>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/format/blocks.hpp"
#include "checkpoint/format/folder.hpp"
#include "checkpoint/format/plan.hpp"
#include "checkpoint/format/safetensors.hpp"
#include "checkpoint/memory_store.hpp"
#include "checkpoint/scratch.hpp"
#include "shoal/checkpoint/offline.hpp"

namespace shoal::checkpoint {
namespace {

using test::refuses;
using test::Scratch;
using enum CheckpointError::Kind;

/// Bytes that tell which tensor they belong to, and where.
std::string pattern(const WriteItem& item, Range range) {
  std::string bytes;
  const auto width = item.type.element_bytes();
  for (auto i = range.first * width; i < range.end() * width; ++i)
    bytes += static_cast<char>(i * 7 + item.names[0].back());
  return bytes;
}

/// Does every rank's part of a save in turn.
Checkpoint write_checkpoint(const fs::path& root, const std::vector<std::vector<WriteItem>>& items, int block_bytes,
                            int blocks_in_part = 0) {
  SavePlan plan = plan_save(items);
  plan.manifest.block_bytes = block_bytes;
  plan.manifest.part_bytes = std::int64_t{block_bytes} * blocks_in_part;
  const std::string draft = begin_draft(root);
  for (int rank = 0; rank < std::ssize(items); ++rank) {
    const FileLayout layout = lay_out_file(rank, items[rank], plan.duties[rank]);
    BlockWriter writer(root / draft / rank_file_name(rank), layout.bytes, plan.manifest);
    writer.append(layout.header);
    for (const auto& slot : layout.slots)
      writer.append(pattern(items[rank][slot.item], items[rank][slot.item].subset.range));
    plan.manifest.files[rank].checksums = writer.finish();
  }
  commit_draft(root, draft, plan.manifest, 1);
  const fs::path folder = root / find_checkpoint(root);
  return open_checkpoint(folder, read_manifest_text(folder));
}

std::vector<std::vector<WriteItem>> two_halves() {
  return {{{{"model/a"}, {"F32", {5, 2}}, {{0, 6}}}}, {{{"model/a"}, {"F32", {5, 2}}, {{6, 4}}}}};
}

void overwrite(const fs::path& path, const std::string& contents) { std::ofstream(path, std::ios::binary) << contents; }

TEST(Format, AnyRangeOfAnyShardingReadsBack) {
  for (unsigned seed = 0; seed < 30; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto below = [&](std::int64_t bound) { return static_cast<std::int64_t>(random() % bound); };
    const auto shards = 1 + below(3);
    std::vector<std::vector<WriteItem>> items(shards * (1 + below(2)));
    for (char name = 'a'; name < 'g'; ++name) {
      TensorType type{std::vector{"U8", "BF16", "F32", "I64", "C128"}[below(5)]};
      for (auto dimensions = below(4); dimensions > 0; --dimensions) type.shape.push_back(below(7));
      std::vector<std::int64_t> cuts{0, type.elements()};
      for (int i = 1; i < shards; ++i) cuts.push_back(below(type.elements() + 1));
      std::sort(cuts.begin(), cuts.end());
      for (std::size_t rank = 0; rank < items.size(); ++rank) {
        const auto shard = rank % shards;
        items[rank].push_back({{std::string("model/") + name}, type, {{cuts[shard], cuts[shard + 1] - cuts[shard]}}});
      }
    }
    const Scratch scratch;
    test::MemoryStore::fresh();
    const fs::path root = seed % 2 == 0 ? scratch / "run" : fs::path(test::MemoryStore::url("run"));
    const Checkpoint saved = write_checkpoint(root, items, 16 << below(4), static_cast<int>(below(3)) * 5);
    export_checkpoint(root, scratch / "out");
    const auto exported = list_pretrained(scratch / "out");
    const std::string exported_bytes = read_file(scratch / "out/model.safetensors", kMaxBytes);

    ASSERT_EQ(saved.manifest.tensors.size(), items[0].size());
    for (std::size_t i = 0; i < items[0].size(); ++i) {
      const WriteItem& item = items[0][i];
      const auto first = below(item.type.elements() + 1);
      const Range range{first, below(item.type.elements() - first + 1)};
      std::string read(range.count * item.type.element_bytes(), '?');
      std::vector<FileRead> reads;
      add_reads(reads, saved.manifest.tensors[i], {range},
                [&](std::int64_t done, std::string_view bytes) { read.replace(done, bytes.size(), bytes); });
      std::string all(item.type.bytes(), '?');
      add_reads(reads, saved.manifest.tensors[i], {{0, item.type.elements()}},
                [&](std::int64_t done, std::string_view bytes) { all.replace(done, bytes.size(), bytes); });
      run_reads(saved, reads);
      EXPECT_EQ(read, pattern(item, range));
      EXPECT_EQ(all, pattern(item, {0, item.type.elements()}));
      const HeaderEntry& entry = exported.at(item.names[0].substr(6)).entry;
      EXPECT_EQ(entry.type, item.type);
      EXPECT_EQ(exported_bytes.substr(entry.offset, entry.type.bytes()), pattern(item, {0, item.type.elements()}));
    }
  }
}

TEST(Format, ReplicasShareTheWritingAndDifferingValuesAreKept) {
  const auto whole = [](const char* name, std::uint64_t checksum) {
    return WriteItem{{name}, {"F32", {8}}, {{0, 8}}, checksum};
  };
  const SavePlan plan =
      plan_save({{whole("a", 1), whole("b", 1), whole("c", 1)}, {whole("a", 1), whole("b", 1), whole("c", 2)}});
  EXPECT_EQ(plan.duties, (std::vector<std::string>{"w-w", "-wo"}));
  EXPECT_EQ(plan.manifest.tensors.back().names[0], "rank/1/c");
}

TEST(Format, ShardsThatDoNotMakeUpTheTensorAreRefused) {
  auto items = two_halves();
  EXPECT_TRUE(refuses([&] { plan_save({items[0]}); }, Unfit, "shards of model/a"));
  items[1][0].subset.range = {4, 6};
  EXPECT_TRUE(refuses([&] { plan_save(items); }, Unfit, "shards of model/a"));
  items[1][0].type.shape = {10};
  EXPECT_TRUE(refuses([&] { plan_save(items); }, Unfit, "F32[10] on rank 1"));
}

TEST(Format, EveryFlippedByteOfEveryFileIsFoundByExactlyOneShare) {
  const Scratch scratch;
  const Checkpoint saved = write_checkpoint(scratch / "run", two_halves(), 32);
  for (const std::string& name : list_folder(saved.folder)) {
    const std::string original = read_file(saved.folder / name, kMaxBytes);
    for (std::size_t at = 0; at < original.size(); ++at) {
      std::string damaged = original;
      damaged[at] ^= 0x10;
      overwrite(saved.folder / name, damaged);
      ASSERT_TRUE(refuses([&] { verify_checkpoint(scratch / "run"); }, Damaged, name)) << name << " at " << at;
      const int shares = 1 + static_cast<int>(at % 7);
      int found = 0;
      for (int share = 0; share < shares; ++share) {
        found += refuses([&] { verify_share(saved, share, shares); }, Damaged, name) ? 1 : 0;
      }
      ASSERT_EQ(found, name == kManifestName ? 0 : 1);
    }
    overwrite(saved.folder / name, original);
  }
  EXPECT_EQ(verify_checkpoint(scratch / "run"), saved.folder);
}

TEST(Format, ManifestsThatAreSealedButUnsoundAreRefused) {
  const Scratch scratch;
  const std::string text = print_manifest(write_checkpoint(scratch / "run", two_halves(), 4096).manifest);
  const auto with = [&](const std::string& from, const std::string& to) {
    std::string changed = text;
    changed.replace(changed.find(from), from.size(), to);
    seal_manifest(changed);
    return [changed] { parse_manifest(changed); };
  };
  EXPECT_TRUE(refuses(with("\"version\": 1", "\"version\": 4"), Unfit, "version 4 is newer"));
  EXPECT_TRUE(refuses(with("rank-00001", "../secret"), Damaged, "not rank-00001"));
  EXPECT_TRUE(refuses(with("[5,2]", "[5,3]"), Damaged, "exactly once"));
  EXPECT_TRUE(refuses(with("[5,2]", "[4294967296,4294967296]"), Damaged, "too large"));
  EXPECT_TRUE(refuses(with("[1,128,", "[1,132,"), Damaged, "outside its file"));
  EXPECT_TRUE(refuses(with("[1,128,", "[0,128,"), Damaged, "overlap"));
  EXPECT_TRUE(refuses(with("4096", "0"), Damaged, "block_bytes"));
  EXPECT_TRUE(refuses(with("4096", std::string(100000, '[')), Damaged, "64 levels"));
  EXPECT_NO_THROW(with("\"version\": 1", "\"version\": 1, \"added_later\": {}")());
}

TEST(Format, ASliceInAHeaderIsRefused) {
  const Scratch scratch;
  const Checkpoint saved = write_checkpoint(scratch / "run", two_halves(), 32);
  Manifest manifest = saved.manifest;
  manifest.tensors[0].slices[1].offset -= 4;
  overwrite(saved.folder / kManifestName, print_manifest(manifest));
  EXPECT_TRUE(refuses([&] { verify_checkpoint(scratch / "run"); }, Damaged, "header of rank-00001"));
  EXPECT_TRUE(refuses([&] { export_checkpoint(scratch / "run", scratch / "out"); }, Damaged, "header of rank-00001"));
}

TEST(Format, DigestsAddUpOverAnyCutsAndShowAnyFlippedBit) {
  std::mt19937 random(0);
  std::string bytes(20'011, '\0');
  std::ranges::generate(bytes, [&] { return static_cast<char>(random()); });
  const Digest whole = digest(bytes);
  for (const unsigned longest : {3, 40, 9000}) {
    Digest sum;
    for (std::size_t first = 0, count = 0; first < bytes.size(); first += count) {
      count = random() % longest;
      sum += digest(std::string_view(bytes).substr(first, count), static_cast<std::int64_t>(first));
    }
    EXPECT_TRUE(sum == whole);
  }
  // Pairs of flips, and words or blocks that change places, are what a plain sum would miss.
  std::set<std::uint64_t> seen{whole.folded()};
  for (std::size_t at = 7; at + 4096 < bytes.size(); at += 8) {
    std::string changed = bytes;
    changed[at] ^= '\x80';
    EXPECT_TRUE(seen.insert(digest(changed).folded()).second);
    changed[at + 4096] ^= '\x80';
    EXPECT_TRUE(seen.insert(digest(changed).folded()).second);
  }
  for (const std::int64_t shift : {1, 8, 4096}) EXPECT_TRUE(seen.insert(digest(bytes, shift).folded()).second);
  EXPECT_TRUE(digest_from_hex(to_hex(whole)) == whole);
}

TEST(Format, UnsoundSafetensorsFilesAreRefused) {
  const Scratch scratch;
  const fs::path path = scratch / "model.safetensors";
  const auto file_of = [&](const std::string& contents) {
    overwrite(path, contents);
    return [&] { list_pretrained(path); };
  };
  const auto with = [&](const std::string& fields, std::size_t data_bytes) {
    const std::string json = R"({"a":{)" + fields + "}}";
    return file_of(static_cast<char>(json.size()) + std::string(7, '\0') + json + std::string(data_bytes, 'x'));
  };
  const std::string sound = R"("dtype":"F32","shape":[2],"data_offsets":[0,8])";
  EXPECT_NO_THROW(with(sound, 8)());
  EXPECT_TRUE(refuses(with(sound, 7), Damaged, "truncated before the end of a"));
  EXPECT_TRUE(refuses(with(sound, 9), Damaged, "unused"));
  EXPECT_TRUE(refuses(with(R"("dtype":"F32","shape":[3],"data_offsets":[0,8])", 8), Damaged, "do not fit its shape"));
  EXPECT_TRUE(refuses(with(R"("dtype":"F32","shape":[-2],"data_offsets":[0,8])", 8), Damaged, "whole number"));
  EXPECT_NO_THROW(with(R"("dtype":"F4","shape":[2],"data_offsets":[0,1])", 1)());
  EXPECT_TRUE(refuses(with(R"("dtype":"F4","shape":[2],"data_offsets":[1,0])", 1), Damaged, "do not fit its shape"));
  EXPECT_TRUE(refuses(file_of(""), Damaged, "truncated"));
  EXPECT_TRUE(refuses(file_of("version https"), Damaged, "Git LFS"));
  EXPECT_TRUE(refuses([] { parse_index(R"({"weight_map":{"a":"../b"}})"); }, Damaged, "own folder"));
}

TEST(Format, TheFixturesAreWhole) {
  EXPECT_NO_THROW(verify_checkpoint(FIXTURES "/version1"));
  EXPECT_NO_THROW(verify_checkpoint(FIXTURES "/version2"));
}

}  // namespace
}  // namespace shoal::checkpoint

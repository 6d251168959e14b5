#include "client/operations/diff.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "client/formats/key_filter.h"
#include "client/formats/original.h"
#include "client/formats/paths.h"
#include "client/formats/portions.h"
#include "client/operations/distance.h"
#include "common/status.h"

namespace shardkeep::internal {
namespace {

// The two sides of one key, for one rank if ranks have their own copies.
struct Pair {
  const StoredEntry* before;
  const StoredEntry* after;
  std::optional<int> rank;
  std::optional<Change> change = {};
  std::optional<double> max_difference = {};
};

// One side's copies of a key, by owner.
using Copies = std::map<std::optional<int>, const StoredEntry*>;

// A copy without an owner is every rank's.
const StoredEntry* CopyOf(const Copies& copies, std::optional<int> rank) {
  auto found = copies.find(rank);
  if (found == copies.end()) found = copies.find(std::nullopt);
  return found == copies.end() ? nullptr : found->second;
}

std::optional<Change> CompareDescriptions(const StoredEntry* before, const StoredEntry* after) {
  if (before == nullptr) return Change::kAdded;
  if (after == nullptr) return Change::kRemoved;
  const Entry& a = before->entry;
  const Entry& b = after->entry;
  if (a.kind != b.kind) return Change::kReshaped;
  if (a.shape != b.shape)
    return a.kind == EntryKind::kTensor ? Change::kReshaped : Change::kChanged;
  if (a.dtype != b.dtype) return Change::kRetyped;
  return std::nullopt;
}

std::vector<Pair> PairUp(const Checkpoint& before, const Checkpoint& after,
                         const KeyFilter& filter) {
  std::map<std::string_view, std::pair<Copies, Copies>> by_key;
  for (const StoredEntry& e : before.entries()) by_key[e.entry.key].first[e.owner] = &e;
  for (const StoredEntry& e : after.entries()) by_key[e.entry.key].second[e.owner] = &e;
  for (const char* record : {kOriginalFile, kRestFile, kModelsFile}) by_key.erase(record);

  std::vector<Pair> pairs;
  for (const auto& [key, sides] : by_key) {
    if (!filter.Picks(key)) continue;
    std::set<std::optional<int>> ranks;
    for (const auto& [rank, stored] : sides.first) ranks.insert(rank);
    for (const auto& [rank, stored] : sides.second) ranks.insert(rank);
    if (ranks.size() > 1) ranks.erase(std::nullopt);
    for (const std::optional<int> rank : ranks) {
      Pair pair{CopyOf(sides.first, rank), CopyOf(sides.second, rank), rank};
      pair.change = CompareDescriptions(pair.before, pair.after);
      pairs.push_back(pair);
    }
  }
  return pairs;
}

// Whether reading more of the pair could add to what is known.
bool IsUndecided(const Pair& pair, bool values) {
  if (!pair.change) return true;
  return values && (pair.change == Change::kChanged || pair.change == Change::kRetyped) &&
         pair.before->entry.kind == EntryKind::kTensor;
}

// The same box of both sides of a pair.
struct Part {
  Pair* pair;
  Box box;

  Slice before() const { return {pair->before, box, pair->before->entry.dtype}; }
  Slice after() const { return {pair->after, box, pair->after->entry.dtype}; }
  int64_t bytes() const { return std::max(before().bytes(), after().bytes()); }
};

void CompareBytes(Pair& pair, Bytes before, Bytes after, bool values) {
  if (pair.change != Change::kRetyped) {
    if (AsText(before) == AsText(after)) return;
    pair.change = Change::kChanged;
  }
  if (!IsUndecided(pair, values)) return;
  pair.max_difference = MaxDistance(pair.before->entry.dtype, before, pair.after->entry.dtype,
                                    after, pair.max_difference.value_or(0));
}

absl::Status CompareContents(Checkpoint& before, Checkpoint& after, std::span<Pair> pairs,
                             const DiffOptions& options, const Progress& progress) {
  std::vector<Part> wholes;
  int64_t total_bytes = 0;
  for (Pair& pair : pairs) {
    if (!IsUndecided(pair, options.values)) continue;
    wholes.push_back({&pair, Box::Whole(pair.before->entry.shape)});
    total_bytes += wholes.back().bytes();
  }

  PortionReader before_reader(before, options.call);
  PortionReader after_reader(after, options.call);
  int64_t done_bytes = 0;
  for (std::vector<Part>& portion : CutIntoPortions<Part>(wholes)) {
    for (const Part& part : portion) done_bytes += part.bytes();
    std::erase_if(portion, [&](const Part& p) { return !IsUndecided(*p.pair, options.values); });
    std::vector<Slice> before_slices;
    std::vector<Slice> after_slices;
    for (const Part& part : portion) {
      before_slices.push_back(part.before());
      after_slices.push_back(part.after());
    }
    ASSIGN_OR_RETURN(Bytes a, before_reader.Load(before_slices));
    ASSIGN_OR_RETURN(Bytes b, after_reader.Load(after_slices));
    for (const Part& part : portion) {
      CompareBytes(*part.pair, a.first(part.before().bytes()), b.first(part.after().bytes()),
                   options.values);
      a = a.subspan(part.before().bytes());
      b = b.subspan(part.after().bytes());
    }
    if (progress) progress(done_bytes, total_bytes);
  }
  return absl::OkStatus();
}

std::vector<std::string> NotesOn(std::span<const Pair> pairs) {
  std::vector<std::string> keys;
  for (const Pair& pair : pairs) {
    if (!pair.change && (pair.before->replicas_differ || pair.after->replicas_differ)) {
      keys.push_back(pair.before->entry.key);
    }
  }
  if (keys.empty()) return {};
  return {"compared only the lowest rank's copy where ranks differed: " + QuoteSome(keys)};
}

std::optional<Entry> EntryOf(const StoredEntry* stored) {
  return stored == nullptr ? std::nullopt : std::optional(stored->entry);
}

}  // namespace

std::string_view ChangeName(Change change) {
  constexpr std::array kNames = {"added", "removed", "reshaped", "retyped", "changed"};
  return kNames.at(static_cast<size_t>(change));
}

absl::StatusOr<DiffReport> Diff(const Client& before_client, std::string_view before,
                                const Client& after_client, std::string_view after,
                                const DiffOptions& options, const Progress& progress) {
  const OpenOptions open{.call = options.call, .all_ranks = true};
  ASSIGN_OR_RETURN(const std::unique_ptr<Checkpoint> a, before_client.Open(before, open));
  ASSIGN_OR_RETURN(const std::unique_ptr<Checkpoint> b, after_client.Open(after, open));
  const KeyFilter filter(options.keys);
  RETURN_IF_ERROR(filter.CheckAllMatch(a->entries(), b->entries()));
  std::vector<Pair> pairs = PairUp(*a, *b, filter);
  RETURN_IF_ERROR(CompareContents(*a, *b, pairs, options, progress));

  DiffReport report{.before = a->info().name,
                    .after = b->info().name,
                    .differences = {},
                    .notes = NotesOn(pairs)};
  for (const Pair& pair : pairs) {
    if (!pair.change) {
      ++report.identical;
      continue;
    }
    report.differences.push_back({(pair.before != nullptr ? pair.before : pair.after)->entry.key,
                                  pair.rank, *pair.change, EntryOf(pair.before),
                                  EntryOf(pair.after), pair.max_difference});
  }
  return report;
}

}  // namespace shardkeep::internal

#include "tests/fuzz/targets.h"

#include <google/protobuf/text_format.h>
#include <rocksdb/env.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "client/formats/safetensors.h"
#include "common/delta.h"
#include "common/limits.h"
#include "common/owned_fd.h"
#include "common/status.h"
#include "common/text.h"
#include "server/access/tokens.h"
#include "server/catalog/apply.h"
#include "server/load/pages.h"
#include "server/planner/reconcile.h"
#include "server/storage/record.h"
#include "transport/convert.h"
#include "transport/direct_line.h"
#include "transport/piece_read.h"

namespace shardkeep {
namespace {

// The targets are on both sides.
using namespace internal;  // NOLINT(google-build-using-namespace)
using namespace server;    // NOLINT(google-build-using-namespace)

using google::protobuf::MessageLite;

bool Parse(std::string_view input, MessageLite& message) {
  return message.ParseFromArray(input.data(), static_cast<int>(input.size()));
}

template <typename Message>
std::string FromText(const std::string& text) {
  Message message;
  CHECK(google::protobuf::TextFormat::ParseFromString(text, &message));
  return message.SerializeAsString();
}

// Two inputs in one, in the two bytes fields of a manifest.
std::string Pair(const std::string& first, const std::string& second) {
  v1::Manifest pair;
  pair.set_layout(first);
  pair.set_pieces(second);
  return pair.SerializeAsString();
}

class TextFile final : public ReadableFile {
 public:
  explicit TextFile(std::string_view text) : text_(text) {}
  int64_t size_bytes() const override { return std::ssize(text_); }
  absl::Status ReadAt(int64_t offset_bytes, MutableBytes out) const override {
    if (offset_bytes + std::ssize(out) > size_bytes()) return Damaged("it is cut short");
    std::ranges::copy(AsBytes(text_).subspan(offset_bytes, out.size()), out.begin());
    return absl::OkStatus();
  }

 private:
  std::string_view text_;
};

// Whatever our decoder and protobuf's both accept, they read alike.
bool Frame(std::string_view input) {
  const Bytes bytes = AsBytes(input);
  const Inbound frame{{bytes.first(bytes.size() / 3), bytes.subspan(bytes.size() / 3)}};
  v1::WriteRequest ours;
  v1::WriteRequest theirs;
  absl::StatusOr<PayloadReader> payload = Decode(frame, &ours);
  if (!payload.ok() || !Parse(input, theirs)) return false;
  std::string copied(payload->remaining(), '\0');
  CHECK(payload->CopyTo(AsMutableBytes(copied)).ok());
  CHECK(copied == theirs.payload() && ours.pieces_size() == theirs.pieces_size());
  return std::ranges::all_of(ours.pieces(), [](const auto& it) { return FromProto(it).ok(); });
}

// The frames in `input`, which arrives `step` bytes at a time, encoded again. Nothing if one is
// refused.
std::optional<std::string> ReceiveFrames(std::string_view input, size_t step) {
  std::array<int, 2> ends{};
  CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0);
  const OwnedFd peer(ends[0]);
  DirectLine line(OwnedFd{ends[1]}, {nullptr, nullptr});
  std::string seen;
  for (size_t at = 0; at < input.size(); at += step) {
    const std::string_view part = input.substr(at, step);
    CHECK(write(peer.number(), part.data(), part.size()) == std::ssize(part));
    for (bool is_getting_on = true; is_getting_on;) {
      if (line.payload_bytes() > 0) {
        std::string payload(std::min<size_t>(line.payload_bytes(), 5000), '\0');
        payload.resize(*line.TryReceivePayload(AsMutableBytes(payload)));
        seen += payload;
        is_getting_on = !payload.empty();
        continue;
      }
      const absl::StatusOr<std::optional<DirectFrame>> frame = line.TryReceive(1000);
      if (!frame.ok()) return std::nullopt;
      is_getting_on = frame->has_value();
      if (!is_getting_on) continue;
      const auto& [kind, head] = **frame;
      seen += static_cast<char>(kind) +
              BigEndian(head.size() << 32 | line.payload_bytes()).substr(1) + head;
      if (kind == FrameKind::kEnd) FromDetails(head).IgnoreError();
    }
  }
  return seen;
}

// However the bytes arrive, the same frames come of them, and those are what was sent.
bool DirectFrames(std::string_view input) {
  const std::optional<std::string> at_once = ReceiveFrames(input, input.size());
  CHECK(at_once == ReceiveFrames(input, 1 + input.size() % 61));
  CHECK(!at_once || input.starts_with(*at_once));
  return at_once.has_value();
}

std::string DirectSeed() {
  const auto frame = [](char kind, const std::string& head, const std::string& payload) {
    return kind + BigEndian(head.size() << 32 | payload.size()).substr(1) + head + payload;
  };
  return frame('C', FromText<v1::DirectCall>(R"(method: "DataService/Write")"), "") +
         frame('M', FromText<v1::WriteRequest>("pieces { length_bytes: 3 }"), "abc") +
         frame('H', "", "") + frame('E', ToWire(Damaged("rot")).details, "");
}

// A read and its pack. The digest is put right, so that damage gets past it.
bool StoredPiece(std::string_view input) {
  v1::Manifest pair;
  v1::PieceRead asked;
  if (!Parse(input, pair) || !Parse(pair.layout(), asked)) return false;
  asked.mutable_piece()->mutable_digest()->assign(Digest::Of({}).encoded());
  absl::StatusOr<PieceRead> read = FromProto(asked);
  if (!read.ok()) return false;
  const TextFile pack(pair.pieces());
  const auto read_stored = [&](int64_t at, MutableBytes out) { return pack.ReadAt(at, out); };
  std::string whole(read->form.decoded_bytes, '\0');
  ElementReader reader;
  reader.Read({"", read->offset_bytes, read->form}, AsMutableBytes(whole), read_stored)
      .IgnoreError();
  read->form.digest = Digest::Of(AsBytes(whole));
  std::string wanted(read->wanted_bytes, '\0');
  return reader.Read(*read, AsMutableBytes(wanted), read_stored).ok();
}

// Whatever decodes stays inside its elements, and is encoded again with the same effect.
bool Patch(std::string_view input) {
  const std::string before(1000, 'x');
  const std::optional<Delta> delta = Delta::Decode(AsBytes(input), before.size());
  if (!delta) return false;
  std::string after = before;
  delta->ApplyTo(AsMutableBytes(after));
  std::string again = before;
  Delta::Between(delta->word_bytes(), AsBytes(before), AsBytes(after))
      .ApplyTo(AsMutableBytes(again));
  CHECK(again == after);
  return true;
}

std::string DeltaSeed() {
  const std::string before(1000, 'x');
  std::string after = before;
  after[3] = after[4] = after[900] = 'y';
  std::string room = before;
  return std::string(
      AsText(Delta::Between(2, AsBytes(before), AsBytes(after)).Encode(AsMutableBytes(room))));
}

bool Pack(std::string_view input) {
  v1::PackIndex record;
  ReadRecord(TextFile(input), RecordKind::kPack, &record).IgnoreError();
  const std::string sealed = SealRecord(RecordKind::kPack, std::string(input));
  if (!ReadRecord(TextFile(sealed), RecordKind::kPack, &record).ok()) return false;
  const absl::StatusOr<PackIndex> index = PackIndex::FromProto(record, 0);
  if (!index.ok()) return false;
  for (const PackedPiece& piece : index->pieces()) index->Find(piece.id);
  CHECK(PackIndex::FromProto(index->ToProto(), 0).ok());
  return true;
}

bool ManifestRecord(std::string_view input) {
  v1::Manifest record;
  if (!Parse(input, record)) return false;
  const auto layout = Layout::Decode(record.layout());
  if (!layout.ok()) return false;
  const absl::StatusOr<Manifest> manifest = Manifest::Decode(*layout, record.pieces());
  if (!manifest.ok()) return false;
  v1::Member member;
  member.set_world_size((*layout)->world_size());
  const RankView view(*manifest, member);
  ListingPages listing(view, true, true);
  for (v1::ListingPage page; !page.last();) listing.Next(&page);
  for (uint32_t entry = 0; entry < (*layout)->entries().size(); ++entry) {
    const Box whole = Box::Whole(manifest->ShapeOf(entry, view.rank));
    int64_t elements = 0;
    manifest->ForEachPiece(
        entry, whole, view.rank,
        [&](const auto&, const Box&, const Box& overlap) { elements += overlap.elements(); });
    CHECK(elements == whole.elements());
  }
  return true;
}

const char* const kCommit = R"(number: 2 request { id: 5 request_ids: 6 } commit {
    checkpoint { name: "run/a" version: 2 manifest_id: 9 logical_bytes: 10 }
    new_packs { pack_id: "0123456789abcdef" project: "run" size_bytes: 10 pieces: 2 }
    uses { origin_pack_id: "0123456789abcdef" slots: "\003" } })";

bool LogRecord(std::string_view input) {
  static const Rows* const rows = [] {
    Rows* opened = Rows::Open("/catalog", rocksdb::NewMemEnv(rocksdb::Env::Default()))->release();
    v1::LogRecord commit;
    CHECK(Parse(FromText<v1::LogRecord>(kCommit), commit));
    CHECK(opened->Write(*ChangesFor(*opened, commit)).ok());
    return opened;
  }();
  v1::LogRecord record;
  return Parse(input, record) && ChangesFor(*rows, record).ok();
}

std::optional<LocalPlan> ValidPlan(std::string_view encoded) {
  v1::PlanPage page;
  if (!Parse(encoded, page)) return std::nullopt;
  auto entries = std::make_shared<std::vector<Entry>>();
  for (const v1::Entry& given : page.entries()) {
    const absl::StatusOr<Entry> entry = FromProto(given);
    if (!entry.ok()) return std::nullopt;
    entries->push_back(*entry);
  }
  LocalPlan plan{entries};
  for (const auto& shard : page.shards()) plan.shards.Add(shard.entry(), FromProto(shard.box()));
  return ValidatePlan(plan).ok() ? std::optional(plan) : std::nullopt;
}

// Whatever can be saved can be opened again.
bool Plans(std::string_view input) {
  v1::Manifest pair;
  if (!Parse(input, pair)) return false;
  const std::array plans = {ValidPlan(pair.layout()), ValidPlan(pair.pieces())};
  if (!plans[0] || !plans[1]) return false;
  const absl::StatusOr<GlobalPlan> global = Reconcile(std::array{&*plans[0], &*plans[1]});
  if (global.ok()) CHECK(Layout::Decode(global->layout->Encode()).ok());
  return global.ok();
}

bool Names(std::string_view input) {
  const std::string shown = Quote(input);
  CHECK(Printable(shown) == shown && shown.find('\n') == std::string::npos);
  const absl::StatusOr<CheckpointName> name = CheckpointName::Parse(input);
  if (name.ok()) {
    CHECK(ValidateProject(name->project()).ok() && ValidateRun(name->run()).ok());
    CHECK(name->DefaultStep().value_or(0) >= 0);
  }
  return ParseTokenFile(input).ok() || name.ok();
}

bool Safetensors(std::string_view input) {
  const OwnedFd memory(memfd_create("input", MFD_CLOEXEC));
  CHECK(write(memory.number(), input.data(), input.size()) == std::ssize(input));
  const auto file = InputFile::Open(fmt::format("/proc/self/fd/{}", memory.number()));
  const auto header = file.ok() ? ReadSafetensorsHeader(*file) : file.status();
  if (!header.ok()) return false;
  for (const HeaderTensor& tensor : header->tensors) {
    const int64_t bytes = Box::Whole(tensor.shape).elements() * ElementBytes(tensor.dtype);
    CHECK(tensor.offset_bytes >= 8 && tensor.offset_bytes + bytes <= std::ssize(input));
  }
  return true;
}

std::string CompressedSeed() {
  const std::string elements(600, 'a');
  std::string stored = elements;
  stored.resize(Compress(2, AsBytes(elements), AsMutableBytes(stored)).size());
  return Pair(FromText<v1::PieceRead>(fmt::format(
                  "piece {{ length_bytes: {} codec: 1 decoded_bytes: 600 }}", stored.size())),
              stored);
}

std::string PlanSeed(int row) {
  return FromText<v1::PlanPage>(
      R"(entries { key: "w" kind: 1 dtype: 12 shape: [2, 3] }
      entries { key: "t" kind: 1 dtype: 12 shape: [2, 3] tied_to: "w" }
      entries { key: "v" kind: 2 per_rank: true } shards { entry: 2 })" +
      fmt::format("shards {{ box {0} }} shards {{ entry: 1 box {0} }}",
                  fmt::format("{{ offsets: [{}, 0] sizes: [1, 3] }}", row)));
}

std::string ManifestSeed() {
  const std::array plans = {*ValidPlan(PlanSeed(0)), *ValidPlan(PlanSeed(1))};
  const std::shared_ptr<const Layout> layout = Reconcile(std::array{&plans[0], &plans[1]})->layout;
  PieceList pieces;
  for (uint32_t slot = 0; slot <= layout->shard_count(); ++slot)
    pieces.Add({{{}, slot}, Digest::Of({})});
  Manifest manifest(layout, kPieceBytes, pieces);
  for (uint32_t shard = 0; shard < layout->shard_count(); ++shard)
    CHECK(manifest.AddPart(shard, 5));
  CHECK(manifest.AddPart(0, 5, std::array{1}));
  return Pair(layout->Encode(), manifest.EncodePieces());
}

}  // namespace

const std::map<std::string, FuzzTarget>& FuzzTargets() {
  static const google::protobuf::LogSilencer quiet;
  const std::string piece = R"(pieces { length_bytes: 3 digest: "\0010123456789abcdef" )";
  static const std::map<std::string, FuzzTarget> targets = {
      {"frame", {Frame, {FromText<v1::WriteRequest>(piece + R"(} seal: true payload: "abc")")}}},
      {"direct", {DirectFrames, {DirectSeed()}}},
      {"piece",
       {StoredPiece,
        {CompressedSeed(),
         Pair(FromText<v1::PieceRead>("piece { length_bytes: 12 } piece_sizes: [2, 3] "
                                      "region { offsets: [0, 1] sizes: [2, 2] }"),
              "abcdefghijkl")}}},
      {"delta", {Patch, {DeltaSeed()}}},
      {"pack",
       {Pack,
        {FromText<v1::PackIndex>(R"(pack_id: "0123456789abcdef" project: "p" )" + piece + "}" +
                                 piece +
                                 R"(origin_pack_id: "fedcba9876543210" origin_slot: 4 })")}}},
      {"manifest", {ManifestRecord, {ManifestSeed()}}},
      {"log",
       {LogRecord,
        {FromText<v1::LogRecord>(kCommit),
         FromText<v1::LogRecord>(R"(deletion { names: "run/a" })"),
         FromText<v1::LogRecord>(R"(tag { tag: "run/prod" name: "run/a" })"),
         FromText<v1::LogRecord>(R"(labels { name: "run/a" labels { key: "a" value: "1" } })"),
         FromText<v1::LogRecord>(R"(condemn { manifest_ids: 9 pack_ids: "0123456789abcdef" })")}}},
      {"plan", {Plans, {Pair(PlanSeed(0), PlanSeed(1))}}},
      {"names",
       {Names, {"team/run/step-900", "ci sha256:" + std::string(64, 'a') + " read a,b\n"}}},
      {"safetensors",
       {Safetensors,
        {*EncodeSafetensorsHeader({{{"w", DType::kBfloat16, {2, 1}}}, {{"format", "pt"}}}) +
         "abcd"}}},
  };
  return targets;
}

}  // namespace shardkeep

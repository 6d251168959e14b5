#include "client/formats/import/import.h"

#include <algorithm>
#include <deque>

#include "absl/container/flat_hash_set.h"
#include "client/formats/import/key_prefix.h"
#include "client/formats/import/recorder.h"
#include "client/formats/import/safetensors_model.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal {
namespace {

// Small files are read at once, so that a log which grows meanwhile does not fail the import.
constexpr int64_t kMaxHeldFileBytes = 8 * kMiB;
constexpr int64_t kMaxHeldBytes = 32 * kMiB;

// Without collectives, each rank's files repeat all that is replicated. Keeping the files as they
// are would store every one of those copies.
bool IsWorthRecording(const Model& model) {
  return model.packing != Packing::kDcp ||
         (model.index_files.size() == 1 && model.index_files.front().filename() == ".metadata");
}

// The entries of one import, and the bytes that they borrow.
class ImportedState {
 public:
  ImportedState(const Survey& survey, std::vector<std::string>& notes)
      : survey_(survey), notes_(notes) {}

  absl::Status Describe(const ImportOptions& options) {
    for (const Attachment& attachment : survey_.attachments) RETURN_IF_ERROR(Attach(attachment));
    const bool is_recorded = (!survey_.folder.empty() || survey_.models.empty()) &&
                             std::ranges::all_of(survey_.models, IsWorthRecording);
    Recorder recorder(survey_);
    size_t unpickled = 0;
    for (const Model& model : survey_.models) {
      const size_t first = entries_.size();
      if (IsLeftToPython(model.packing)) {
        std::ranges::copy(options.unpickled.at(unpickled++), std::back_inserter(entries_));
      } else {
        RETURN_IF_ERROR(AddSafetensors(model));
      }
      std::string prefix = options.add_prefix + model.subfolder;
      if (!model.subfolder.empty()) prefix.back() = '.';
      const std::span<SaveEntry> added = std::span(entries_).subspan(first);
      RETURN_IF_ERROR(AddKeyPrefix(prefix, added));
      if (is_recorded) RETURN_IF_ERROR(recorder.AddModel(model, prefix, added));
    }
    if (is_recorded) {
      Hold(kOriginalFile, EncodeOriginal(recorder.original()));
      files_.push_back(recorder.Rest());
      if (auto note = recorder.WasteNote()) notes_.push_back(*std::move(note));
    }
    return MergeFiles();
  }

  const std::vector<SaveEntry>& entries() const { return entries_; }

 private:
  absl::Status AddSafetensors(const Model& model) {
    ASSIGN_OR_RETURN(SafetensorsModel read, ReadSafetensorsModel(model));
    std::ranges::move(read.tensors, std::back_inserter(entries_));
    std::ranges::move(read.notes, std::back_inserter(notes_));
    if (!read.metadata.empty() && read.metadata != Metadata{{"format", "pt"}}) {
      const std::string name = model.subfolder + kMetadataFile;
      std::erase_if(files_, [&](const SaveEntry& file) { return file.entry.key == name; });
      Hold(name, Json(read.metadata).Indented() + "\n");
    }
    return absl::OkStatus();
  }

  absl::Status Attach(const Attachment& attachment) {
    const int64_t size_bytes = attachment.file.size_bytes();
    if (size_bytes <= std::min(kMaxHeldFileBytes, kMaxHeldBytes - held_bytes_)) {
      ASSIGN_OR_RETURN(const InputFile now, InputFile::OpenAsItIs(attachment.file.path()));
      if (now.size_bytes() <= kMaxHeldFileBytes) {
        ASSIGN_OR_RETURN(std::string text, now.ReadText(0, kMaxHeldFileBytes));
        Hold(attachment.name, std::move(text));
        return absl::OkStatus();
      }
    }
    files_.push_back({{.key = attachment.name, .kind = EntryKind::kFile, .shape = {size_bytes}},
                      {attachment.file.Shard(Box::Whole({size_bytes}), DType::kUint8, 0)}});
    return absl::OkStatus();
  }

  void Hold(const std::string& name, std::string text) {
    held_bytes_ += std::ssize(text);
    files_.push_back(SaveEntry::File(name, held_.emplace_back(std::move(text))));
  }

  absl::Status MergeFiles() {
    absl::flat_hash_set<std::string_view> names;
    for (const SaveEntry& file : files_) names.insert(file.entry.key);
    for (const auto& [entry, shards] : entries_) {
      if (!names.contains(entry.key)) continue;
      return InFile(survey_.folder,
                    InvalidArgument("{} is both a key and a file's name; add a prefix to the keys",
                                    Quote(entry.key)));
    }
    std::ranges::move(files_, std::back_inserter(entries_));
    return absl::OkStatus();
  }

  const Survey& survey_;
  std::vector<std::string>& notes_;
  std::vector<SaveEntry> entries_;
  std::vector<SaveEntry> files_;
  std::deque<std::string> held_;
  int64_t held_bytes_ = 0;
};

int64_t BytesToSave(std::span<const SaveEntry> state) {
  int64_t bytes = 0;
  for (const auto& [entry, shards] : state) {
    if (!entry.tied_to.empty()) continue;
    for (const SaveShard& shard : shards) bytes += shard.box.elements() * ElementBytes(entry.dtype);
  }
  return bytes;
}

}  // namespace

absl::StatusOr<ImportReport> Import(const Client& client, const Survey& survey,
                                    std::string_view name, ImportOptions options,
                                    const Progress& progress) {
  if (survey.models.empty() && !options.add_prefix.empty()) {
    return InvalidArgument("what is stored as files has no keys to put a prefix before");
  }
  ImportReport report{survey.format, {}, survey.notes};
  ImportedState state(survey, report.notes);
  RETURN_IF_ERROR(state.Describe(options));
  options.save.call = WithProgress(options.save.call, progress, BytesToSave(state.entries()));
  ASSIGN_OR_RETURN(SaveResult saved, client.Save(name, state.entries(), options.save));
  report.checkpoint = std::move(saved.checkpoint);
  return report;
}

}  // namespace shardkeep::internal

#include "client/formats/export.h"

#include <future>
#include <limits>
#include <regex>
#include <set>

#include "absl/strings/str_replace.h"
#include "client/formats/dcp_sharding.h"
#include "client/formats/output_file.h"
#include "client/formats/portions.h"
#include "common/status.h"

namespace shardkeep::internal {
namespace {

// A file to write: some text, then stored bytes.
struct Output {
  std::string name;
  std::string text;
  std::vector<Slice> slices;

  int64_t bytes() const { return std::ssize(text) + BytesOf(slices); }
};

absl::StatusOr<LayoutOptions> LayoutFor(const ExportOptions& options) {
  LayoutOptions layout{.sharded = options.sharded, .drop_tied = options.drop_tied};
  if (options.format != Format::kHf) layout.max_file_bytes = std::numeric_limits<int64_t>::max();
  if (options.max_shard_bytes) layout.max_file_bytes = *options.max_shard_bytes;
  if (!options.index.empty()) {
    ASSIGN_OR_RETURN(layout.weight_map, ReadIndex(options.index));
  }
  return layout;
}

absl::StatusOr<std::string> ReadText(Checkpoint& checkpoint, const CallOptions& call,
                                     const StoredEntry& file) {
  const Slice whole = Slice::Whole(file);
  PortionReader reader(checkpoint, call);
  ASSIGN_OR_RETURN(const Bytes text, reader.Load({&whole, 1}));
  return std::string(AsText(text));
}

// Takes the metadata that an import kept out of the attached files.
absl::StatusOr<Metadata> TakeMetadata(Checkpoint& checkpoint, const CallOptions& call,
                                      std::vector<const StoredEntry*>& files) {
  const auto found = std::ranges::find_if(
      files, [](const StoredEntry* file) { return file->entry.key == kMetadataFile; });
  if (found == files.end()) return Metadata();
  ASSIGN_OR_RETURN(const std::string text, ReadText(checkpoint, call, **found));
  files.erase(found);
  std::optional<Metadata> metadata = MetadataFromJson(Json::Parse(text).value_or(Json()));
  if (!metadata) return InvalidArgument("{} is not a map from text to text", kMetadataFile);
  return *std::move(metadata);
}

// Loaders convert the weights to the dtype in config.json, so a stale one would undo the export's.
// The rest stays to the byte. The repeats are bounded because std::regex recurses on them.
std::string WithDType(const std::string& config, DType dtype) {
  const std::regex field(R"re(("(torch_)?dtype"\s{0,99}:\s{0,99})"(bfloat16|float(16|32|64))")re");
  return std::regex_replace(config, field, fmt::format(R"($1"{}")", DTypeName(dtype)));
}

// The files of an earlier hf export, which a loader could take for part of a new one.
std::vector<std::string> HfRivals(const Path& folder) {
  std::vector<std::string> globs = {kIndexFile, "model.safetensors", "model-*-of-*.safetensors",
                                    kRankFileGlob};
  std::set<std::string> listed;
  for (const auto& [key, name] : ReadIndex(folder / kIndexFile).value_or(WeightMap())) {
    if (name.ends_with(".safetensors") && listed.insert(name).second) {
      globs.push_back(absl::StrReplaceAll(name, {{"*", "[*]"}, {"?", "[?]"}, {"[", "[[]"}}));
    }
  }
  return globs;
}

Output IndexOf(const ExportPlan& plan) {
  WeightMap weight_map;
  int64_t total_bytes = 0;
  for (const PlannedFile& file : plan.files) {
    for (const HeaderTensor& tensor : file.header.tensors) weight_map[tensor.key] = file.name;
    total_bytes += BytesOf(file.slices);
  }
  return {kIndexFile, EncodeIndex(weight_map, total_bytes), {}};
}

// In the order to publish them.
absl::StatusOr<std::vector<Output>> PlanOutputs(Checkpoint& checkpoint,
                                                const ExportOptions& options,
                                                ExportReport& report) {
  ASSIGN_OR_RETURN(const LayoutOptions layout, LayoutFor(options));
  ASSIGN_OR_RETURN(Selection selection, Select(checkpoint.entries(), options.select));
  ASSIGN_OR_RETURN(const Metadata metadata,
                   TakeMetadata(checkpoint, options.call, selection.files));
  ASSIGN_OR_RETURN(const ExportPlan plan,
                   PlanExport(selection, checkpoint.info().world_size, metadata, layout));
  report.left_out = plan.left_out;
  report.notes = plan.notes;

  std::vector<Output> outputs;
  for (const StoredEntry* file : selection.files) {
    if (options.format != Format::kHf) {
      report.left_out.push_back({file->entry.key, "an attached file"});
    } else if (options.select.dtype && file->entry.key == "config.json") {
      ASSIGN_OR_RETURN(const std::string config, ReadText(checkpoint, options.call, *file));
      outputs.push_back({file->entry.key, WithDType(config, *options.select.dtype), {}});
    } else {
      outputs.push_back({file->entry.key, "", {Slice::Whole(*file)}});
    }
  }
  for (const PlannedFile& file : plan.files) {
    ASSIGN_OR_RETURN(std::string header, EncodeSafetensorsHeader(file.header));
    outputs.push_back({file.name, std::move(header), file.slices});
  }
  if (options.format == Format::kHf && !options.sharded) outputs.push_back(IndexOf(plan));
  return outputs;
}

// It is left to be closed.
absl::StatusOr<std::unique_ptr<OutputFile>> Write(const Output& output, const Path& path,
                                                  PortionReader& reader) {
  ASSIGN_OR_RETURN(std::unique_ptr<OutputFile> file,
                   OutputFile::Create(path, output.bytes(), kPortionBytes));
  RETURN_IF_ERROR(file->Append(AsBytes(output.text)));
  for (const std::vector<Slice>& portion : CutIntoPortions<Slice>(output.slices)) {
    RETURN_IF_ERROR(file->Append(
        BytesOf(portion), [&](MutableBytes part) { return reader.LoadInto(portion, part); }));
  }
  return file;
}

}  // namespace

absl::Status ValidateExportOptions(const ExportOptions& options) {
  const bool has_index = !options.index.empty();
  if (options.format != Format::kHf && (options.max_shard_bytes || has_index || options.sharded)) {
    return InvalidArgument("a shard size, an index and sharded output apply only to format hf");
  }
  if (options.max_shard_bytes && has_index) {
    return InvalidArgument("give a shard size or an index, not both");
  }
  if (options.drop_tied && IsLeftToPython(options.format)) {
    return InvalidArgument("dropping tied keys applies only to formats safetensors and hf");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<StagedOutput>> StageExport(Format format, const Path& path,
                                                          std::vector<std::string> names,
                                                          bool force) {
  switch (format) {
    case Format::kHf:
      return StagedOutput::ForFolder(path, std::move(names), HfRivals(path), force);
    case Format::kDcp:
      return StagedOutput::ForFolder(path, std::move(names),
                                     {".metadata", "__*.metadata", "*.distcp"}, force);
    default:
      return StagedOutput::ForFile(path, force);
  }
}

absl::StatusOr<ExportReport> Export(const Client& client, std::string_view name, const Path& path,
                                    const ExportOptions& options, const Progress& progress) {
  CHECK(!IsLeftToPython(options.format));
  RETURN_IF_ERROR(ValidateExportOptions(options));
  ASSIGN_OR_RETURN(const std::unique_ptr<Checkpoint> checkpoint,
                   client.Open(name, {.call = options.call, .shards = options.sharded}));
  ExportReport report;
  report.checkpoint = checkpoint->info().name;
  ASSIGN_OR_RETURN(std::vector<Output> outputs, PlanOutputs(*checkpoint, options, report));
  if (options.format == Format::kSafetensors) outputs.front().name = path.filename();

  int64_t total_bytes = 0;
  for (const Output& output : outputs) {
    report.files.push_back(output.name);
    total_bytes += BytesOf(output.slices);
  }
  ASSIGN_OR_RETURN(const std::unique_ptr<StagedOutput> staged,
                   StageExport(options.format, path, report.files, options.force));

  PortionReader reader(*checkpoint, options.call, progress, total_bytes);
  std::future<absl::Status> closed;  // Each file is synced while the next is written.
  for (const Output& output : outputs) {
    ASSIGN_OR_RETURN(std::unique_ptr<OutputFile> file,
                     Write(output, staged->PathOf(output.name), reader));
    report.bytes += output.bytes();
    if (closed.valid()) RETURN_IF_ERROR(closed.get());
    closed = std::async(std::launch::async, &OutputFile::Close, std::move(file));
  }
  if (closed.valid()) RETURN_IF_ERROR(closed.get());
  if (auto note = reader.OverflowNote()) report.notes.push_back(*std::move(note));
  RETURN_IF_ERROR(staged->Publish());
  return report;
}

}  // namespace shardkeep::internal

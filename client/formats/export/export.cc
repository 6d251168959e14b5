#include "client/formats/export/export.h"

#include <algorithm>
#include <future>

#include "client/formats/export/output_file.h"
#include "client/formats/export/outputs.h"
#include "client/formats/export/rivals.h"
#include "client/formats/portions.h"
#include "common/status.h"

namespace shardkeep::internal {
namespace {

// It is left to be closed.
absl::StatusOr<std::unique_ptr<OutputFile>> Write(const Output& output, const Path& path,
                                                  PortionReader& reader) {
  ASSIGN_OR_RETURN(std::unique_ptr<OutputFile> file,
                   OutputFile::Create(path, output.bytes(), kPortionBytes, output.executable));
  RETURN_IF_ERROR(file->Append(AsBytes(output.text)));
  for (const std::vector<Slice>& portion : CutIntoPortions<Slice>(output.slices)) {
    RETURN_IF_ERROR(file->Append(
        BytesOf(portion), [&](MutableBytes part) { return reader.LoadInto(portion, part); }));
  }
  return file;
}

absl::Status WriteAll(std::span<const Output> outputs, const StagedOutput& staged,
                      PortionReader& reader) {
  std::future<absl::Status> closed;  // Each file is synced while the next is written.
  for (const Output& output : outputs) {
    ASSIGN_OR_RETURN(std::unique_ptr<OutputFile> file,
                     Write(output, staged.PathOf(output.name), reader));
    if (closed.valid()) RETURN_IF_ERROR(closed.get());
    closed = std::async(std::launch::async, &OutputFile::Close, std::move(file));
  }
  return closed.valid() ? closed.get() : absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<StagedOutput>> Stage(const Outputs& outputs, const Path& path,
                                                    const ExportOptions& options) {
  if (options.format == Format::kSafetensors) return StagedOutput::ForFile(path, options.force);
  ASSIGN_OR_RETURN(
      std::unique_ptr<StagedOutput> staged,
      StagedOutput::ForFolder(path, outputs.report.files, outputs.rivals, options.force));
  for (const std::string& name : outputs.empty_folders) {
    RETURN_IF_ERROR(staged->AddEmptyFolder(name));
  }
  return staged;
}

}  // namespace

absl::Status ValidateExportOptions(const ExportOptions& options) {
  const SelectOptions& select = options.select;
  if (options.format != Format::kHf && options.sets_files()) {
    return InvalidArgument("a shard size, an index and sharded output apply only to format hf");
  }
  if (options.model_only && options.format != Format::kHf) {
    return InvalidArgument("taking only the model applies only to format hf");
  }
  if (options.max_shard_bytes && !options.index.empty()) {
    return InvalidArgument("give a shard size or an index, not both");
  }
  if (options.drop_tied && options.format != Format::kSafetensors &&
      options.format != Format::kHf) {
    return InvalidArgument("dropping tied keys applies only to formats safetensors and hf");
  }
  if (options.format == Format::kFiles &&
      (!select.keys.empty() || !select.strip_prefix.empty() || select.dtype)) {
    return InvalidArgument("format files changes nothing, so it takes no keys, prefix or dtype");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<StagedOutput>> StageExport(Format format, const Path& path,
                                                          std::vector<std::string> names,
                                                          bool force) {
  if (format == Format::kSafetensors || format == Format::kTorch) {
    return StagedOutput::ForFile(path, force);
  }
  std::vector<std::string> rivals;
  if (format == Format::kHf) rivals = RivalsOf(path, "", WeightsName());
  if (format == Format::kDcp) rivals = DcpRivals();
  return StagedOutput::ForFolder(path, std::move(names), std::move(rivals), force);
}

absl::StatusOr<std::optional<ExportReport>> Export(const Client& client, std::string_view name,
                                                   const Path& path, const ExportOptions& options,
                                                   const Progress& progress) {
  RETURN_IF_ERROR(ValidateExportOptions(options));
  if (options.format == Format::kTorch) return std::nullopt;
  ASSIGN_OR_RETURN(const std::unique_ptr<Checkpoint> checkpoint,
                   client.Open(name, {.call = options.call, .shards = options.sharded}));
  ASSIGN_OR_RETURN(std::optional<Outputs> outputs, PlanOutputs(*checkpoint, path, options));
  if (!outputs) return std::nullopt;
  ASSIGN_OR_RETURN(const std::unique_ptr<StagedOutput> staged, Stage(*outputs, path, options));

  int64_t stored_bytes = 0;
  for (const Output& output : outputs->files) stored_bytes += BytesOf(output.slices);
  PortionReader reader(*checkpoint, options.call, progress, stored_bytes);
  RETURN_IF_ERROR(WriteAll(outputs->files, *staged, reader));
  if (auto note = reader.OverflowNote()) outputs->report.notes.push_back(*std::move(note));
  RETURN_IF_ERROR(staged->Publish());
  return std::move(outputs->report);
}

}  // namespace shardkeep::internal

#include "client/web/revisions.h"

#include <algorithm>
#include <charconv>
#include <semaphore>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "client/web/http.h"
#include "common/digest.h"
#include "common/names.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal::web {
namespace {

constexpr size_t kHashDigits = 40;
constexpr size_t kVersionDigits = 12;
// Hub clients refuse a larger file.
constexpr int64_t kMaxServedBytes = 50'000'000'000;
constexpr size_t kMaxRepositoryPartBytes = 96;
constexpr int kPlansAtOnce = 4;

struct Folder {
  std::unique_ptr<Checkpoint> checkpoint;
  Outputs outputs;
  Revision revision;
};

std::string HashOf(std::string_view text) { return Hex(Sha256(text)).substr(0, kHashDigits); }

bool IsHash(std::string_view name) {
  return name.size() == kHashDigits &&
         name.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

std::string IdOfFile(uint64_t content_id, const Output& file) {
  std::string recipe = fmt::format("{} {}:{}", content_id, file.text.size(), file.text);
  for (const Slice& slice : file.slices) {
    const std::string& key = slice.stored->entry.key;
    recipe +=
        fmt::format("{}:{}{}{}", key.size(), key, slice.box.ToString(), DTypeName(slice.dtype));
  }
  return HashOf(recipe);
}

Revision Describe(const CheckpointInfo& info, const Outputs& outputs) {
  Revision revision{.checkpoint = info, .hash = {}, .files = {}, .notes = outputs.report.notes};
  for (const Output& file : outputs.files) {
    if (ValidateFileName(file.name).ok()) {
      revision.files.push_back({file.name, file.bytes(), IdOfFile(info.content_id, file)});
    } else {
      revision.notes.push_back(Quote(file.name) +
                               " is not served: that is no safe name for a file");
    }
  }
  std::ranges::sort(revision.files, {}, &ServedFile::path);
  std::string recipe = std::to_string(info.content_id);
  for (const ServedFile& file : revision.files) {
    recipe += fmt::format(" {}:{}{}", file.path.size(), file.path, file.id);
  }
  revision.hash = fmt::format("{:0{}x}{}", info.version, kVersionDigits, HashOf(recipe));
  revision.hash.resize(kHashDigits);
  return revision;
}

absl::StatusOr<Outputs> PlanServedFiles(Checkpoint& checkpoint, const CallOptions& call) {
  ExportOptions options{.format = Format::kHf, .model_only = true, .call = call};
  const auto plan = [&]() -> absl::StatusOr<Outputs> {
    ASSIGN_OR_RETURN(std::optional<Outputs> outputs, PlanOutputs(checkpoint, {}, options));
    return std::move(outputs).value_or(Outputs());
  };
  ASSIGN_OR_RETURN(Outputs outputs, plan());
  const auto fits = [](const Output& file) { return file.bytes() <= kMaxServedBytes; };
  if (std::ranges::all_of(outputs.files, fits)) return outputs;
  options.max_shard_bytes = LayoutOptions().max_file_bytes;
  return plan();
}

absl::StatusOr<Folder> OpenFolder(const Caller& caller, std::string_view name) {
  // Planning takes several times the memory that a plan keeps, about 1 KiB for each key.
  static std::counting_semaphore<> turns(kPlansAtOnce);
  while (!turns.try_acquire_for(std::chrono::milliseconds(50))) {
    if (!caller.call.keep_going(0)) return absl::CancelledError("cancelled");
  }
  const absl::Cleanup next_turn = [] { turns.release(); };
  Folder folder;
  ASSIGN_OR_RETURN(folder.checkpoint, caller.client.Open(name, {.call = caller.call}));
  ASSIGN_OR_RETURN(folder.outputs, PlanServedFiles(*folder.checkpoint, caller.call));
  folder.revision = Describe(folder.checkpoint->info(), folder.outputs);
  return folder;
}

int64_t MemoryOf(const Revision& revision) {
  size_t bytes = sizeof(revision) + revision.checkpoint.name.size();
  for (const auto& [name, value] : revision.checkpoint.labels) bytes += name.size() + value.size();
  for (const ServedFile& file : revision.files) {
    bytes += sizeof(file) + file.path.size() + file.id.size();
  }
  return static_cast<int64_t>(bytes);
}

absl::Status Gone(std::string_view run, std::string_view hash) {
  return NotFound("{} has no revision {}: that checkpoint was overwritten or deleted", Quote(run),
                  hash);
}

// As huggingface_hub's validate_repo_id has it, for the text on either side of the slash.
bool IsRepositoryPart(std::string_view part) {
  const auto is_word = [](char c) { return absl::ascii_isalnum(c) || c == '_'; };
  return !part.empty() && part.size() <= kMaxRepositoryPartBytes && is_word(part.front()) &&
         is_word(part.back()) && part.find("--") == std::string_view::npos &&
         part.find("..") == std::string_view::npos && !part.ends_with(".git") &&
         std::ranges::all_of(part, [&](char c) { return is_word(c) || c == '-' || c == '.'; });
}

}  // namespace

const ServedFile* Revision::Find(std::string_view path) const {
  const auto found = std::ranges::lower_bound(files, path, {}, &ServedFile::path);
  return found != files.end() && found->path == path ? &*found : nullptr;
}

std::string Revision::Spelling() const {
  const std::string_view name = LeafOf(checkpoint.name);
  return name == "main" || IsHash(name) ? hash : std::string(name);
}

std::string Revision::UrlOf(const ServedFile& file) const {
  return fmt::format("/{}/resolve/{}/{}", PercentEncode(RunOf(checkpoint.name)), hash,
                     PercentEncode(file.path, "/"));
}

absl::StatusOr<std::string> RunOfRepository(const Caller& caller, const std::string& repository) {
  RETURN_IF_ERROR(ValidateRun(repository));
  const std::string project(ProjectOf(repository));
  std::string deeper =
      project + absl::StrReplaceAll(repository.substr(project.size()), {{"__", "/"}});
  if (deeper == repository || !ValidateRun(deeper).ok()) return repository;
  const absl::Status exact = caller.client.Get(repository + "/latest", caller.call).status();
  if (absl::IsNotFound(exact)) return deeper;
  RETURN_IF_ERROR(exact);
  return repository;
}

std::optional<std::string> RepositoryOfRun(std::string_view run) {
  std::string project(ProjectOf(run));
  if (!IsRepositoryPart(project)) return std::nullopt;
  if (project == run) return project;
  const std::string rest(run.substr(project.size() + 1));
  const std::string spelt = absl::StrReplaceAll(rest, {{"/", "__"}});
  const bool reads_back = spelt == rest || absl::StrReplaceAll(spelt, {{"__", "/"}}) == rest;
  if (!reads_back || !IsRepositoryPart(spelt)) return std::nullopt;
  return project + "/" + spelt;
}

absl::StatusOr<std::shared_ptr<const Revision>> Revisions::Find(const Caller& caller,
                                                                const std::string& run,
                                                                const std::string& name) {
  if (name.find('/') != std::string::npos) {
    return NotFound("a revision has no slash; the run a/b/c is the repository a/b__c");
  }
  if (IsHash(name)) return FindByHash(caller, run, name);
  return Find(caller, run + "/" + (name == "main" ? "latest" : name));
}

absl::StatusOr<std::shared_ptr<const Revision>> Revisions::Find(const Caller& caller,
                                                                std::string_view name) {
  const auto key_of = [](const CheckpointInfo& info) {
    return std::tuple(std::string(RunOf(info.name)), info.version, info.content_id);
  };
  ASSIGN_OR_RETURN(const CheckpointInfo info, caller.client.Get(name, caller.call));
  std::shared_ptr<const Revision> revision = folders_.Find(key_of(info));
  if (!revision) {
    // The name may mean another checkpoint by now, which is as good an answer.
    ASSIGN_OR_RETURN(Folder folder, OpenFolder(caller, name));
    revision = std::make_shared<const Revision>(std::move(folder.revision));
    folders_.Insert(key_of(revision->checkpoint), revision, MemoryOf(*revision));
  }
  const std::string& exact = revision->checkpoint.name;
  names_.Insert({std::string(RunOf(exact)), revision->hash},
                std::make_shared<const std::string>(exact), 2 * std::ssize(exact));
  return revision;
}

absl::StatusOr<std::shared_ptr<const Revision>> Revisions::FindByHash(const Caller& caller,
                                                                      const std::string& run,
                                                                      const std::string& hash) {
  std::shared_ptr<const std::string> name = names_.Find({run, hash});
  if (!name) {
    uint64_t version = 0;
    std::from_chars(hash.data(), hash.data() + kVersionDigits, version, 16);
    ASSIGN_OR_RETURN(const std::vector<CheckpointInfo> all, caller.client.List(run, caller.call));
    const auto found = std::ranges::find(all, version, &CheckpointInfo::version);
    if (found == all.end()) return Gone(run, hash);
    name = std::make_shared<const std::string>(found->name);
  }
  auto revision = Find(caller, *name);
  const bool is_gone =
      revision.ok() ? (*revision)->hash != hash : absl::IsNotFound(revision.status());
  if (is_gone) return Gone(run, hash);
  return revision;
}

absl::StatusOr<OpenFile> Revisions::Open(const Caller& caller, const Revision& revision,
                                         const ServedFile& file) {
  const std::string& name = revision.checkpoint.name;
  ASSIGN_OR_RETURN(Folder folder, OpenFolder(caller, name));
  if (folder.revision.hash != revision.hash) return Gone(RunOf(name), revision.hash);
  const auto plan = std::ranges::find(folder.outputs.files, file.path, &Output::name);
  CHECK(plan != folder.outputs.files.end());
  return OpenFile{std::move(folder.checkpoint), std::move(*plan)};
}

}  // namespace shardkeep::internal::web

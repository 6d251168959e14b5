#include "client/web/hub.h"

#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "client/operations/as_json.h"
#include "client/web/file_stream.h"
#include "common/names.h"
#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal::web {
namespace {

// Matches REPOSITORY/VERB/REVISION[/PATH], where the repository has two parts or one.
std::optional<HubRoute> Match(std::span<const std::string> parts, std::string_view verb,
                              HubRoute::Kind kind) {
  for (const size_t at : {2, 1}) {
    if (parts.size() < at + 2 || parts[at] != verb) continue;
    return HubRoute{kind, absl::StrJoin(parts.first(at), "/"), parts[at + 1],
                    absl::StrJoin(parts.subspan(at + 2), "/")};
  }
  return std::nullopt;
}

// A client chooses its exception by `code`.
Response Missing(const char* code, const absl::Status& error) {
  Response response = ErrorResponse(error);
  if (absl::IsNotFound(error)) response.headers.emplace_back("X-Error-Code", code);
  return response;
}

Response MissingEntry(const Revision& revision, const std::string& path) {
  return Missing("EntryNotFound", NotFound("{} has no {}", revision.checkpoint.name, Quote(path)));
}

Response ModelInfo(const HubRoute& route, const Revision& revision) {
  const auto sibling = [](const ServedFile& file) {
    return Json::Object{{"rfilename", file.path}, {"size", file.bytes}, {"blobId", file.id}};
  };
  return JsonResponse(Json::Object{{"id", route.repository},
                                   {"sha", revision.hash},
                                   {"lastModified", TimeJson(revision.checkpoint.commit_time)},
                                   {"private", true},
                                   {"tags", Json::Array()},
                                   {"siblings", Json::ArrayOf(revision.files, sibling)}});
}

Response Tree(const HubRoute& route, const Request& request, const Revision& revision) {
  const std::string asked = absl::AsciiStrToLower(request.Parameter("recursive"));
  const bool is_recursive = asked == "true" || asked == "1";
  const std::string prefix = route.path.empty() ? "" : route.path + "/";
  Json::Array items;
  const auto add = [&](const char* type, const std::string& path, int64_t bytes, const auto& id) {
    if (!is_recursive && path.find('/', prefix.size()) != std::string::npos) return;
    items.emplace_back(Json::Object{{"type", type}, {"path", path}, {"size", bytes}, {"oid", id}});
  };
  std::set<std::string> folders;
  for (const ServedFile& file : revision.files) {
    if (!file.path.starts_with(prefix)) continue;
    for (size_t end = file.path.find('/', prefix.size()); end != std::string::npos;
         end = file.path.find('/', end + 1)) {
      const auto [folder, is_new] = folders.insert(file.path.substr(0, end));
      if (is_new) add("directory", *folder, 0, revision.hash);
    }
    add("file", file.path, file.bytes, file.id);
  }
  if (items.empty() && !prefix.empty()) return MissingEntry(revision, route.path);
  return JsonResponse(std::move(items));
}

absl::StatusOr<Stream> StreamOf(const Caller& caller, const Revision& revision,
                                const ServedFile& file, ByteRange range, const Warn& warn) {
  ASSIGN_OR_RETURN(OpenFile open, Revisions::Open(caller, revision, file));
  const auto stream = std::make_shared<FileStream>(std::move(open.checkpoint), std::move(open.plan),
                                                   range, caller.call);
  return Stream{range.bytes, [stream, warn, path = file.path](MutableBytes out) {
                  absl::StatusOr<size_t> bytes = stream->Read(out);
                  if (!bytes.ok() && !absl::IsCancelled(bytes.status())) {
                    warn(Annotate(bytes.status(), "broke off a download of " + Quote(path)));
                  }
                  return bytes;
                }};
}

Response Download(const HubRoute& route, const Request& request, const Caller& caller,
                  const Revision& revision, const Warn& warn) {
  const ServedFile* file = revision.Find(route.path);
  if (file == nullptr) return MissingEntry(revision, route.path);
  // A client takes the file's identity from a HEAD and its bytes from later GETs. Those go where
  // the HEAD was sent on to, so they cannot reach a checkpoint that has taken the name since.
  if (route.revision != revision.hash) {
    return {.status = 307, .headers = {{"Location", revision.UrlOf(*file)}}};
  }
  const std::string etag = '"' + file->id + '"';
  const std::string held = request.Header("if-range");
  const std::optional<ByteRange> part = held.empty() || held == etag
                                            ? ParseRange(request.Header("range"), file->bytes)
                                            : std::nullopt;
  if (part && part->bytes == 0) {
    Response response = ErrorResponse(416, InvalidArgument("the file has {} bytes", file->bytes));
    response.headers.emplace_back("Content-Range", fmt::format("bytes */{}", file->bytes));
    return response;
  }
  const ByteRange range = part.value_or(ByteRange{0, file->bytes});
  // Whatever it holds, a browser saves it and does not show it.
  Response response{.headers = {{"Content-Type", "application/octet-stream"},
                                {"Content-Disposition", "attachment; filename*=UTF-8''" +
                                                            PercentEncode(LeafOf(file->path))},
                                {"Accept-Ranges", "bytes"},
                                {"ETag", etag}},
                    .stream = Stream{range.bytes}};
  if (part) {
    response.status = 206;
    response.headers.emplace_back(
        "Content-Range",
        fmt::format("bytes {}-{}/{}", range.offset, range.offset + range.bytes - 1, file->bytes));
  }
  if (request.is_head || range.bytes == 0) return response;
  absl::StatusOr<Stream> stream = StreamOf(caller, revision, *file, range, warn);
  if (!stream.ok()) return Missing("RevisionNotFound", stream.status());
  response.stream = *std::move(stream);
  return response;
}

}  // namespace

std::optional<HubRoute> HubRoute::Parse(std::span<const std::string> path) {
  if (path.size() > 2 && path[0] == "api" && path[1] == "models") {
    const std::span<const std::string> rest = path.subspan(2);
    if (rest.size() <= 2) return HubRoute{Kind::kModel, absl::StrJoin(rest, "/"), "main", ""};
    if (auto route = Match(rest, "tree", Kind::kTree)) return route;
    if (auto route = Match(rest, "revision", Kind::kModel)) return route;
  }
  return Match(path, "resolve", Kind::kFile);
}

Response AnswerHub(const HubRoute& route, const Request& request, const Caller& caller,
                   Revisions& revisions, const Warn& warn) {
  const absl::StatusOr<std::string> run = RunOfRepository(caller, route.repository);
  if (!run.ok()) return ErrorResponse(run.status());
  const auto found = revisions.Find(caller, *run, route.revision);
  if (absl::IsNotFound(found.status()) &&
      absl::IsNotFound(caller.client.Get(*run + "/latest", caller.call).status())) {
    return Missing("RepoNotFound", NotFound("the run {} has no checkpoints", Quote(*run)));
  }
  if (!found.ok()) return Missing("RevisionNotFound", found.status());

  const Revision& revision = **found;
  Response response;
  switch (route.kind) {
    case HubRoute::Kind::kModel:
      response = ModelInfo(route, revision);
      break;
    case HubRoute::Kind::kTree:
      response = Tree(route, request, revision);
      break;
    case HubRoute::Kind::kFile:
      response = Download(route, request, caller, revision, warn);
      break;
  }
  response.headers.emplace_back("X-Repo-Commit", revision.hash);
  return response;
}

}  // namespace shardkeep::internal::web

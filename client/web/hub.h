// The routes of Hugging Face's hub that its clients download by.
//
//   /api/models/REPOSITORY[/revision/REVISION]
//   /api/models/REPOSITORY/tree/REVISION[/FOLDER]
//   /REPOSITORY/resolve/REVISION/FILE
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>

#include "client/web/http.h"
#include "client/web/revisions.h"

namespace shardkeep::internal::web {

struct HubRoute {
  enum class Kind : uint8_t { kModel, kTree, kFile };

  Kind kind;
  std::string repository;
  std::string revision;
  // Of the folder or the file.
  std::string path;

  static std::optional<HubRoute> Parse(std::span<const std::string> path);
};

// Told why a download broke off, which its receiver cannot be.
using Warn = std::function<void(const absl::Status&)>;

Response AnswerHub(const HubRoute& route, const Request& request, const Caller& caller,
                   Revisions& revisions, const Warn& warn);

}  // namespace shardkeep::internal::web

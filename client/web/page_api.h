// What the page asks for, under /-/api/. Only the page uses it, so it may change with the page.
#pragma once

#include <string_view>

#include "client/web/http.h"
#include "client/web/revisions.h"

namespace shardkeep::internal::web {

absl::StatusOr<Json> AnswerPage(std::string_view question, const Request& request,
                                const Caller& caller, Revisions& revisions);

}  // namespace shardkeep::internal::web

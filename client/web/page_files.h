// The files of page/, which embed.cmake compiles into the program.
#pragma once

#include <optional>
#include <string_view>

namespace shardkeep::internal::web {

std::optional<std::string_view> PageFile(std::string_view name);

}  // namespace shardkeep::internal::web

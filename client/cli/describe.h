// How the things that several commands show are put into words.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>

#include "absl/time/clock.h"
#include "client/operations/as_json.h"
#include "shardkeep/client.h"

namespace shardkeep::internal::cli {

// Such as "1 rank" or "3 ranks".
std::string Count(int64_t count, std::string_view singular, std::string_view plural = {});

// What follows the sentence that says what a command did, or would have done.
inline std::string_view DryRunNote(bool dry_run) { return dry_run ? " Nothing changed." : ""; }

// Such as "45s", "12m", "5h" or "3d": the largest unit of which there are two, rounded down.
std::string HumanDuration(absl::Duration duration);

// In the local time zone, such as "2026-03-01 14:05:09 (12m ago)".
std::string HumanTime(absl::Time time, absl::Time now = absl::Now());

// Such as "loss=1.9 stage=sft".
std::string HumanLabels(const std::map<std::string, std::string>& labels);

// Such as "best, prod".
std::string HumanTags(const CheckpointInfo& info);

// A printable line for each.
std::string HumanNotes(std::span<const std::string> notes);

// Such as "bfloat16 [4096, 512]" or "value".
std::string HumanType(const Entry& entry);

}  // namespace shardkeep::internal::cli

// Putting users' text, ranks and sizes into messages.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace shardkeep {

// `text` with its control characters, and any bytes that are not UTF-8, escaped. So it can neither
// forge a log line nor drive a terminal.
std::string Printable(std::string_view text);

// At most `max_bytes` of `text`, cut between UTF-8 characters, with "..." in place of the rest.
std::string Shorten(std::string_view text, size_t max_bytes);

// Printable, shortened and in quotes: for naming a key or a bad name in an error.
std::string Quote(std::string_view text);

// Such as "rank 3" or "ranks 0-2, 7". `ranks` ascend. Long lists end in "and 40 more".
std::string DescribeRanks(std::span<const int> ranks);

// Such as "512 B" or "1.5 GiB".
std::string HumanBytes(int64_t bytes);

std::string Hex(std::string_view bytes);
// `digits` are pairs of hex digits.
std::string FromHex(std::string_view digits);

}  // namespace shardkeep

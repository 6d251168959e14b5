#include "client/cli/table.h"

#include <fmt/core.h>

#include <algorithm>

#include "common/status.h"
#include "common/text.h"

namespace shardkeep::internal::cli {
namespace {

// In terminal columns, by how much fmt pads the text. No character is wider than its bytes.
size_t Width(std::string_view text) {
  return 2 * text.size() - fmt::formatted_size("{:{}}", text, text.size());
}

}  // namespace

void Table::Add(std::vector<std::string> cells) {
  CHECK(cells.size() <= columns_.size());
  cells.resize(columns_.size());
  for (std::string& cell : cells) cell = Printable(cell);
  rows_.push_back(std::move(cells));
}

std::string Table::ToString() const {
  std::vector<std::string> headings;
  std::vector<size_t> widths;
  for (const Column& column : columns_) {
    size_t width = 0;
    for (const auto& row : rows_) width = std::max(width, Width(row[widths.size()]));
    headings.push_back(column.heading);
    widths.push_back(width == 0 ? 0 : std::max(width, Width(column.heading)));
  }

  std::string out;
  const auto add_line = [&](const std::vector<std::string>& cells) {
    std::string line;
    for (size_t i = 0; i < cells.size(); ++i) {
      if (widths[i] == 0) continue;
      const std::string padding(widths[i] - Width(cells[i]), ' ');
      line += (columns_[i].align == Align::kRight ? padding + cells[i] : cells[i] + padding) + "  ";
    }
    line.erase(line.find_last_not_of(' ') + 1);
    if (!line.empty()) out += line + "\n";
  };
  add_line(headings);
  for (const auto& row : rows_) add_line(row);
  return out;
}

}  // namespace shardkeep::internal::cli

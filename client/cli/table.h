// Aligned columns of text.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace shardkeep::internal::cli {

// Every cell is made printable, so users' text is safe in one. A column with nothing in it is left
// out, heading and all.
class Table {
 public:
  enum class Align : uint8_t { kLeft, kRight };
  struct Column {
    std::string heading;
    Align align = Align::kLeft;
  };

  explicit Table(std::vector<Column> columns) : columns_(std::move(columns)) {}

  // Missing cells are blank.
  void Add(std::vector<std::string> cells);

  // Empty if there are no rows. There is no line of headings if all are blank.
  std::string ToString() const;

 private:
  std::vector<Column> columns_;
  std::vector<std::vector<std::string>> rows_;
};

inline Table::Column Right(std::string heading) {
  return {std::move(heading), Table::Align::kRight};
}

}  // namespace shardkeep::internal::cli

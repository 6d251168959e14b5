// A set of the slots of one pack.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <map>
#include <string>
#include <utility>

#include "server/base/ids.h"

namespace shardkeep::server {

class SlotSet {
 public:
  // Bit (slot % 8) of byte (slot / 8) is set for each slot.
  explicit SlotSet(std::string bits = {}) : bits_(std::move(bits)) {}
  const std::string& bits() const { return bits_; }

  bool Has(uint32_t slot) const {
    return slot / 8 < bits_.size() && (bits_[slot / 8] >> slot % 8 & 1) != 0;
  }
  void Add(uint32_t slot) {
    if (slot / 8 >= bits_.size()) bits_.resize(slot / 8 + 1);
    bits_[slot / 8] |= static_cast<char>(1 << slot % 8);
  }
  void RemoveAll(const SlotSet& other) {
    for (size_t i = 0; i < std::min(bits_.size(), other.bits_.size()); ++i) {
      bits_[i] &= static_cast<char>(~other.bits_[i]);
    }
    while (bits_.ends_with('\0')) bits_.pop_back();
  }
  void AddAll(const SlotSet& other) {
    bits_.resize(std::max(bits_.size(), other.bits_.size()));
    for (size_t i = 0; i < other.bits_.size(); ++i) bits_[i] |= other.bits_[i];
  }

  bool Overlaps(const SlotSet& other) const {
    for (size_t i = 0; i < std::min(bits_.size(), other.bits_.size()); ++i) {
      if ((bits_[i] & other.bits_[i]) != 0) return true;
    }
    return false;
  }
  bool empty() const { return bits_.empty(); }
  int64_t size() const {
    int64_t count = 0;
    for (const char byte : bits_) count += std::popcount(static_cast<unsigned char>(byte));
    return count;
  }

  friend bool operator==(const SlotSet&, const SlotSet&) = default;

 private:
  std::string bits_;  // Never ends in a zero byte.
};

// By origin.
using PieceSets = std::map<PackId, SlotSet>;

}  // namespace shardkeep::server

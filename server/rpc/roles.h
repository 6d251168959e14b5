// What one server process does: plan and commit, move pieces, or both.
#pragma once

#include "server/base/metrics.h"

namespace shardkeep::server {

class BlobStore;
class CatalogLink;
class CheckedPieces;
class ReadHistory;
class Roster;
class SharedDeltas;
struct Store;

// All of it outlives the calls.
struct Roles {
  Metrics& metrics;
  BlobStore& blobs;
  ReadHistory& read_history;
  CheckedPieces& checked_pieces;
  SharedDeltas& deltas;
  // Both are null on a data server.
  Store* store = nullptr;
  Roster* roster = nullptr;
  // Null on a server that moves no pieces.
  CatalogLink* link = nullptr;
  // Whether a client on this host may be given descriptors.
  bool same_host = false;
  // Whether plans offer the direct channel.
  bool direct = false;
  const Counter* refused_connections = nullptr;
};

}  // namespace shardkeep::server

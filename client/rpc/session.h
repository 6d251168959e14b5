// A stream that lasts from one call of the client to the next.
#pragma once

#include <optional>
#include <string_view>

#include "client/rpc/retrier.h"
#include "client/rpc/stream.h"

namespace shardkeep::internal {

class Session {
 public:
  explicit Session(std::string_view method) : method_(method) {}

  // Retries `use`, with a new stream whenever there is none, on which `begin` runs first. A failure
  // ends the stream, which may have replies outstanding.
  absl::Status Run(CallMonitor& monitor, absl::FunctionRef<absl::Status(Stream&)> begin,
                   absl::FunctionRef<absl::Status(Stream&)> use) {
    return Retrier(monitor).Run([&] {
      absl::Status status;
      if (!stream_) status = begin(stream_.emplace(monitor, Purpose::kControl, method_));
      stream_->ReportTo(&monitor);
      if (status.ok()) status = use(*stream_);
      stream_->ReportTo(nullptr);
      if (!status.ok()) stream_.reset();
      return status;
    });
  }

  void Farewell(const google::protobuf::MessageLite& message) {
    if (stream_) stream_->Farewell(message);
  }

 private:
  const std::string_view method_;
  std::optional<Stream> stream_;
};

}  // namespace shardkeep::internal

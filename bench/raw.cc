// What this machine can do with no Shardkeep in the way. Prints the seconds that one GiB takes.
// Usage: bench-raw disk-write FILE | disk-read FILE | grpc-serve | grpc-pull PORT
#include <fcntl.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <iostream>
#include <thread>

#include "bench/stopwatch.h"
#include "common/limits.h"
#include "common/owned_fd.h"
#include "common/status.h"
#include "transport/byte_buffer.h"
#include "transport/grpc_setup.h"

namespace shardkeep {
namespace {

// As many streams, and as large blocks, as the client uses.
constexpr int kStreams = 4;
constexpr int64_t kShareBytes = kGiB / kStreams;
constexpr int64_t kBlocks = kShareBytes / kPieceBytes;

// Incompressible, and already faulted in.
std::byte* Memory(std::byte* memory = new (std::align_val_t{4096}) std::byte[kGiB]) {
  auto* words = reinterpret_cast<uint64_t*>(memory);
  for (int64_t i = 0, salt = RandomId(); i < kGiB / 8; ++i)
    words[i] = (i ^ salt) * 0x9e3779b97f4a7c15;
  return memory;
}

double OnStreams(const std::function<void(int stream)>& work) {
  return Seconds([&] {
    std::vector<std::jthread> threads(kStreams);
    for (int stream = 0; stream < kStreams; ++stream) threads[stream] = std::jthread(work, stream);
  });
}

// Moves all of `bytes` with read or write.
void Transfer(auto call, const OwnedFd& file, std::byte* memory, int64_t bytes) {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t moved = call(file.number(), memory + done, std::min(kPieceBytes, bytes - done));
    CHECK(moved > 0);
    done += moved;
  }
}

double Disk(const std::string& path, bool writing) {
  std::byte* memory = Memory(AllocateHugePages(kGiB).release());
  return OnStreams([&](int stream) {
    const OwnedFd file(open((path + std::to_string(stream)).c_str(),
                            O_DIRECT | (writing ? O_WRONLY | O_CREAT | O_EXCL : O_RDONLY), 0600));
    if (!writing) return Transfer(read, file, memory + stream * kShareBytes, kShareBytes);
    Transfer(write, file, memory + stream * kShareBytes, kShareBytes);
    CHECK(fdatasync(file.number()) == 0);
  });
}

void Await(grpc::CompletionQueue& queue) {
  void* tag = nullptr;
  bool ok = false;
  CHECK(queue.Next(&tag, &ok) && ok);
}

// Streams borrowed memory to whoever calls, until it is killed.
void GrpcServe() {
  const std::byte* memory = Memory();
  grpc::AsyncGenericService service;
  grpc::ServerBuilder builder;
  int port = 0;
  builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port);
  builder.RegisterAsyncGenericService(&service);
  const std::unique_ptr<grpc::ServerCompletionQueue> arrivals = builder.AddCompletionQueue();
  const std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  std::cout << port << '\n' << std::flush;
  for (std::vector<std::jthread> threads;;) {
    struct Call {
      grpc::CompletionQueue queue;
      grpc::GenericServerContext context;
      grpc::GenericServerAsyncReaderWriter stream{&context};
    };
    auto call = std::make_shared<Call>();
    service.RequestCall(&call->context, &call->stream, &call->queue, arrivals.get(), &port);
    Await(*arrivals);
    threads.emplace_back([call, share = memory + threads.size() % kStreams * kShareBytes] {
      for (int i = 0; i < kBlocks; ++i) {
        call->stream.Write(ToByteBuffer({"", {Bytes(share + i * kPieceBytes, kPieceBytes)}}), &i);
        Await(call->queue);
      }
      call->stream.Finish(grpc::Status::OK, call.get());
      Await(call->queue);
    });
  }
}

// Copies what arrives into place, as any load must. The first of two passes warms up.
double GrpcPull(const std::string& port) {
  std::byte* memory = Memory();
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  std::array<std::shared_ptr<grpc::Channel>, kStreams> channels;
  for (auto& channel : channels) {
    channel =
        CreateCustomChannel("127.0.0.1:" + port, grpc::InsecureChannelCredentials(), arguments);
  }
  const auto pull = [&](int stream) {
    grpc::CompletionQueue queue;
    grpc::ClientContext context;
    const std::string method = "/raw/Pull";
    const auto call = grpc::GenericStub(channels[stream]).PrepareCall(&context, method, &queue);
    call->StartCall(&queue);
    Await(queue);
    grpc::ByteBuffer buffer;
    call->Read(&buffer, &queue);
    for (int i = 0; i < kBlocks; ++i) {
      Await(queue);
      const Inbound frame = TakeInbound(buffer);
      if (i + 1 < kBlocks) call->Read(&buffer, &queue);
      SliceReader(frame.slices)
          .CopyTo({memory + stream * kShareBytes + i * kPieceBytes, kPieceBytes});
    }
    grpc::Status status;
    call->Finish(&status, &queue);
    Await(queue);
  };
  OnStreams(pull);
  return OnStreams(pull);
}

}  // namespace
}  // namespace shardkeep

int main(int argc, char** argv) {
  const std::string mode = argc > 1 ? argv[1] : "";
  const std::string argument = argc > 2 ? argv[2] : "";
  shardkeep::SetUpGrpc();
  if (mode == "grpc-serve") shardkeep::GrpcServe();
  if (mode == "grpc-pull") {
    std::cout << shardkeep::GrpcPull(argument);
  } else if (mode == "disk-write" || mode == "disk-read") {
    std::cout << shardkeep::Disk(argument, mode == "disk-write");
  } else {
    return 2;
  }
}

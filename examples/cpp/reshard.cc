// Saves a matrix, and loads one of its columns. Usage: reshard HOST:PORT RUN/NAME
#include <shardkeep/client.h>

#include <array>
#include <iostream>

namespace {

absl::Status Run(const std::string& address, const std::string& name) {
  using shardkeep::DType;
  const auto client = shardkeep::Client::Create({.address = address});
  if (!client.ok()) return client.status();

  const std::array<float, 6> weight = {1, 2, 3, 4, 5, 6};
  const std::array state = {
      shardkeep::SaveEntry::Tensor("weight", DType::kFloat32, {3, 2}, weight.data())};
  if (const auto saved = client->Save(name, state); !saved.ok()) return saved.status();

  const auto checkpoint = client->Open(name);
  if (!checkpoint.ok()) return checkpoint.status();
  std::array<float, 3> column{};
  const std::array targets = {shardkeep::LoadTarget{.key = "weight",
                                                    .dtype = DType::kFloat32,
                                                    .shape = {3, 2},
                                                    .box = {.offsets = {0, 1}, .sizes = {3, 1}},
                                                    .data = column.data()}};
  if (const auto loaded = (*checkpoint)->Load(targets); !loaded.ok()) return loaded.status();
  for (const float number : column) std::cout << number << '\n';
  return absl::OkStatus();
}

}  // namespace

int main(int argc, char** argv) {
  const absl::Status status = argc == 3
                                  ? Run(argv[1], argv[2])
                                  : absl::InvalidArgumentError("usage: reshard HOST:PORT RUN/NAME");
  if (!status.ok()) std::cerr << status.message() << '\n';
  return status.ok() ? 0 : 1;
}

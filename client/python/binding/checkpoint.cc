// An open checkpoint, its listing, and the targets to load from it.
#include "checkpoint.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "call.h"
#include "client/formats/key_filter.h"
#include "client/formats/original.h"

namespace shardkeep::internal::python {
namespace {

// Borrows tensor memory, which Python keeps alive. Owns the callbacks.
class LoadTargets {
 public:
  void Add(const StoredEntry& stored, Dims offsets, Dims sizes, uintptr_t address, Dims strides) {
    LoadTarget& target = Append(stored, {std::move(offsets), std::move(sizes)});
    target.data = ToPointer(address);
    target.strides_bytes = ToByteStrides(std::move(strides), target.dtype);
  }

  void AddWhole(const StoredEntry& stored, uintptr_t address) {
    Append(stored, Box::Whole(stored.entry.shape)).data = ToPointer(address);
  }

  void AddDelivered(const StoredEntry& stored, Dims offsets, Dims sizes, nb::object deliver,
                    nb::object fetch) {
    delivered_.push_back({targets_.size(), std::move(deliver), std::move(fetch)});
    Append(stored, {std::move(offsets), std::move(sizes)});
  }

  void MarkBlank(size_t first) {
    for (size_t i = first; i < targets_.size(); ++i) targets_[i].is_blank = true;
  }

  size_t size() const { return targets_.size(); }

  // The targets, with their callbacks reporting to `call`.
  std::span<const LoadTarget> Prepare(Call& call) {
    for (const Delivered& it : delivered_) {
      targets_[it.index].deliver = [&](const Box& region, std::span<const std::byte> bytes) {
        return call.CopyRegion(it.deliver, region, bytes.data());
      };
      if (it.fetch.is_none()) continue;
      targets_[it.index].fetch = [&](const Box& region, std::span<std::byte> bytes) {
        return call.CopyRegion(it.fetch, region, bytes.data());
      };
    }
    return targets_;
  }

 private:
  struct Delivered {
    size_t index;
    nb::object deliver;
    nb::object fetch;
  };

  LoadTarget& Append(const StoredEntry& stored, Box box) {
    return targets_.emplace_back(LoadTarget{.key = stored.entry.key,
                                            .dtype = stored.entry.dtype,
                                            .shape = stored.entry.shape,
                                            .box = std::move(box),
                                            .owner = stored.owner});
  }

  std::vector<LoadTarget> targets_;
  std::vector<Delivered> delivered_;
};

void BindStoredEntry(nb::module_& module) {
  using Self = const StoredEntry&;
  nb::class_<StoredEntry>(module, "StoredEntry")
      .def("__init__",
           [](StoredEntry* self, Self like, std::string key, const nb::bytes& nesting, int dtype,
              Dims shape) {
             Entry entry{.key = std::move(key),
                         .dtype = Unwrap(DTypeFromNumber(dtype)),
                         .shape = std::move(shape),
                         .nesting = std::string(nesting.c_str(), nesting.size())};
             new (self) StoredEntry{.entry = std::move(entry), .holder = like.holder};
           })
      .def_prop_ro("key", [](Self self) { return std::string_view(self.entry.key); })
      .def_prop_ro("is_tensor", [](Self self) { return self.entry.kind == EntryKind::kTensor; })
      .def_prop_ro("is_file", [](Self self) { return self.entry.kind == EntryKind::kFile; })
      .def_prop_ro("dtype", [](Self self) { return static_cast<int>(self.entry.dtype); })
      .def_prop_ro("shape", [](Self self) { return ToTuple(self.entry.shape); })
      .def_prop_ro(
          "nesting",
          [](Self self) { return nb::bytes(self.entry.nesting.data(), self.entry.nesting.size()); })
      .def_prop_ro("tied_to", [](Self self) { return std::string_view(self.entry.tied_to); })
      .def_prop_ro("per_rank", [](Self self) { return self.entry.per_rank; })
      .def_prop_ro("from_numpy", [](Self self) { return self.entry.from_numpy; })
      .def_prop_ro("may_differ", [](Self self) { return self.entry.may_differ; })
      .def_ro("owner", &StoredEntry::owner)
      .def_ro("holder", &StoredEntry::holder)
      .def_ro("replicas_differ", &StoredEntry::replicas_differ)
      .def("is_tensor_of", [](Self self, int dtype, const Dims& shape) {
        return self.entry.kind == EntryKind::kTensor &&
               static_cast<int>(self.entry.dtype) == dtype && self.entry.shape == shape;
      });
}

void BindKeyFilter(nb::module_& module) {
  nb::class_<KeyFilter>(module, "KeyFilter")
      .def(nb::new_([](const std::vector<std::string>& globs) { return KeyFilter(globs); }))
      .def("picks", &KeyFilter::Picks)
      .def("unmatched", [](const KeyFilter& self, const std::vector<std::string>& keys) {
        return self.Unmatched(std::vector<std::string_view>(keys.begin(), keys.end()));
      });
}

nb::list ListEntries(OpenCheckpoint& self) {
  nb::list entries;
  for (const StoredEntry& entry : self.get().entries()) {
    if (!IsRecord(entry.entry)) entries.append(nb::cast(entry, nb::rv_policy::copy));
  }
  return entries;
}

int64_t Load(OpenCheckpoint& self, LoadTargets& targets, double timeout) {
  Call call(timeout);
  Checkpoint& checkpoint = self.get();
  const std::span<const LoadTarget> prepared = targets.Prepare(call);
  return call.Run([&] { return checkpoint.Load(prepared, call.options()); }).received_bytes;
}

}  // namespace

Checkpoint& OpenCheckpoint::get() {
  if (!checkpoint_) throw nb::value_error("the checkpoint is closed");
  return *checkpoint_;
}

void OpenCheckpoint::Close() {
  std::unique_ptr<Checkpoint> closing = std::move(checkpoint_);
  const WithoutGil released;
  closing.reset();
}

void BindCheckpoint(nb::module_& module) {
  BindStoredEntry(module);
  BindKeyFilter(module);
  nb::class_<LoadTargets>(module, "LoadTargets")
      .def(nb::init<>())
      .def("__len__", &LoadTargets::size)
      .def("add", &LoadTargets::Add)
      .def("add_whole", &LoadTargets::AddWhole)
      .def("add_delivered", &LoadTargets::AddDelivered, nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg().none())
      .def("mark_blank", &LoadTargets::MarkBlank);
  nb::class_<OpenCheckpoint>(module, "Checkpoint")
      .def("info", [](OpenCheckpoint& self) { return ToPython(self.get().info()); })
      .def("entries", ListEntries)
      .def("has_key_ending",
           [](OpenCheckpoint& self, std::string_view suffix) {
             return std::ranges::any_of(self.get().entries(), [&](const StoredEntry& it) {
               return it.entry.key.ends_with(suffix);
             });
           })
      .def("load", Load)
      .def("close", &OpenCheckpoint::Close);
}

}  // namespace shardkeep::internal::python

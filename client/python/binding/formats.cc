// Import and export, and the parts of them that the formats written in Python share.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/pair.h>

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "call.h"
#include "checkpoint.h"
#include "client/formats/export/export.h"
#include "client/formats/export/model_config.h"
#include "client/formats/import/import.h"
#include "client/formats/input_file.h"
#include "client/formats/portions.h"
#include "common/cast.h"
#include "common/status.h"
#include "module.h"
#include "save_state.h"

namespace shardkeep::internal::python {
namespace {

using namespace nb::literals;  // NOLINT(google-build-using-namespace)

nb::bytes ToBytes(std::string_view text) { return nb::bytes(text.data(), text.size()); }

nb::object ImportFiles(const Client& client, const Survey& survey, std::string_view name,
                       SaveOptions save, std::string add_prefix,
                       const std::vector<SaveState*>& unpickled, double timeout,
                       nb::handle progress) {
  Call call(timeout);
  ImportOptions options{std::move(save), std::move(add_prefix)};
  options.save.call = call.options();
  for (SaveState* state : unpickled) options.unpickled.push_back(state->Prepare(call));
  const ImportReport report =
      call.Run([&] { return Import(client, survey, name, options, call.ProgressTo(progress)); });
  return nb::make_tuple(ToPython(report.checkpoint), report.notes);
}

nb::object ExportFiles(const Client& client, std::string_view name, const Path& path,
                       ExportOptions options, double timeout, nb::handle progress) {
  Call call(timeout);
  options.call = call.options();
  const std::optional<ExportReport> report =
      call.Run([&] { return Export(client, name, path, options, call.ProgressTo(progress)); });
  if (!report) return nb::none();
  nb::dict left_out;
  for (const LeftOut& item : report->left_out) left_out[nb::cast(item.key)] = item.reason;
  return nb::make_tuple(report->checkpoint, report->files, report->bytes, left_out, report->notes);
}

SelectOptions MakeSelectOptions(std::vector<std::string> keys, std::string strip_prefix,
                                const std::optional<std::string>& dtype) {
  SelectOptions options{std::move(keys), std::move(strip_prefix)};
  if (dtype) options.dtype = Unwrap(ParseCastTarget(*dtype));
  return options;
}

ExportOptions MakeExportOptions(const Path& path, const std::optional<std::string>& format,
                                const SelectOptions& select,
                                const std::optional<std::string>& max_shard_size,
                                const std::optional<Path>& index, bool sharded, bool model_only,
                                bool drop_tied, bool force) {
  ExportOptions options{.format = Unwrap(format ? ParseFormat(*format) : FormatForName(path)),
                        .select = select,
                        .index = index.value_or(""),
                        .sharded = sharded,
                        .model_only = model_only,
                        .drop_tied = drop_tied,
                        .force = force};
  if (max_shard_size) options.max_shard_bytes = Unwrap(ParseByteSize(*max_shard_size));
  Unwrap(ValidateExportOptions(options));
  return options;
}

nb::object SelectEntries(const std::vector<StoredEntry>& entries, const SelectOptions& options) {
  const Selection selection = Unwrap(Select(entries, options));
  nb::list selected;
  for (const Selected& item : selection.entries) {
    selected.append(nb::make_tuple(item.stored->entry.key, item.key, static_cast<int>(item.dtype)));
  }
  return nb::make_tuple(selected, selection.notes);
}

nb::object CorrectConfig(const nb::bytes& config, const std::vector<StoredEntry>& entries,
                         const ExportOptions& options) {
  const std::string text(config.c_str(), config.size());
  const bool is_asked = options.select.dtype.has_value();
  const std::string corrected = WithRealDType(text, Unwrap(Select(entries, options.select)).entries,
                                              {.is_only_model = false, .add_if_absent = is_asked});
  std::vector<std::string> notes;
  if (corrected != text && !is_asked) notes.push_back(CorrectionNote(kConfigFile));
  return nb::make_tuple(ToBytes(corrected), notes);
}

std::vector<std::string> Stream(OpenCheckpoint& open,
                                const std::vector<std::pair<const StoredEntry*, int>>& items,
                                nb::handle consume, double timeout, nb::handle progress) {
  struct Part : Slice {
    size_t index;
  };
  std::vector<Part> wholes;
  int64_t total_bytes = 0;
  for (const auto& [stored, dtype] : items) {
    wholes.push_back(
        {{stored, Box::Whole(stored->entry.shape), Unwrap(DTypeFromNumber(dtype))}, wholes.size()});
    total_bytes += wholes.back().bytes();
  }

  Call call(timeout);
  PortionReader reader(open.get(), call.options(), call.ProgressTo(progress), total_bytes);
  for (const std::vector<Part>& portion : CutIntoPortions<Part>(wholes)) {
    const std::vector<Slice> slices(portion.begin(), portion.end());
    Bytes bytes = call.Run([&] { return reader.Load(slices); });
    for (const Part& part : portion) {
      consume(part.index, part.box.offsets, part.box.sizes,
              nb::bytearray(bytes.data(), part.bytes()));
      bytes = bytes.subspan(part.bytes());
    }
  }
  const std::optional<std::string> note = reader.OverflowNote();
  return note ? std::vector{*note} : std::vector<std::string>();
}

// PyTorch has checked that a tensor lies inside its storage, and Python that the storage is in the
// file.
void AddFileShard(SaveState& state, Dims offsets, Dims sizes, const InputFile& file,
                  int64_t offset_bytes, Dims strides) {
  SaveEntry& tensor = state.LastTensor();
  const DType dtype = tensor.entry.dtype;
  tensor.shards.push_back(file.Shard({std::move(offsets), std::move(sizes)}, dtype, offset_bytes,
                                     ToByteStrides(std::move(strides), dtype)));
}

void Unmap(SaveState& state, const InputFile& file, uintptr_t address) {
  for (auto& [entry, shards] : state.entries()) {
    for (SaveShard& shard : shards) {
      const uintptr_t offset_bytes = reinterpret_cast<uintptr_t>(shard.data) - address;
      if (std::cmp_less(offset_bytes, file.size_bytes())) {
        shard = file.Shard(shard.box, entry.dtype, static_cast<int64_t>(offset_bytes),
                           shard.strides_bytes);
      }
    }
  }
}

void BindInput(nb::module_& module) {
  nb::class_<Model>(module, "Model")
      .def_prop_ro("packing", [](const Model& self) { return PackingName(self.packing); })
      .def_prop_ro("is_left_to_python",
                   [](const Model& self) { return IsLeftToPython(self.packing); })
      .def_ro("path", &Model::path)
      .def_ro("weight_files", &Model::weight_files)
      .def_ro("subfolder", &Model::subfolder)
      .def("check_index", [](const Model& self, const std::map<std::string, Path>& file_of) {
        std::vector<std::string> notes;
        Unwrap(CheckAgainstIndex(self, file_of, notes));
        return notes;
      });
  nb::class_<Survey>(module, "Survey")
      .def(nb::new_(
          [](const Path& path, bool as_files) { return Unwrap(SurveyPath(path, as_files)); }))
      .def_prop_ro("format", [](const Survey& self) { return FormatName(self.format); })
      .def_prop_ro("models", [](const Survey& self) { return self.models; })
      .def_prop_ro("attachments", [](const Survey& self) {
        std::map<std::string, int64_t> sizes;
        for (const auto& [name, file] : self.attachments) sizes[name] = file.size_bytes();
        return sizes;
      });
  nb::class_<InputFile>(module, "InputFile")
      .def(nb::new_([](const Path& path) { return Unwrap(InputFile::Open(path)); }))
      .def_prop_ro("path", &InputFile::path)
      .def_prop_ro("size", &InputFile::size_bytes)
      .def("read", [](const InputFile& self, int64_t offset_bytes, int64_t max_bytes) {
        return ToBytes(Unwrap(self.ReadText(offset_bytes, max_bytes)));
      });
  module.def("validate_file_name", [](std::string_view name) { Unwrap(ValidateFileName(name)); });
  module.def("add_file_shard", AddFileShard);
  module.def("unmap", Unmap);
  module.def("import_files", ImportFiles, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
             nb::arg(), nb::arg(), nb::arg().none());
}

// A StagedOutput that Python can drop without waiting for the garbage collector.
struct Staging {
  std::unique_ptr<StagedOutput> output;

  StagedOutput& get() const {
    if (!output) throw nb::value_error("the staging folder is gone");
    return *output;
  }
};

void BindOutput(nb::module_& module) {
  nb::class_<SelectOptions>(module, "SelectOptions")
      .def(nb::new_(&MakeSelectOptions), "keys"_a, "strip_prefix"_a, "dtype"_a.none())
      .def_ro("strip_prefix", &SelectOptions::strip_prefix);
  nb::class_<ExportOptions>(module, "ExportOptions")
      .def(nb::new_(&MakeExportOptions), "path"_a, "format"_a.none(), "select"_a,
           "max_shard_size"_a.none(), "index"_a.none(), "sharded"_a, "model_only"_a, "drop_tied"_a,
           "force"_a)
      .def_prop_ro("format", [](const ExportOptions& self) { return FormatName(self.format); })
      .def_ro("select", &ExportOptions::select);
  nb::class_<Staging>(module, "Staging")
      .def(nb::new_([](const Path& path, std::vector<std::string> names,
                       const ExportOptions& options) {
        return Staging{Unwrap(StageExport(options.format, path, std::move(names), options.force))};
      }))
      .def("path_of",
           [](Staging& self, const std::string& name) { return self.get().PathOf(name); })
      .def("publish",
           [](Staging& self) {
             StagedOutput& output = self.get();
             Call(/*timeout_seconds=*/1).Run([&] { return output.Publish(); });
           })
      .def("close", [](Staging& self) { self.output.reset(); });
  module.def("select", SelectEntries);
  module.def("correct_config", CorrectConfig);
  module.def("stream", Stream, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
  module.def("export_files", ExportFiles, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
             nb::arg().none());
}

}  // namespace

void BindFormats(nb::module_& module) {
  BindInput(module);
  BindOutput(module);
}

}  // namespace shardkeep::internal::python

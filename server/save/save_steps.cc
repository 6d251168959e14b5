#include "server/save/save_steps.h"

#include "common/status.h"
#include "server/base/logging.h"
#include "server/save/build_manifest.h"
#include "server/save/store_layout.h"

namespace shardkeep::server {
namespace {

v1::Checkpoint Describe(const SaveTerms& terms, const SaveHarvest& harvest,
                        const Manifest& manifest) {
  v1::Checkpoint checkpoint;
  checkpoint.set_name(terms.name.full());
  if (terms.step) checkpoint.set_step(*terms.step);
  checkpoint.mutable_labels()->insert(harvest.notes.labels.begin(), harvest.notes.labels.end());
  checkpoint.set_parent(harvest.notes.parent);
  checkpoint.set_original_id(harvest.notes.original_id);
  checkpoint.set_world_size(terms.world_size);
  checkpoint.set_entries(manifest.layout().CountKeys());
  checkpoint.set_logical_bytes(manifest.LogicalBytes());
  int64_t stored_bytes = 0;
  for (const auto& report : harvest.reports) stored_bytes += report->stored_bytes;
  checkpoint.set_stored_bytes(std::min(stored_bytes, manifest.LogicalBytes()));
  return checkpoint;
}

}  // namespace

void SaveNotes::FillFrom(const SaveNotes& other) {
  labels.insert(other.labels.begin(), other.labels.end());
  if (parent.empty()) parent = other.parent;
  if (original_id == 0) original_id = other.original_id;
  fills_gap |= other.fills_gap;
}

absl::StatusOr<std::shared_ptr<const SavePlan>> SaveSteps::Plan(
    const SaveTerms& terms, std::span<const std::shared_ptr<const KnownPlan>> locals) const {
  auto plan = std::make_shared<SavePlan>();
  plan->id = terms.id;
  plan->project = terms.name.project();
  ASSIGN_OR_RETURN(plan->global, plans.Reconcile(plan->project, locals));

  absl::StatusOr<OpenedCheckpoint> base = contents.Open(terms.base.value_or(terms.name.Latest()));
  if (base.ok()) {
    plan->base = static_cast<LeasedManifest&&>(*base);
  } else if (absl::IsDataLoss(base.status())) {
    Log(Level::kError, "saving without reuse", {{"error", base.status()}});
  } else if (terms.base || !absl::IsNotFound(base.status())) {
    return Annotate(base.status(), "its base");
  }
  return plan;
}

absl::StatusOr<SaveSteps::Conclusion> SaveSteps::Conclude(const SaveTerms& terms,
                                                          const SaveHarvest& harvest) const {
  RETURN_IF_ERROR(ValidateLabels(harvest.notes.labels));
  ASSIGN_OR_RETURN(Assembly assembly, BuildManifest(*harvest.plan->global, harvest.reports));
  if (!assembly.manifest) return Conclusion{.more_work = std::move(assembly.more_work)};

  ASSIGN_OR_RETURN(LayoutHome layout,
                   StoreLayout(*harvest.plan, catalog, inspector, contents.blobs()));
  assembly.manifest->SetStoredLayout(std::move(layout.stored));

  PieceSets used = assembly.manifest->Uses();
  v1::CommitRecord commit;
  for (const auto& [origin, slots] : used) {
    v1::PieceSet& use = *commit.add_uses();
    use.set_origin_pack_id(origin.Encode());
    use.set_slots(slots.bits());
  }
  const auto add_if_used = [&](const v1::PackRecord& pack) {
    if (used.erase(*PackId::Decode(pack.pack_id())) > 0) *commit.add_new_packs() = pack;
  };
  for (const auto& report : harvest.reports) std::ranges::for_each(report->new_packs, add_if_used);
  std::ranges::for_each(layout.new_packs, add_if_used);
  std::vector<PackId> reused;
  for (const auto& [origin, slots] : used) reused.push_back(origin);
  RETURN_IF_ERROR(inspector.Glance(reused));

  ASSIGN_OR_RETURN(const LeasedManifest stored,
                   contents.Put(assembly.manifest, harvest.plan->global->encoded_layout));
  *commit.mutable_checkpoint() = Describe(terms, harvest, *assembly.manifest);
  commit.mutable_checkpoint()->set_manifest_id(Number(stored.id));
  commit.mutable_differing_keys()->Assign(assembly.differing_keys.begin(),
                                          assembly.differing_keys.end());
  v1::RequestKey request;
  request.set_id(Number(terms.id));
  request.mutable_request_ids()->Assign(harvest.request_ids.begin(), harvest.request_ids.end());
  absl::StatusOr<v1::Checkpoint> committed =
      checkpoints.Commit(terms.name, std::move(commit), std::move(request), terms.overwrite,
                         harvest.seen_version, harvest.notes.fills_gap);

  if (absl::IsDataLoss(committed.status())) {
    // The next assignments leave the damaged pieces out of what is known, so they are sent.
    Conclusion again;
    for (int rank = 0; rank < terms.world_size; ++rank) {
      again.more_work[rank] = harvest.reports[rank]->shards;
    }
    return again;
  }
  RETURN_IF_ERROR(committed.status());
  metrics.reused_bytes +=
      static_cast<int64_t>(committed->logical_bytes() - committed->stored_bytes());
  return Conclusion{.outcome = {*std::move(committed), std::move(assembly.differing_keys)}};
}

}  // namespace shardkeep::server

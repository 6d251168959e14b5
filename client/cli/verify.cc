#include "client/cli/commands.h"
#include "client/cli/context.h"
#include "client/cli/describe.h"
#include "client/cli/progress_bar.h"
#include "common/status.h"
#include "common/text.h"
#include "shardkeep/admin.h"

namespace shardkeep::internal::cli {
namespace {

Json DamageJson(const Damage& damage) {
  return Json::Object{{"name", damage.name},
                      {"keys", Json::ArrayOf(damage.keys)},
                      {"key_count", damage.key_count},
                      {"problem", damage.problem}};
}

Json ResultJson(const VerifyResult& result) {
  return Json::Object{{"checkpoints", result.checkpoints},
                      {"verified_bytes", result.verified_bytes},
                      {"damage", Json::ArrayOf(result.damage, DamageJson)}};
}

std::string ResultText(const VerifyResult& result) {
  std::string text;
  for (const Damage& damage : result.damage) {
    text += fmt::format("{}: {}\n", Printable(damage.name), Printable(damage.problem));
    for (const std::string& key : damage.keys) text += fmt::format("  {}\n", Printable(key));
    const int64_t more = damage.key_count - std::ssize(damage.keys);
    if (more > 0) text += fmt::format("  and {}\n", Count(more, "more key"));
  }
  return fmt::format(
      "{}Read {} of {}. Found {}.\n", text, HumanBytes(result.verified_bytes),
      Count(result.checkpoints, "checkpoint"),
      result.damage.empty() ? "no damage" : Count(std::ssize(result.damage), "damaged checkpoint"));
}

Outcome Verify(const Arguments& arguments, Context& context) {
  ProgressBar bar;
  const CallOptions call = WithProgress(context.call(), bar.Callback(), /*total_bytes=*/0);
  ASSIGN_OR_RETURN(const VerifyResult result,
                   Admin(context.client()).Verify(arguments.Run("SCOPE"), call));
  bar.Clear();
  context.Print([&] { return ResultJson(result); }, [&] { return ResultText(result); });
  return result.damage.empty() ? ExitCode::kOk : ExitCode::kDamaged;
}

}  // namespace

Command VerifyCommand() {
  return {.name = "verify",
          .summary = "Read every stored byte, and name what is damaged",
          .parameters = {CheckpointParameter("SCOPE", "RUN or RUN/NAME; everything by default",
                                             Arity::kOptional)},
          .examples = {"verify", "verify llama", "verify llama/latest"},
          .run = Verify};
}

}  // namespace shardkeep::internal::cli

#include "common/zstd_frames.h"

#include <zstd.h>

namespace shardkeep {
namespace {

std::optional<size_t> UnlessError(size_t result) {
  return ZSTD_isError(result) != 0 ? std::nullopt : std::optional(result);
}

}  // namespace

std::optional<size_t> Deflate(Bytes bytes, Redundancy redundancy, MutableBytes room) {
  thread_local const std::unique_ptr<ZSTD_CCtx, decltype(&ZSTD_freeCCtx)> context(ZSTD_createCCtx(),
                                                                                  ZSTD_freeCCtx);
  ZSTD_CCtx_reset(context.get(), ZSTD_reset_session_and_parameters);
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_compressionLevel, 1);
  if (redundancy == Redundancy::kFrequencies) {
    ZSTD_CCtx_setParameter(context.get(), ZSTD_c_hashLog, 6);
    ZSTD_CCtx_setParameter(context.get(), ZSTD_c_minMatch, 7);
  }
  return UnlessError(
      ZSTD_compress2(context.get(), room.data(), room.size(), bytes.data(), bytes.size()));
}

std::optional<size_t> Inflate(Bytes frames, MutableBytes room) {
  thread_local const std::unique_ptr<ZSTD_DCtx, decltype(&ZSTD_freeDCtx)> context(ZSTD_createDCtx(),
                                                                                  ZSTD_freeDCtx);
  return UnlessError(
      ZSTD_decompressDCtx(context.get(), room.data(), room.size(), frames.data(), frames.size()));
}

}  // namespace shardkeep

#include "export/shards.h"

#include "export/tile_writer.h"
#include "model/adapter.h"
#include "weights/model_index.h"

namespace shardtune::exporting {
namespace {

std::vector<weights::TensorInfo> infos_of(std::span<const TensorPlan> tensors) {
  std::vector<weights::TensorInfo> infos;
  for (const TensorPlan& tensor : tensors) infos.push_back(tensor.info);
  return infos;
}

}  // namespace

ShardedModel::ShardedModel(const ModelPlan& plan, int64_t shard_bytes) : files(plan.files) {
  const std::vector<weights::ModelFile> cut =
      plan.is_adapter ? std::vector<weights::ModelFile>{{model::kAdapterWeightsFile, infos_of(plan.tensors)}}
                      : weights::cut_into_files(infos_of(plan.tensors), shard_bytes);
  for (size_t first = 0; const weights::ModelFile& file : cut) {
    Shard shard{file.name, std::span(plan.tensors).subspan(first, file.tensors.size()),
                weights::safetensors_header(file.tensors)};
    shard.bytes = std::ssize(shard.header) + bytes_of(shard.tensors);
    first += shard.tensors.size();
    shards.push_back(std::move(shard));
  }
  if (cut.size() > 1) files[weights::kIndexFile] = weights::index_text(cut);
}

weights::SafetensorsFile write_shard(const Shard& shard, File file, TileStream& stream, bool durable) {
  weights::SafetensorsFile out = weights::SafetensorsFile::create(std::move(file), infos_of(shard.tensors));
  // In one piece, although the tiles come in any order.
  out.file().reserve(0, out.file().size() + bytes_of(shard.tensors));
  std::optional<TileWriter> to_disk;
  if (durable) to_disk.emplace(out.file());
  stream.run(shard.tensors, [&](const Tile& tile) {
    const int64_t offset = out.entries().at(shard.tensors[tile.tensor].info.name).offset + tile.first_byte;
    to_disk ? to_disk->write_at(offset, tile.bytes) : out.file().write_at(offset, tile.bytes);
  });
  if (durable) out.file().sync();
  return out;
}

}  // namespace shardtune::exporting

"""The layer files of a pipeline save, as they are stored."""

from dataclasses import dataclass

from weightsmith.errors import WeightsmithError, abridge
from weightsmith.formats.containers.detect import read_weights_file
from weightsmith.formats.deepspeed import saves
from weightsmith.naming.buffers import is_stale_buffer
from weightsmith.tensors.tensor import Tensor


@dataclass(frozen=True)
class Layers:
    shards: dict[tuple[int, str], list[Tensor]]  # by layer and key, one for each rank
    indices: set[int]  # also of layers whose files are empty
    ranks: list[int | None]  # None where the names have no rank in them
    dropped: list[str]
    absent_metadata: list[str]

    def files(self, layer: int) -> list[str]:
        return [saves.name_layer_file(layer, rank) for rank in self.ranks]


def read_layers(save: saves.Save) -> Layers:
    found = save.match(saves.LAYER)
    plain, ranked = ([match for match in found if bool(match["rank"]) == style] for style in (False, True))
    if plain and ranked:
        raise WeightsmithError(
            f"{save.label} mixes the files of two saves, such as {plain[0][0]} and {ranked[0][0]}. Remove one kind."
        )
    first = next((save.load(match[0]) for match in save.match(saves.MODEL_STATES)), {})
    tp = max(saves.read_tp(first, save.label), *(int(match["rank"] or 0) + 1 for match in found))
    metadata = map(saves.name_rank_file, range(saves.read_count(first, "mp_world_size", save.label)))
    present, indices = set(save.names), {int(match["layer"]) for match in found}
    layers = Layers({}, indices, [*range(tp)] if ranked else [None], [], [n for n in metadata if n not in present])
    for layer in sorted(indices):
        names = layers.files(layer)
        if not present.issuperset(names):
            raise save.make_missing_error([name for name in names if name not in present])
        contents = [read_weights_file(save.source(name)) for name in names]
        outlines = [{key: (t.dtype, t.shape) for key, t in content.tensors.items()} for content in contents]
        for name, outline in zip(names, outlines, strict=True):
            if differing := sorted({key for key, _ in outline.items() ^ outlines[0].items()}):
                raise WeightsmithError(
                    f"In {save.label}, {name} and {names[0]} differ in their keys, shapes or dtypes: "
                    f"{abridge(differing)}. Are they from different saves?"
                )
        layers.dropped.extend(f"{key} in layer {layer}" for key in contents[0].ignored)
        for key, tensor in contents[0].tensors.items():
            if is_stale_buffer(key, tensor):
                layers.dropped.append(f"{key} in layer {layer}")
            else:
                layers.shards[layer, key] = [content.tensors[key] for content in contents]
    return layers

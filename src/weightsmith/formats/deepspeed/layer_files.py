"""The layer files of a pipeline save, as they are stored."""

from collections import defaultdict
from dataclasses import dataclass

from weightsmith.errors import WeightsmithError
from weightsmith.formats.containers.contents import Contents, make_damage_error
from weightsmith.formats.containers.detect import read_weights_file
from weightsmith.formats.containers.state_dicts import take_state_dict
from weightsmith.formats.deepspeed import saves
from weightsmith.formats.trainers import check_ranks_alike
from weightsmith.naming.buffers import is_stale_buffer
from weightsmith.tensors.tensor import Tensor


@dataclass(frozen=True)
class Layers:
    shards: dict[tuple[int, str], list[Tensor]]  # by layer and key, one for each rank
    indices: set[int]  # also of layers whose files are empty
    ranks: list[int | None]  # None where the names have no rank in them
    dropped: list[str]
    absent_metadata: list[str]
    is_sequential: bool = False  # each rank has one file for all layers

    def files(self, layer: int) -> list[str]:
        if self.is_sequential:
            return [saves.name_rank_file(rank or 0) for rank in self.ranks]
        return [saves.name_layer_file(layer, rank) for rank in self.ranks]


def read_layers(save: saves.Save) -> Layers:
    first = next((save.load(match[0]) for match in save.match(saves.MODEL_STATES)), {})
    degree = saves.read_count(first, "mp_world_size", save.label)
    if save.is_sequential:
        return _read_rank_files(save, degree)
    found = save.match(saves.LAYER)
    plain, ranked = ([match for match in found if bool(match["rank"]) == style] for style in (False, True))
    if plain and ranked:
        raise WeightsmithError(
            f"{save.label} mixes the files of two saves, such as {plain[0][0]} and {ranked[0][0]}. Remove one kind."
        )
    tp = max(saves.read_tp(first, save.label), *(int(match["rank"] or 0) + 1 for match in found))
    absent = sorted(set(map(saves.name_rank_file, range(degree))) - set(save.names))
    layers = Layers({}, {int(match["layer"]) for match in found}, [*range(tp)] if ranked else [None], [], absent)
    for layer in sorted(layers.indices):
        save.require(layers.files(layer))
        _add_layer(save, layers, layer, [read_weights_file(save.source(name)) for name in layers.files(layer)])
    return layers


def _read_rank_files(save: saves.Save, degree: int) -> Layers:
    tp = max(degree, *(int(match["rank"]) + 1 for match in save.match(saves.MODEL_STATES)))
    layers = Layers({}, set(), [*range(tp)], [], [], is_sequential=True)
    save.require(layers.files(0))
    by_rank = [_split_by_layer(save, name) for name in layers.files(0)]
    layers.indices.update(*by_rank)
    for layer in sorted(layers.indices):
        states = zip(by_rank, layers.files(layer), strict=True)
        _add_layer(save, layers, layer, [take_state_dict(own.get(layer, {}), save.source(n)) for own, n in states])
    return layers


def _split_by_layer(save: saves.Save, name: str) -> dict[int, dict[str, object]]:
    module, states = save.load(name).get("module"), defaultdict[int, dict[str, object]](dict)
    for key, value in module.items() if isinstance(module, dict) else ():
        if not (match := saves.SEQUENTIAL_KEY.fullmatch(str(key))):
            raise make_damage_error(save.source(name), f"{key} lies in no layer")
        states[int(match["layer"])][match["key"]] = value
    return states


def _add_layer(save: saves.Save, layers: Layers, layer: int, contents: list[Contents]) -> None:
    check_ranks_alike(save.label, layers.files(layer), contents)
    layers.dropped.extend(f"{key} in layer {layer}" for key in contents[0].ignored)
    for key, tensor in contents[0].tensors.items():
        if is_stale_buffer(key, tensor):
            layers.dropped.append(f"{key} in layer {layer}")
        else:
            layers.shards[layer, key] = [content.tensors[key] for content in contents]

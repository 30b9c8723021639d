"""The shards of torch's HuggingFaceStorageWriter: safetensors files whose headers say where each piece lies."""

from collections import defaultdict

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import pluralise
from weightsmith.formats.containers.contents import make_damage_error
from weightsmith.formats.containers.detect import read_weights_file
from weightsmith.formats.containers.distributed_tensors import Piece, place_at
from weightsmith.formats.fsdp.pieces import join_pieces
from weightsmith.formats.fsdp.saves import SAFETENSORS_SHARD, Save
from weightsmith.formats.trainers import make_missing_error
from weightsmith.naming.loading import predict_loading
from weightsmith.sidefiles import CONFIG
from weightsmith.storage.source import Source, parse_json

_PLACES = "DCP_SHARDING_INFO"


def read(save: Save) -> Checkpoint:
    found = save.match(SAFETENSORS_SHARD)
    ranks = {int(match["rank"]) for match in found}
    if missing := [f"shard-{rank:05}-model-*" for rank in range(1, max(ranks)) if rank not in ranks]:
        raise make_missing_error(save.label, missing)
    held: dict[str, list[tuple[str, Piece]]] = defaultdict(list)
    for match in found:
        for name, piece in read_pieces(save.source(match[0])).items():
            held[name].append((match[0], piece))
    advice = "Is a file missing, or are the files from different saves?"
    save.weights.tensors = {name: join_pieces(name, None, pieces, save.label, advice) for name, pieces in held.items()}
    model = save.to_checkpoint()
    if predict_loading({}, model.files.config):  # the check of the result will see a tensor that is cut short
        return model
    return model.with_warning(
        f"these shards do not state whole shapes, and no {CONFIG} of a known architecture gives them; "
        f"check that the job had no more than {pluralise(max(ranks), 'rank')}"
    )


def read_pieces(source: Source) -> dict[str, Piece]:
    contents = read_weights_file(source)
    places = parse_json(contents.metadata.get(_PLACES, "{}"), f"{_PLACES} in {source.label}")
    try:
        return {name: place_at(tensor, places[name]["saved_offsets"]) for name, tensor in contents.tensors.items()}
    except (LookupError, TypeError, ValueError):
        raise make_damage_error(source, f"its {_PLACES} does not place every tensor") from None

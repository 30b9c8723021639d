"""One torch file for each rank, with its DTensors, as verl and accelerate save them."""

from collections import defaultdict

from weightsmith import limits
from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.formats.containers.detect import load_torch_file
from weightsmith.formats.containers.distributed_tensors import Distributed, Piece
from weightsmith.formats.containers.state_dicts import take_state_dict
from weightsmith.formats.fsdp.pieces import join_pieces
from weightsmith.formats.fsdp.saves import RANK_FILE, Save
from weightsmith.formats.trainers import make_missing_error
from weightsmith.tensors.boxes import Shape


def read(save: Save) -> Checkpoint:
    files, advice = _list_files(save)
    shapes: dict[str, Shape] = {}
    held: dict[str, list[tuple[str, Piece]]] = defaultdict(list)
    for file in files:
        contents = take_state_dict(load_torch_file(save.source(file)), save.source(file), save.request.part)
        for name, tensor in contents.tensors.items():
            if shapes.setdefault(name, tensor.shape) != tensor.shape:
                raise WeightsmithError(
                    f"In {save.label}, {name} is {list(tensor.shape)} in {file} and {list(shapes[name])} in an earlier "
                    "rank's file. Are they from different saves?"
                )
            held[name] += [(file, p) for p in (tensor.pieces if isinstance(tensor, Distributed) else [Piece(tensor)])]
        limits.TENSORS.check(len(shapes), save.label)
    if flat := [name for name in shapes if name.endswith("_flat_param")]:
        raise WeightsmithError(
            f"{save.label} holds FSDP's flat parameters, which have lost their names and shapes: {abridge(flat)}. "
            "Load it in the trainer, and save it with SHARDED_STATE_DICT or FULL_STATE_DICT."
        )
    save.weights.tensors = {name: join_pieces(name, shapes[name], held[name], save.label, advice) for name in shapes}
    save.weights.leave_out_the_rest(contents, save.request.folder.name)
    return save.to_checkpoint()


def _list_files(save: Save) -> tuple[list[str], str]:
    """List the ranks' files. Also return what to advise if a tensor turns out not to be whole."""
    found, named = save.match(RANK_FILE), RANK_FILE.fullmatch(save.request.entry or "")
    firsts = {match["stem"]: match[0] for match in reversed(found) if not named or match["stem"] == named["stem"]}
    if len(firsts) > 1:
        raise WeightsmithError(f"{save.label} holds the files of several saves: {abridge(firsts.values())}. Name one.")
    found = [match for match in found if match["stem"] in firsts]
    stem, stated, suffix = found[0]["stem"], found[0]["ranks"], found[0][0].rpartition(".")[2]
    count = max(int(stated or 0), *(int(match["rank"]) + 1 for match in found))
    limits.RANKS.check(count, save.label)
    *files, following = (f"{stem}{rank}.{suffix}" for rank in range(count + 1))
    present = {match[0] for match in found}
    if missing := [file for file in files if file not in present]:
        raise make_missing_error(save.label, missing)
    if stated:
        return files, "Are the files from different saves?"
    return files, f"Is {following} missing, or are the files from different saves?"

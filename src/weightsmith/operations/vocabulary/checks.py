"""What must be known about a model before its rows may move."""

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.naming.roles import Roles
from weightsmith.tokenizer.vocabulary import check_ids_are_listed

MOST_HEADS = 2  # more tensors of the vocabulary's size than this are layers that happen to be as wide


def check_rows_can_move(model: Checkpoint, roles: Roles) -> None:
    """Every token must have a known id, and every tensor with a slice per token a known role."""
    check_ids_are_listed(model.files)
    explained = any(value == roles.rows and "vocab" not in key for key, value in model.files.config.items())
    unknown = [n for n, tensor in model.tensors.items() if roles.rows in tensor.shape and n not in roles.token_axes]
    if unknown and not explained and len(unknown) <= MOST_HEADS:
        raise WeightsmithError(
            f"{model.label} has tensors as large as its vocabulary whose role weightsmith does not know, "
            f"so it cannot add or reorder tokens: {abridge(unknown)}."
        )

"""A training run: a folder of checkpoints that are named by their steps."""

import os
import re
from collections.abc import Sequence

from weightsmith.errors import WeightsmithError, abridge
from weightsmith.storage.hub_ids import parse_hub_address, parse_hub_id
from weightsmith.storage.locate import BUCKET_SCHEME, locate

_STEP = r"(?:checkpoint|(?:global_)?step)[-_]?(?P<step>\d{1,18})"
_IN_A_RUN = re.compile(rf"(?P<folder>{_STEP})/.*", re.DOTALL)
_IN_A_LOCATION = re.compile(rf"(?P<before>(.*[/\\+])?){_STEP}(?P<after>([/\\#@]|\.[a-z]).*|)", re.DOTALL)


def list_checkpoints(run: str) -> list[str]:
    """List the locations of a run's checkpoints by step. A `#NAME` at its end goes to each."""
    folder_text, mark, name = (run, "", "") if os.path.exists(run) else run.partition("#")
    folder, entry = locate(folder_text, stream=True)
    matches = [] if entry else filter(None, map(_IN_A_RUN.fullmatch, folder.names))
    steps = {match["folder"]: int(match["step"]) for match in matches}
    if len(set(steps.values())) < len(steps):
        twins = (folder for folder, step in steps.items() if list(steps.values()).count(step) > 1)
        raise WeightsmithError(f"{run} has several checkpoints of one step: {abridge(twins)}. Name those to average.")
    return [_join(folder_text, inner) + mark + name for inner in sorted(steps, key=steps.__getitem__)]


def _join(location: str, folder: str) -> str:
    if os.path.exists(os.path.expanduser(location)):
        return os.path.join(location, folder)
    if not location.startswith(BUCKET_SCHEME) and (hub_id := parse_hub_address(location) or parse_hub_id(location)):
        return str(hub_id._replace(path=hub_id.prefix + folder))
    return f"{location.rstrip('/')}/{folder}"


def read_steps(locations: Sequence[str]) -> list[int] | None:
    """Return each location's step, if they differ in nothing else, and so are checkpoints of one run."""
    matches = [match for match in map(_IN_A_LOCATION.fullmatch, map(os.path.normpath, locations)) if match]
    is_one_run = len(matches) == len(locations) and len({match.group("before", "after") for match in matches}) == 1
    return [int(match["step"]) for match in matches] if is_one_run else None


def is_sorted_as_text(locations: Sequence[str]) -> bool:
    """Tell a list that a shell has sorted, and in which that put 10 before 9."""
    padded = [re.sub(r"\d+", lambda number: number[0].zfill(20), location) for location in locations]
    return list(locations) == sorted(locations) and padded != sorted(padded)

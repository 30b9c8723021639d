"""The journal of a run: what it set out to write, and which files are safely finished."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from weightsmith.engine.destination import Stage
from weightsmith.engine.digest import digest
from weightsmith.engine.options import DEFAULT_SHARD_SIZE, parse_size
from weightsmith.engine.plan import Plan
from weightsmith.engine.tasks import Receipt
from weightsmith.errors import WeightsmithError, abridge, pluralise
from weightsmith.history import list_origins
from weightsmith.notices import notify
from weightsmith.storage.source import InputChangedError
from weightsmith.version import __version__

INTENT, RESULT = "intent.json", "result.json"


def describe_job(plan: Plan) -> dict[str, Any]:
    """Describe all that decides the output's bytes, in parts, so that a later run can say which part changed."""
    options, inputs = plan.options, list_origins(plan.checkpoint.history)
    return {
        "weightsmith's version": __version__,
        "--dtype": str(options.dtype),
        "--quantize": options.quantize and options.quantize.lower(),
        "--max-shard-size": options.max_shard_size or parse_size(DEFAULT_SHARD_SIZE),
        "--device": options.device,
        **{
            f"input {number} ({origin.name})": digest((origin.weights, origin.side_files))
            for number, origin in enumerate(inputs, 1)
        },
        "the operation or its settings": digest(plan.files),
    }


class Journal:
    """Records finished files. Entries are not synced, since losing one only means writing its file again."""

    def __init__(self, stage: Stage, plan: Plan, intent: Mapping[str, Any]) -> None:
        self._stage, self._intent, self._key = stage, intent, digest(intent)
        self._names, self._options = [file.name for file in plan.files], plan.options
        self._earlier = self._read(INTENT)
        self._begun = False
        self._worth_keeping = False

    def read_receipts(self, names: Iterable[str]) -> dict[str, Receipt]:
        """Return the receipts of those files that an earlier run of the same job finished."""
        entries = (self._read(self._name_entry(name)) for name in names) if self._earlier == self._intent else ()
        return {entry["name"]: Receipt(**entry) for entry in entries if entry}

    def begin(self) -> dict[str, Receipt]:
        """Tell the user what was left over, and return the files that need not be written again."""
        stage, options = self._stage, self._options
        finished = {name: r for name, r in self.read_receipts(self._names).items() if self._is_staged(r)}
        share = f"{len(finished):,} of {pluralise(len(self._names), 'file')}"
        if self._earlier and self._earlier != self._intent:
            changed = [key for key, value in self._intent.items() if self._earlier.get(key) != value]
            notify(f"starting afresh, because this differs from the unfinished run: {abridge(changed[:-1] or changed)}")
        elif finished and options.resume:
            notify(f"resuming: {share} are finished")
        elif finished and options.sync:
            notify(f"an unfinished run left {share}, now being written again; to keep them, stop and give --resume")
        elif finished:
            notify(f"an unfinished run left {share}; --resume would have kept them, but --no-sync starts afresh")
        self._begun, self._worth_keeping = True, bool(finished) and options.sync
        if not self._worth_keeping:
            stage.clear()
            stage.write_entry(INTENT, json.dumps(self._intent).encode())
        return finished if options.resume else {}

    def record(self, receipt: Receipt) -> None:
        if self._options.sync:  # or else a power cut could leave a recorded file full of zeros
            self._stage.write_entry(self._name_entry(receipt.name), json.dumps(receipt._asdict()).encode())
            self._worth_keeping |= self._options.resume

    def record_result(self, hashes: Mapping[str, str | None]) -> None:
        """Note that every file is finished, and what it holds."""
        self._stage.write_entry(RESULT, json.dumps(hashes).encode())

    def read_result(self) -> dict[str, str]:
        """Return the hashes of the result that an earlier run finished, if one did."""
        return self._read(RESULT) or {}

    def check_still_ours(self, receipts: Iterable[Receipt]) -> None:
        """Refuse to publish if another run has taken over the stage, or a finished file has been lost."""
        if self._read(INTENT) != self._intent:
            raise WeightsmithError("Another run has taken over the output, so this one published nothing.")
        if lost := [receipt.name for receipt in receipts if not self._is_staged(receipt)]:
            raise WeightsmithError(f"Finished files are gone or cut short: {abridge(lost)}. Nothing was published.")

    def abandon(self, failure: BaseException) -> None:
        """After a failure or a refusal, clear away what nobody is going to resume."""
        if not self._begun:
            holds_result = any(map(self._stage.open_file, self.read_result()))
            if not (self._options.resume or self._earlier == self._intent or holds_result):
                self._stage.clear()
            return
        intent = self._read(INTENT)
        # Were a changed input put back, the files made from the other one would pass for finished.
        if self._worth_keeping and intent == self._intent and not isinstance(failure, InputChangedError):
            notify("the finished files are kept; run again with --resume to continue")
        elif intent in (self._intent, None):  # or else they are another run's by now
            self._stage.clear()

    def _is_staged(self, receipt: Receipt) -> bool:
        return (file := self._stage.open_file(receipt.name)) is not None and file.size == receipt.size

    def _name_entry(self, name: str) -> str:
        return f"{digest((self._key, name))}.json"

    def _read(self, entry: str) -> Any:
        with suppress(ValueError):
            return json.loads(self._stage.read_entry(entry) or "")
        return None

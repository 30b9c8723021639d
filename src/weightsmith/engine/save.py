"""One save, from start to finish."""

import errno
import os
import time
from collections.abc import Callable, Generator, Mapping
from contextlib import closing, suppress
from dataclasses import replace

from weightsmith.checkpoint import Checkpoint
from weightsmith.engine.baseline import check_something_changes
from weightsmith.engine.destination import Destination, Stage
from weightsmith.engine.digest import digest
from weightsmith.engine.hashes import FILE_HASHES, hash_files
from weightsmith.engine.options import SaveOptions
from weightsmith.engine.plan import Plan, make_plan
from weightsmith.engine.publish import Disk
from weightsmith.engine.report import Report, make_report
from weightsmith.engine.resume import Journal, describe_job
from weightsmith.engine.tasks import Count, Receipt, write_file, write_files
from weightsmith.errors import WeightsmithError, format_size
from weightsmith.formats.cards import CARD
from weightsmith.formats.cards.writing import is_merge_without_recipe, write_card
from weightsmith.formats.gguf import is_gguf
from weightsmith.formats.output import CopiedFile, OutputFile
from weightsmith.formats.record import RECORD, build_record
from weightsmith.formats.shards import strip_shard_number
from weightsmith.history import list_origins
from weightsmith.kernels.backend import resolve_device
from weightsmith.notices import notify
from weightsmith.storage.locate import is_in_bucket
from weightsmith.storage.remote import RemoteFile
from weightsmith.storage.source import json_file, memory_file
from weightsmith.tensors.evaluator import Evaluator, Rounding, open_evaluator

Progress = Callable[[int, int], None]  # bytes written so far, and in all


def save(checkpoint: Checkpoint, output: str, options: SaveOptions, progress: Progress | None = None) -> Report:
    started = time.monotonic()
    if not output:
        raise WeightsmithError("The output path is empty. Is a shell variable unset?")
    if options.ray is None:  # on a cluster, the workers' devices count
        options = replace(options, device=resolve_device(options.device))
    plan = make_plan(checkpoint, name := os.path.basename(os.path.normpath(output)), options)
    if is_gguf(name) and os.path.isdir(folder := os.path.dirname(os.path.expanduser(output)) or "."):
        plan = _warn_of_older_gguf(plan, name, os.listdir(folder))
    if plan.is_single_file and len(plan.files) > 1:  # the one to give to llama.cpp
        output = output[: output.rindex(name)] + plan.files[0].name
    sizes, rounding = {file.name: file.size for file in plan.files}, Rounding()
    try:
        destination = _open_destination(output, plan)
        destination.check_apart(list_origins(checkpoint.history))
        if options.dry_run:
            destination.check_replaceable(plan.files)
            destination.check_space(plan.size)
        else:
            sizes, rounding = _sum_receipts(_write(plan, destination, output, progress))
            plan = plan.with_findings()
    except OSError as error:
        raise _explain_os_error(error, plan, output) from error
    return make_report(plan, output, sizes, rounding, time.monotonic() - started)


def _warn_of_older_gguf(plan: Plan, name: str, beside: list[str]) -> Plan:
    planned = {file.name for file in plan.files}
    older = sorted(other for other in beside if strip_shard_number(other) == name and other not in planned)
    text = "files of an older model of this name, split in another way, which stay"
    return replace(plan, checkpoint=plan.checkpoint.with_warning(text, older))


def _open_destination(output: str, plan: Plan) -> Destination:
    if not is_in_bucket(output):
        return Disk(output, plan)
    from weightsmith.engine.bucket import Bucket

    return Bucket(output, plan)


def _write(plan: Plan, destination: Destination, output: str, progress: Progress | None) -> dict[str, Receipt]:
    intent = describe_job(plan)
    with destination.open_stage(digest(intent)) as stage:
        journal = Journal(stage, plan, intent)
        if stage.recover() and (receipts := _take_recovered(plan, destination, output, stage, journal)):
            return receipts
        try:
            destination.check_replaceable(plan.files)
            with open_evaluator(plan.options.threads, memory=plan.options.memory) as evaluator:
                check_something_changes(plan.unencoded, evaluator)
                receipts = journal.begin()
                destination.check_space(sum(file.size for file in plan.files if not stage.open_file(file.name)))
                receipts = _fill(plan, stage, journal, receipts, progress, evaluator)
            for source in plan.sources:
                source.check_unchanged()
            journal.check_still_ours(receipts.values())
        except BaseException as error:
            with suppress(OSError, WeightsmithError):  # the first failure is the one to tell
                journal.abandon(error)
            raise
        _publish(plan, destination, output, stage)
        stage.clear()
    return receipts


def _take_recovered(
    plan: Plan, destination: Destination, output: str, stage: Stage, journal: Journal
) -> dict[str, Receipt]:
    """Return the receipts of a result that a killed run left at the output, if it is what this run would write."""
    planned, hashes = [file.name for file in plan.files], journal.read_result()
    receipts = journal.read_receipts([*planned, CARD, RECORD])
    is_in_place = bool(hashes) and hash_files(hashes, destination.open_file) == hashes
    stage.clear()
    if is_in_place:
        notify("an earlier run was stopped while it moved its result into place; that is now done")
    if not (plan.options.resume and hashes and receipts.keys() >= set(planned)):
        return {}
    if not is_in_place:
        raise WeightsmithError(
            f"An earlier run of this job was stopped as it finished {output}, and other files have been put there "
            "since. Choose another output path, or run again with `overwrite=True` to replace them."
        )
    return receipts


def _publish(plan: Plan, destination: Destination, output: str, stage: Stage) -> None:
    """Move the finished files into place. If that fails they stay where they are."""
    try:
        destination.check_replaceable(plan.files)  # something may have been put there meanwhile
        stage.publish()
    except (OSError, WeightsmithError) as error:
        problem = _describe_os_error(error, output) if isinstance(error, OSError) else error
        again = ", or put this right and run again with `resume=True`" if plan.options.sync else " before running again"
        raise WeightsmithError(
            f"{problem}\nThe finished result is kept in {stage.location}. Take it from there{again}."
        ) from error


def _fill(
    plan: Plan,
    stage: Stage,
    journal: Journal,
    finished: Mapping[str, Receipt],
    progress: Progress | None,
    evaluator: Evaluator,
) -> dict[str, Receipt]:
    """Write the files that are not finished, and return the receipts of all files in the plan's order."""
    receipts, total = dict(finished), plan.size
    written = sum(receipt.size for receipt in finished.values())

    def count(size: int) -> None:
        nonlocal written
        written += size
        if progress:
            progress(min(written, total), total)

    files = [file for file in plan.files if file.name not in finished]
    with closing(_run(files, plan, stage, count, evaluator)) as results:
        for receipt in results:
            journal.record(receipt)
            receipts[receipt.name] = receipt
    receipts = {file.name: receipts[file.name] for file in plan.files}
    if card := _build_card(plan):  # not among the planned files, so that how a job is resumed does not matter
        receipts[CARD] = write_file(card, stage, count, evaluator)
        journal.record(receipts[CARD])
    hashes = hash_files(receipts, stage.open_file)
    if not plan.is_single_file:
        record = _build_record(plan.with_findings(evaluator), receipts, hashes, evaluator)
        receipts[RECORD] = write_file(record, stage, count, evaluator)
        journal.record(receipts[RECORD])
    journal.record_result(hashes)
    return receipts


def _run(
    files: list[OutputFile], plan: Plan, stage: Stage, count: Count, evaluator: Evaluator
) -> Generator[Receipt, None, None]:
    if plan.options.ray is None:
        # Each file that is downloaded for or uploaded has connections and buffers of its own, and fills the link.
        is_local = stage.scratch and not any(isinstance(source, RemoteFile) for source in plan.sources)
        at_once = evaluator.workers.budget.files if evaluator.workers and is_local else 1
        return write_files(files, stage, count, replace(evaluator, device=plan.options.device), at_once)
    from weightsmith.engine.cluster import write_on_cluster

    return write_on_cluster(files, plan, stage, count)


def _build_card(plan: Plan) -> OutputFile | None:
    result, options = plan.checkpoint, plan.options
    if plan.is_single_file or not options.model_card or CARD in result.files or is_merge_without_recipe(result):
        return None
    card = write_card(result, plan.credits, bool(options.quantize), options.command)
    return CopiedFile(CARD, memory_file(CARD, card.encode()))


def _build_record(
    plan: Plan, receipts: Mapping[str, Receipt], hashes: Mapping[str, str | None], evaluator: Evaluator
) -> OutputFile:
    report = make_report(plan, "", *_sum_receipts(receipts), 0)
    tensors = {"computed": report.computed, "copied": report.copied, "retained": report.retained}
    record = build_record(plan.checkpoint, plan.ledger, evaluator)
    record |= {"tensors": tensors, "files": list(receipts), FILE_HASHES: hashes}
    return CopiedFile(RECORD, json_file(RECORD, record))


def _sum_receipts(receipts: Mapping[str, Receipt]) -> tuple[dict[str, int], Rounding]:
    rounding = Rounding()
    for receipt in receipts.values():
        rounding.add(Rounding(receipt.update, receipt.error, receipt.moved, receipt.magnitude))
    return {name: receipt.size for name, receipt in receipts.items()}, rounding


def _explain_os_error(error: OSError, plan: Plan, output: str) -> WeightsmithError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return WeightsmithError(
            f"The disk filled up while writing {output}, which needs {format_size(plan.size)}. "
            "The unfinished files were removed."
        )
    return WeightsmithError(_describe_os_error(error, output))


def _describe_os_error(error: OSError, output: str) -> str:
    where = f" ({error.filename})" if error.filename else ""
    return f"Cannot write {output}: {error.strerror or error}{where}."

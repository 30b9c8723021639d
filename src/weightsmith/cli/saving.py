"""The options that all writing commands share, defined once."""

import functools
import inspect
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

from weightsmith.cli.retelling import retell_command
from weightsmith.cli.summary import say_warnings, show_summary
from weightsmith.cli.terminal import say, show_json, show_progress
from weightsmith.notices import LOGGER

if TYPE_CHECKING:
    from weightsmith.api.model import Model

_OUTPUT_HELP = "A folder, or one file if it ends in .safetensors or .gguf; also in s3://."
Output = Annotated[str, Option("--output", "-o", metavar="OUT", help=_OUTPUT_HELP)]
Threads = Annotated[int | None, Option(metavar="N", help="By default one per core.")]
Memory = Annotated[str | None, Option(metavar="SIZE", help="The memory to stay within, such as 300MB or 4GB.")]
Device = Annotated[str, Option(metavar="NAME", help="cpu, cuda, cuda:N, or gpu for CUDA if present.")]
Stream = Annotated[bool, Option("--stream", help="Read Hub models by range instead of downloading them.")]
Config = Annotated[str | None, Option(metavar="MODEL", help="Supplies the config of a checkpoint that has none.")]


@dataclass
class Saver:
    dtype: Annotated[
        str | None,
        Option(metavar="NAME", help="bfloat16, float16, float32 or float64. By default each tensor keeps its own."),
    ] = None
    quantize: Annotated[
        str | None, Option(metavar="TYPE", help="fp8, fp8-block or keep; for GGUF Q4_K_M, Q8_0 and so on.")
    ] = None
    imatrix: Annotated[str | None, Option(metavar="FILE", help="An importance matrix from llama-imatrix.")] = None
    max_shard_size: Annotated[
        str, Option(metavar="SIZE", help="The most to put in one weights file. GGUF is split only if this is given.")
    ] = "5GB"
    config: Config = None
    write_model_card: Annotated[bool, Option(help="Save a README.md for the Hub.")] = True
    dry_run: Annotated[bool, Option("--dry-run", help="Check and plan, but write nothing.")] = False
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a model at OUT once the new one is whole.")] = False
    threads: Threads = None
    memory: Memory = None
    no_sync: Annotated[bool, Option("--no-sync", help="Do not wait for the data to reach the disk.")] = False
    device: Device = "cpu"
    resume: Annotated[bool, Option("--resume", help="Keep the files that an unfinished run left.")] = False
    ray: Annotated[str | None, Option(metavar="ADDRESS|local", help="Do the work on a Ray cluster.")] = None
    stream: Stream = False
    json: Annotated[bool, Option("--json", help="Print the summary as JSON.")] = False
    quiet: Annotated[bool, Option("--quiet", "-q", help="Print only warnings and errors.")] = False
    verbose: Annotated[
        bool, Option("--verbose", "-v", envvar="WEIGHTSMITH_VERBOSE", help="Print routine notes too.")
    ] = False
    context: Any = None  # the command line that it came from, which is no option

    def save(self, model: "Model", output: str) -> None:
        with show_progress("Writing", self.quiet or self.dry_run) as progress:
            report = model.save(
                output,
                dtype=self.dtype,
                quantize=self.quantize,
                imatrix=self.imatrix,
                max_shard_size=self.max_shard_size,
                dry_run=self.dry_run,
                overwrite=self.overwrite,
                threads=self.threads,
                memory=self.memory,
                sync=not self.no_sync,
                device=self.device,
                resume=self.resume,
                ray=self.ray,
                progress=progress,
                model_card=self.write_model_card,
                command=retell_command(self.context, output),
            )
        if self.json:
            show_json(report.to_dict())
        if self.json or self.quiet:
            say_warnings(report)
        else:
            show_summary(report, self.verbose, self.quantize)


class _NoticePrinter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"note: {record.getMessage()}")


@contextmanager
def _print_notices() -> Iterator[None]:
    LOGGER.addHandler(printer := _NoticePrinter())
    try:
        yield
    finally:
        LOGGER.removeHandler(printer)


def add_save_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's first parameter, a `Saver`, with the options that make one."""
    _, *specific = inspect.signature(command).parameters.values()
    own = {"context", *(parameter.name for parameter in specific)}  # `convert` has a --config of its own
    shared = {name: parameter for name, parameter in inspect.signature(Saver).parameters.items() if name not in own}

    @functools.wraps(command)
    def with_options(context: Context, **arguments: Any) -> None:
        from weightsmith.engine.options import DEFAULT_SHARD_SIZE
        from weightsmith.formats.registry import lending_config
        from weightsmith.storage.locate import streaming

        saver = Saver(**{name: arguments.pop(name) for name in shared}, context=context)
        if (source := context.get_parameter_source("max_shard_size")) and source.name == "DEFAULT":
            saver.max_shard_size = DEFAULT_SHARD_SIZE
        if saver.quiet:
            os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
        streams = saver.stream or saver.dry_run or saver.ray is not None
        with _print_notices(), streaming(streams), lending_config(saver.config):
            command(saver, **arguments)

    context = inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=Context)
    parameters = [one.replace(kind=one.KEYWORD_ONLY) for one in (context, *specific, *shared.values())]
    with_options.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_options.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_options

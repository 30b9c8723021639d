"""mergekit lives in an environment of its own, so it is run by its path."""

import json
from pathlib import Path

from benchmarks.harness import Bench, Job


def recipe_file(bench: Bench, name: str, recipe: dict):
    path = bench.folder / f"{name}.yml"
    path.write_text(json.dumps(recipe, default=str))  # JSON is YAML
    return path


def mergekit_jobs(bench: Bench, recipe, once: bool = False) -> list[Job]:
    command = [bench.mergekit, recipe, bench.out, "--no-write-model-card"]
    return [Job("mergekit-yaml", command, "peer", once)] if bench.mergekit else []


def find_tool(bench: Bench, name: str) -> Path | None:
    """Find one of the commands that lie beside mergekit-yaml."""
    return Path(bench.mergekit).with_name(f"mergekit-{name}") if bench.mergekit else None

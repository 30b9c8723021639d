"""One job with many output files, for the tests of where and how it runs."""

import weightsmith as ws
from support.cli import succeeds
from support.models import read_files


def job(place=""):
    inputs = f"{place}subject", "--chat", f"{place}chat", "--base", f"{place}base"
    return "chat-vector", *inputs, "--max-shard-size", "100kB"


def spell_job(place=""):
    """As the model card shows it."""
    return " ".join(["weightsmith", *job(place), "-o OUT"])


def save(output, progress, place="", **options):
    """The same job from Python."""
    model = ws.chat_vector(f"{place}subject", chat=f"{place}chat", base=f"{place}base")
    return model.save(output, max_shard_size="100kB", progress=progress, command=spell_job(place), **options)


def interrupted_at(share):
    def progress(done, total):
        if done > share * total:
            raise KeyboardInterrupt

    return progress


def plain_result(*options):
    """The files of an uninterrupted run on this machine."""
    succeeds(*job(), *options, "-o", "plain", "--overwrite")
    return read_files("plain")


def without_record(files):
    """Leave out the record and the card, which tell where the inputs lay and how the job was started."""
    return {name: data for name, data in files.items() if name not in ("weightsmith.json", "README.md")}

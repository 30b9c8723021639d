"""Coverage-guided fuzzing of the readers of safetensors, pickles, FSDP saves and GGUF. Needs `pip install atheris`.

usage: python scripts/fuzz.py CORPUS_FOLDER [libFuzzer options, such as -max_total_time=600]
Keep what it finds as a case in tests/formats/test_mutations.py.
"""

import sys
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

with atheris.instrument_imports(include=["weightsmith"]):
    from support.fuzzing import read_everything, samples

    seeds = samples()
    for data in seeds.values():  # some readers are imported on first use
        read_everything(data)

corpus = Path(sys.argv[1])
if not corpus.exists():
    corpus.mkdir(parents=True)
    for name, data in seeds.items():
        (corpus / name).write_bytes(data)

atheris.Setup([*sys.argv, "-timeout=10", "-malloc_limit_mb=256"], read_everything)
atheris.Fuzz()

"""Write the low-pass filters of WaveFT's wavelet families, as the installed PEFT defines them.

python scripts/generate_wavelets.py
"""

import json
from pathlib import Path

from peft.tuners.waveft.constants import WAVELET_REDUCTIONS
from peft.tuners.waveft.wavelet import Wavelet, wavelist

TABLE = Path(__file__).parents[1] / "src/weightsmith/operations/adapters/peft/tuners/wavelets.json"

filters = {name: list(Wavelet(name).rec_lo) for name in wavelist()}
# PEFT can run a family only if it pads by what the filter takes away. The first is its default.
usable = {name: low for name, low in filters.items() if WAVELET_REDUCTIONS.get(name) == (len(low) - 2,) * 2}
lines = (f"{json.dumps(name)}: {json.dumps(low)}" for name, low in usable.items())
TABLE.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")

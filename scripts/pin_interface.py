"""Pin the interface as it is now in tests/interface.json. Run it at a release; it refuses to lose a pin.

usage: python scripts/pin_interface.py
"""

import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
os.environ["HF_HUB_OFFLINE"] = "1"

from support.interface import INTERFACE, describe_declarations, describe_results, find_interface_breaks
from support.models import read_json
from support.pins import write_pins

with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    interface = describe_declarations() | describe_results()
    os.chdir(INTERFACE.parent)
if breaks := find_interface_breaks(read_json(INTERFACE), interface):
    sys.exit("\n".join(breaks))
write_pins(INTERFACE, interface)

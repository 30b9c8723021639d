"""Run the README's examples in the working folder, with whichever `weightsmith` is on PATH.

An example is a block marked `bash`; blocks marked `sh` install or test, and are left alone.
"""

import re
import subprocess
import sys
from pathlib import Path

import weightsmith as ws

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support import SMOL_BASE, SMOL_CHAT, is_served

if not is_served(SMOL_CHAT):  # by a mirror; a local path wins over a Hub id
    print(f"This Hub does not serve {SMOL_CHAT}, so a scaled copy of the base stands in for it.")
    (1.05 * ws.open(SMOL_BASE)).save(SMOL_CHAT)

readme = (Path(__file__).parent.parent / "README.md").read_text(encoding="utf-8")
examples = re.findall(r"^```bash\n(.*?)^```", readme, re.MULTILINE | re.DOTALL)
programs = re.findall(r"^```python\n(.*?)^```", readme, re.MULTILINE | re.DOTALL)
assert examples and programs
# diff ends with status 1 when the models differ, as they do here.
differs = 'weightsmith() { command weightsmith "$@" || [ "$1 $?" = "diff 1" ]; }'
subprocess.run(["bash", "-euc", "\n".join([differs, *examples])], check=True)
for program in programs:
    subprocess.run(["python", "-c", program], check=True)

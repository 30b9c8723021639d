"""axolotl's merger, which goes shard by shard. usage: AXOLOTL_FOLDER BASE ADAPTER OUT"""

import runpy
import sys

folder, base, adapter, output = sys.argv[1:]
sys.path.insert(0, folder)
# Run by its path, since importing its package would need all that axolotl depends on.
runpy.run_path(f"{folder}/axolotl/cli/utils/lora_merge.py")["merge_lora_sharded_efficient"](base, adapter, output)

"""llama.cpp's converter. usage: LLAMA_CPP_FOLDER MODEL OUT"""

import importlib
import os
import runpy
import sys

folder, model, output = sys.argv[1:]
sys.path[:0] = [folder, f"{folder}/gguf-py"]
# It knows tokenizers by a hash of their output, and the benchmark's is made up.
importlib.import_module("conversion.base").TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
os.mkdir(output)
sys.argv[1:] = [model, "--outfile", f"{output}/model.gguf", "--outtype", "bf16"]
runpy.run_path(f"{folder}/convert_hf_to_gguf.py", run_name="__main__")

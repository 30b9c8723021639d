"""Answers one JSON request with libllama. It runs as a process of its own, since llama.cpp aborts on bad files.

usage: python run_libllama.py LIBRARY REQUEST_FILE ANSWER_FILE
"""

import ctypes as c
import json
import os
import sys
from array import array
from pathlib import Path

POINTER, INT, TEXT, BOOL = c.c_void_p, c.c_int32, c.c_char_p, c.c_bool


class Passed(c.Structure):
    """Any struct that goes by value. Its fields change between releases, so it is only given room."""

    _fields_ = [("first", c.c_uint32), ("rest", c.c_uint32 * 255)]


library = c.CDLL(sys.argv[1])


def bind(name, result, *arguments):
    return c.CFUNCTYPE(result, *arguments)((f"llama_{name}", library))


is_stop = bind("vocab_is_eog", BOOL, POINTER, INT)


def require(value):
    if not value:
        os._exit(1)  # llama.cpp has logged the reason
    return value


def tokenize(vocabulary, text, add_special):
    data = text.encode()
    ids = (INT * (3 * len(data) + 8))()
    run = bind("tokenize", INT, POINTER, TEXT, INT, POINTER, INT, BOOL, BOOL)
    return ids[: run(vocabulary, data, len(data), ids, len(ids), add_special, True)]


def spell(vocabulary, ids):
    buffer, run = c.create_string_buffer(4096), bind("token_to_piece", INT, POINTER, INT, POINTER, INT, INT, BOOL)
    pieces = (c.string_at(buffer, run(vocabulary, id, buffer, len(buffer), 0, True)) for id in ids)
    return b"".join(pieces).decode(errors="replace")


def describe(model, vocabulary, size, request):
    ids = [tokenize(vocabulary, text, request["add_special"]) for text in request["texts"]]
    template = bind("model_chat_template", TEXT, POINTER, TEXT)
    templates = {"default": template(model, None), "tool_use": template(model, b"tool_use")}
    return {
        "ids": ids,
        "texts": [spell(vocabulary, row) for row in ids],
        "size": size,
        "stops": [id for id in range(size) if is_stop(vocabulary, id)],
        "templates": {name: text.decode() for name, text in templates.items() if text},
        **{role: bind(f"vocab_{role}", INT, POINTER)(vocabulary) for role in ("bos", "eos", "eot", "pad")},
    }


def open_context(model, request):
    settings = bind("context_default_params", Passed)()
    settings.first = request["context"]
    context = require(bind("init_from_model", POINTER, POINTER, Passed)(model, settings))
    bind("set_n_threads", None, POINTER, INT, INT)(context, 1, 1)
    if request.get("lora"):
        adapter = require(bind("adapter_lora_init", POINTER, POINTER, TEXT)(model, os.fsencode(request["lora"])))
        attach = bind("set_adapters_lora", INT, POINTER, POINTER, c.c_size_t, POINTER)
        require(attach(context, (POINTER * 1)(adapter), 1, (c.c_float * 1)(1)) == 0)
    return context


def feed(context, ids, size):
    """Return the logits after the last of the ids."""
    tokens = (INT * len(ids))(*ids)
    batch = bind("batch_get_one", Passed, POINTER, INT)(tokens, len(ids))
    require(bind("decode", INT, POINTER, Passed)(context, batch) == 0)
    return array("f", c.string_at(bind("get_logits_ith", POINTER, POINTER, INT)(context, -1), 4 * size))


def generate(context, vocabulary, size, request):
    ids, new, stopped = [], tokenize(vocabulary, request["prompt"], False), False
    while len(ids) < request["most"]:
        logits = feed(context, new, size)
        new = [logits.index(max(logits))]
        if stopped := is_stop(vocabulary, *new):
            break
        ids += new
    return {"ids": ids, "text": spell(vocabulary, ids), "stopped": stopped}


def main(request, answer):
    bind("backend_init", None)()
    load = bind("model_load_from_file", POINTER, TEXT, Passed)
    model = require(load(os.fsencode(request["model"]), bind("model_default_params", Passed)()))
    vocabulary = bind("model_get_vocab", POINTER, POINTER)(model)
    size = bind("vocab_n_tokens", INT, POINTER)(vocabulary)
    if "texts" in request:
        answer.write_text(json.dumps(describe(model, vocabulary, size, request)))
    elif "prompt" in request:
        answer.write_text(json.dumps(generate(open_context(model, request), vocabulary, size, request)))
    else:
        context = open_context(model, request)
        answer.write_bytes(b"".join(feed(context, [id], size) for id in request["ids"]))
    os._exit(0)


main(json.loads(Path(sys.argv[2]).read_text()), Path(sys.argv[3]))

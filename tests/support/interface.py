"""What a program can rely on, as nested mappings in which an addition is a new key."""

import inspect
from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints

import typer

import weightsmith as ws
from support.awkward import CHAT, CHAT_TOKENS, draw, write_adapter, write_fp8, write_model
from support.cli import cli
from support.merging import recipe_of, write_recipe
from support.models import NORM, QUERY, WORDS, edit_json
from support.pins import find_breaks
from weightsmith.cli import legacy
from weightsmith.cli.app import build_app

INTERFACE = Path(__file__).parent.parent / "interface.json"

_OPERATORS = ("add", "radd", "sub", "neg", "mul", "rmul", "truediv", "getitem", "iter", "len", "contains")
_TENSOR_MEMBERS = ("dtype", "shape", "size", "nbytes", "read")  # the others serve the lazy graph
_KEYED_BY_DATA = ("files", "dtypes", "tensors", "distances", "inputs", "config")
_INSPECTED = ("merged", "other", "lora", "delta", "broken")
RUNS = {
    "chat-vector": ["chat-vector base --chat chat --base base -o out"],
    "calc": ["calc x-y x=chat y=base -o out"],
    "merge-adapter": ["merge-adapter lora -o out"],
    "resize-vocab": ["resize-vocab base --add-token <new> -o out"],
    "convert": ["convert base --to deepspeed -o out"],
    "merge": ["merge recipe.yml -o out"],
    "extract-adapter": ["extract-adapter chat --base base --rank 2 -o out"],
    "delta make": ["delta make base chat -o out"],
    "delta apply": ["delta apply base delta -o out"],
    "inspect": [f"inspect {model}" for model in _INSPECTED],
    "diff": ["diff chat other"],
    "verify": ["verify merged --base chat --adapter lora", "verify other"],
}


def list_functions():
    exported = {name: getattr(ws, name) for name in ws.__all__} | {"Model.save": ws.Model.save}
    return {name: value for name, value in exported.items() if inspect.isfunction(value)}


def describe_parameters(function):
    described = {}
    for place, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        own = {"kind": parameter.kind.description}
        if parameter.kind <= parameter.VAR_POSITIONAL:
            own["place"] = place
        if parameter.default is not parameter.empty:
            own["default"] = repr(parameter.default)
        described[name] = own | {"required": parameter.default is parameter.empty and not variadic}
    return described


def list_commands(command=None, words=()):
    """The program itself, its groups and its commands, by their words."""
    command = command or typer.main.get_command(build_app())
    found = {" ".join(words): command}
    for name, inner in getattr(command, "commands", {}).items():
        found |= list_commands(inner, (*words, name))
    return found


def list_types(annotation):
    """The types or the choices that a flag's value can have."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    if parts := get_args(annotation):
        return [name for part in parts if part is not type(None) for name in list_types(part)]
    return [choice.value for choice in annotation] if issubclass(annotation, Enum) else [annotation.__name__]


def describe_flags(command):
    described, places = {}, 0
    for parameter in command.params:
        own = {
            "type": dict.fromkeys(list_types(get_type_hints(command.callback)[parameter.name]), True),
            "default": parameter.default.value if isinstance(parameter.default, Enum) else parameter.default,
            "required": parameter.required,
            "repeats": parameter.multiple or parameter.nargs == -1,
        }
        if parameter.param_type_name == "argument":
            described[f"argument {(places := places + 1)}"] = own
        else:
            described |= dict.fromkeys(parameter.opts, own | {"negates": False})
            described |= dict.fromkeys(parameter.secondary_opts, own | {"negates": True})
    return described


def describe_declarations():
    def describe_name(value):
        bases = [kind.__name__ for kind in (Exception, Mapping) if inspect.isclass(value) and issubclass(value, kind)]
        return " ".join([*bases, "class"]) if inspect.isclass(value) else type(value).__name__

    operators = [f"__{name}__" for name in _OPERATORS]
    commands = list_commands().items()
    return {
        "names": {name: describe_name(getattr(ws, name)) for name in ws.__all__},
        "operators of Model": {name: hasattr(ws.Model, name) for name in operators},
        **{f"function {name}": describe_parameters(function) for name, function in list_functions().items()},
        **{f"command {words}".strip(): describe_flags(command) for words, command in commands},
        **{f"old flags of {' '.join(words)}": dict.fromkeys(flags, True) for words, flags in legacy._FLAGS.items()},
    }


def describe_members(*values, only=None):
    """The types found at each path into these objects or JSON values, and the parameters of their methods."""
    found = {}

    def visit(path, value, names=None):
        if inspect.ismethod(value):
            found[f"{path}()"] = describe_parameters(value)
            return
        if isinstance(value, Mapping) and names is None:
            by_data = path.rpartition(".")[2] in _KEYED_BY_DATA and not path.endswith("record.tensors")
            kind, parts = "mapping", [(".*" if by_data else f".{key}", part) for key, part in value.items()]
        elif isinstance(value, list | tuple) and not hasattr(value, "_fields"):
            kind, parts = "sequence", [("[]", part) for part in value]
        elif type(value).__module__.startswith("weightsmith"):
            inherited = set(dir(tuple)) - set(getattr(value, "_fields", ())) if isinstance(value, tuple) else ()
            names = names or [name for name in dir(value) if name[0] != "_" and name not in inherited]
            kind, parts = "object", [(f".{name}", getattr(value, name)) for name in names if hasattr(value, name)]
        else:
            kind, parts = "float" if isinstance(value, float) else type(value).__name__, []
        found.setdefault(path, {})[kind] = True
        for step, part in parts:
            visit(path + step, part)

    for value in values:
        visit("", value, only)
    return dict(sorted(found.items()))


def write_inputs():
    """They bring out every kind of object that a result can hold."""
    write_model("base")
    write_model("chat", "chat", added=CHAT_TOKENS, **CHAT)
    extra = {NORM: draw("norm", (3,)), QUERY: None, "surplus.weight": draw("surplus", (2,))}
    write_model("other", "a", words=(*WORDS[:3], *"bacde"), added=("<tool>",), tied=True, extra=extra)
    edit_json("other/config.json", rms_norm_eps=0.1)
    write_fp8("broken")
    edit_json("broken/config.json", num_hidden_layers=3)
    Path("broken/optimizer.pt").touch()
    write_adapter("lora")
    ws.merge_adapter("chat", "lora").save("merged", sync=False)
    ws.make_delta("base", "chat").save("delta", sync=False)
    write_recipe(recipe_of("slerp", {"chat": {}}, "base", t=0.5))


def describe_results():
    """It runs every command, in the working folder."""
    write_inputs()
    base, chat = ws.open("base"), ws.open("chat")
    reports = [(chat + 0.5 * base).save("sum", sync=False), ws.merge_adapter(base, "lora").save("tuned", sync=False)]
    inspections = [ws.inspect(model) for model in _INSPECTED]
    verifications = [ws.verify("merged", base="chat", adapter="lora"), ws.verify("other")]
    described = {
        "members of Model": describe_members(base, base - chat, only=("kind", "config")),
        "members of a tensor": describe_members(base[NORM], (2 * base)[NORM], only=_TENSOR_MEMBERS),
        "members of Report": describe_members(*reports),
        "members of an inspection": describe_members(*inspections),
        "members of a diff": describe_members(ws.diff("chat", "other")),
        "members of a verification": describe_members(*verifications),
    }
    for command, lines in RUNS.items():
        options = ["--json", *["--overwrite", "--no-sync"] * ("-o out" in lines[0])]
        described[f"JSON of {command}"] = describe_members(*(cli(*line.split(), *options).json for line in lines))
    return described


def find_interface_breaks(pinned, actual):
    """Whatever is gone or changed, and any new parameter or flag that old callers would have to give."""

    def find_demands(old, new, where):
        for key, value in new.items():
            if isinstance(value, dict) and key in old:
                yield from find_demands(old[key], value, f"{where}/{key}")
            elif isinstance(value, dict) and value.get("required") is True:
                yield f"{where}/{key} is new and required"

    return find_breaks(pinned, actual) + list(find_demands(pinned, actual, ""))

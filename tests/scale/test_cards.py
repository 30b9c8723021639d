"""Model cards, as the Hub's own client reads and uploads them."""

import base64
import getpass
import json
import shlex
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from huggingface_hub import HfApi, ModelCard, constants

import weightsmith as ws
from support.cli import succeeds
from support.hub import COMMIT
from support.models import read_files

OUT = ("-o", "out", "--no-sync")
pytestmark = pytest.mark.usefixtures("models")


def write_card(folder, metadata):
    Path(folder, "README.md").write_text(f"---\n{metadata}\n---\n# A model\n", encoding="utf-8")


def read_metadata(folder="out"):
    return ModelCard.load(Path(folder, "README.md")).data.to_dict()


def read_command(folder="out"):
    return Path(folder, "README.md").read_text(encoding="utf-8").split("```sh\n")[1].split("\n```")[0]


@pytest.mark.parametrize(
    ("command", "bases", "relation"),
    [
        ("chat-vector org/subject --chat org/chat --base org/base", ["subject", "chat", "base"], "merge"),
        ("merge org/chat org/subject --method linear", ["chat", "subject"], "merge"),
        ("convert org/chat --quantize fp8", ["chat"], "quantized"),
        ("resize-vocab org/chat --add-token new", ["chat"], "finetune"),
        ("extract-adapter org/chat --base org/base --rank 2", ["base"], "adapter"),
        ("delta make org/base org/chat", ["base"], "finetune"),
    ],
)
def test_the_card_links_the_result_to_its_bases(hub, command, bases, relation):
    write_card("chat", "license: apache-2.0")
    succeeds(*command.split(), *OUT)
    metadata = read_metadata()
    assert sorted(metadata["base_model"]) == sorted(f"org/{name}" for name in bases)
    assert (metadata["base_model_relation"], metadata["license"]) == (relation, "apache-2.0")
    succeeds(*shlex.split(read_command())[1:])
    again, first = (read_files(folder) for folder in ("OUT", "out"))
    assert again.keys() == first.keys() and all(again[name] == first[name] for name in first if ".json" not in name)


def test_bases_and_licences_pass_through_local_results(hub):
    write_card("base", "license: other\nlicense_name: own-terms\nlicense_link: https://example.com/terms")
    succeeds("extract-adapter", "chat", "--base", "org/base", "--rank", 2, "-o", "lora")
    succeeds("merge-adapter", "lora", "-o", "merged")
    succeeds("convert", "merged", *OUT)
    assert read_metadata() | {"base_model_relation": "finetune"} == read_metadata("merged")
    assert (read_metadata()["base_model"], read_metadata()["license_name"]) == (["org/base"], "own-terms")


@pytest.mark.parametrize("form", ["exact", "additive"])
def test_a_delta_names_its_base_and_not_what_that_was_made_from(hub, form):
    write_card("base", "base_model: org/older")
    succeeds("delta", "make", "base", "org/chat", "--format", form, *OUT)
    card = Path("out/README.md").read_text(encoding="utf-8")
    assert "adds it to its base, base." in card and "base_model" not in read_metadata()
    assert "/org/chat), licence unknown" in card


def test_a_tokenizer_brings_its_licence_but_is_no_base(hub):
    succeeds("resize-vocab", "base", "--add-token", "<x>", "-o", "grown", "--no-sync")
    write_card("base", "license: gemma"), write_card("grown", "license: llama3")
    assert "licences may conflict" in succeeds("resize-vocab", "org/base", "--tokenizer", "org/grown", *OUT).err
    card = ModelCard.load("out/README.md").data
    assert (card.license, card.base_model) == (["gemma", "llama3"], ["org/base"])


def test_a_gguf_file_has_the_bases_and_licences_in_its_keys(hub):
    from support.gguf_models import read_file, write_family

    for folder, metadata in {"one": "license: mit", "two": "license: other\nlicense_name: own-terms"}.items():
        write_family(folder, "llama")
        write_card(folder, metadata)
    succeeds("calc", "2*a - b/2", "a=org/one", "b=two", "-o", "out.gguf", "--no-sync")
    keys = read_file("out.gguf")[0]
    assert {key: value for key, value in keys.items() if key.startswith(("general.license", "general.base"))} == {
        "general.license": "mit,other",
        "general.license.name": "own-terms",
        "general.base_model.count": 1,
        "general.base_model.0.name": "one",
        "general.base_model.0.organization": "org",
        "general.base_model.0.repo_url": "https://huggingface.co/org/one",
    }
    succeeds("convert", "out.gguf", "-o", "back", "--no-sync")
    card = ModelCard.load("back/README.md").data
    assert (card.license, card.license_name, card.base_model) == (["mit", "other"], "own-terms", ["org/one"])


@pytest.mark.parametrize(
    ("licences", "conflict"),
    [(("mit", "apache-2.0"), False), (("mit", "llama3"), False), (("gemma", "llama3"), True)],
)
@pytest.mark.parametrize("output", ["out", "out.safetensors"])
def test_licences_that_each_set_terms_get_a_warning(licences, conflict, output):
    for folder, licence in zip(("base", "chat"), licences, strict=True):
        write_card(folder, f"tags:\n- license\nlicense: {licence}")
    warnings = succeeds("average", "base", "chat", "-o", output, "--no-sync").err
    assert ("base is under gemma, chat is under llama3" in warnings) == conflict == ("licences" in warnings)
    assert output != "out" or read_metadata()["license"] == list(licences)


@pytest.mark.parametrize(
    "card",
    [
        "\ufeff---\r\nlicense: 'MIT'  # as typed\r\n---\r\n",
        "\n---\nlicense:\n  - mit\nbase_model: /home/someone/model\ntitle: [unclosed\n---",
        "---\nlicense: [mit, '<script>', {a: b}]\nbase_model: [./local, 7]\n---\n",
    ],
)
def test_cards_as_people_write_them(card):
    Path("base/README.md").write_bytes(card.encode())
    assert not succeeds("convert", "base", *OUT).err
    assert read_metadata() == {"license": "mit", "library_name": "transformers", "tags": ["weightsmith"]}


def test_the_card_names_no_folder_or_user(monkeypatch):
    monkeypatch.setenv("HOME", here := str(Path.cwd()))
    succeeds("extract-adapter", "chat", "--base", f"{here}/base", "--rank", 2, "-o", "lora")
    inputs = f"a={here}/base+{here}/lora", "b=~/chat/", f"c=../{Path.cwd().name}/subject"
    succeeds("calc", "(a + b + c)/3", *inputs, "--dtype", "float32", "--threads", 1, "-o", f"{here}/out")
    assert read_command() == "weightsmith calc '(a + b + c)/3' a=base+lora b=chat c=subject --dtype float32 -o OUT"
    for card in (Path(folder, "README.md").read_text(encoding="utf-8") for folder in ("out", "lora")):
        assert Path.cwd().name not in card and f"-{getpass.getuser()}" not in card


def test_from_python_and_without_a_card():
    model = ws.resize_vocab(2 * ws.open("base"), add_tokens=["new"])
    model.save("out")
    assert "from Python: `calc`, `resize-vocab`" in Path("out/README.md").read_text(encoding="utf-8")
    model.save("out", model_card=False, overwrite=True)
    succeeds("convert", "base", "--no-write-model-card", "-o", "bare")
    assert not list(Path().glob("*/README.md"))


class Uploads(BaseHTTPRequestHandler):
    """The Hub's side of `hf upload`, which takes every file inline."""

    def do_POST(self):
        body, step = self.rfile.read(int(self.headers["Content-Length"])), self.path.split("/")[-2]
        answer = {"commitUrl": f"{constants.ENDPOINT}/org/out/commit/{COMMIT}", "commitOid": COMMIT}
        if step == "preupload":
            files = json.loads(body)["files"]
            answer = {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]}
        elif step == "commit":
            files = (line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file")
            self.server.files |= {file["path"]: base64.b64decode(file["content"]) for file in files}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


def test_the_folder_uploads_as_it_is(hub, monkeypatch):
    succeeds("chat-vector", "subject", "--chat", "org/chat", "--base", "org/base", *OUT)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    with HTTPServer(("127.0.0.1", 0), Uploads) as server:
        server.files = {}
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        HfApi(constants.ENDPOINT).upload_folder(repo_id="org/out", folder_path="out")
        server.shutdown()
    assert server.files == read_files("out")

"""From a tokenizer's files to GGUF's keys, naming whatever llama.cpp cannot reproduce."""

import re
from typing import Any

import numpy as np

from weightsmith.errors import WeightsmithError, abridge
from weightsmith.formats.gguf.container import Metadata
from weightsmith.formats.gguf.tokenizer import keys
from weightsmith.formats.gguf.tokenizer.pre_tokenizers import PRE_TOKENIZERS, recognise
from weightsmith.history import Note
from weightsmith.sidefiles import TOKENIZER, TOKENIZER_CONFIG, SideFiles
from weightsmith.tokenizer.chat import list_chat_tokens, read_named_templates, read_stop_ids
from weightsmith.tokenizer.editing import read_special_token
from weightsmith.tokenizer.splitting import list_steps, list_template
from weightsmith.tokenizer.vocabulary import read_vocabulary

# llama.cpp stops at these whatever the keys say.
_ALWAYS_STOP = "<|eot_id|> <|eom_id|> <|im_end|> <|end|> <|endoftext|> <|end_of_text|> <end_of_turn> <eos> </s>"
_HARMONY = ("<|return|>", "<|call|>")  # these stop too, and with both of them <|end|> never does
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_NEVER_MERGED = -1e9
_WAY_OUT = "Write a folder instead, which llama.cpp's own converter may take."


def describe_tokenizer(files: SideFiles, rows: int, name: str, label: str) -> tuple[Metadata, list[Note]]:
    """Give the keys, with `name` as the model's, since llama.cpp reads a rule for the tokenizer from it."""
    describer = _Describer(files, rows, label)
    try:
        found = describer.describe_model()
    except (LookupError, TypeError, ValueError, AttributeError):
        raise WeightsmithError(
            f"The tokenizer of {label} is damaged. Download it again, or save it with transformers."
        ) from None
    found |= describer.describe_tokens(found["model"]) | describer.describe_stops()
    metadata = {keys.PREFIX + key: value for key, value in (describer.describe_roles() | found).items()}
    return {"general.name": describer.choose_name(name)} | metadata | _describe_templates(files), describer.notes


class _Describer:
    def __init__(self, files: SideFiles, rows: int, label: str) -> None:
        if not (vocabulary := read_vocabulary(files)):
            raise WeightsmithError(
                f"GGUF needs a tokenizer, and {label} has none that weightsmith knows. Add it with `config`."
            )
        self.files, self.rows, self.label, self.vocabulary = files, rows, label, vocabulary
        self.settings, self.notes = files.json(TOKENIZER_CONFIG), list[Note]()
        self.types: dict[int, int] = {}  # that the tokenizer's model gives

    def warn(self, text: str, names: Any = ()) -> None:
        self.notes.append(Note(text, tuple(names), warning=True))

    def refuse(self, problem: str) -> WeightsmithError:
        return WeightsmithError(
            f"The tokenizer of {self.label} {problem}, which weightsmith cannot write as GGUF. {_WAY_OUT}"
        )

    def describe_model(self) -> Metadata:
        if TOKENIZER in self.files:
            return self._describe_json(self.files.json(TOKENIZER))
        adds = {f"add_{end}_token": bool(self.settings.get(f"add_{end}_token")) for end in ("bos", "eos")}
        if "tokenizer.model" in self.files:
            return adds | self._describe_sentencepiece()
        pre = {"GPT2": "gpt-2", "Qwen2": "qwen2"}.get(
            str(self.settings.get("tokenizer_class", "GPT2")).partition("Tok")[0]
        )
        if "merges.txt" not in self.files or not pre or self.settings.get("add_prefix_space"):
            raise WeightsmithError(
                f"GGUF needs the {TOKENIZER} of {self.label}. Save the tokenizer again with transformers."
            )
        lines = self.files["merges.txt"].contents().decode().replace("\r\n", "\n").split("\n")
        merges = [line for line in lines if line and not line.startswith("#version")]
        return adds | {"model": keys.BYTE_LEVEL, "pre": pre, "merges": merges}

    def _describe_json(self, contents: dict[str, Any]) -> Metadata:
        model, stage = contents["model"], contents.get("pre_tokenizer")
        if (
            model.get("type", "BPE") != "BPE"
            or model.get("continuing_subword_prefix")
            or model.get("end_of_word_suffix")
        ):
            raise self.refuse(
                f"is of the kind {model.get('type')}" if model.get("type") != "BPE" else "marks parts of words"
            )
        normalisers, found = list_steps(contents.get("normalizer")), self._describe_ends(list_template(contents))
        if model.get("byte_fallback") and not any(step.get("type") == "ByteLevel" for step in list_steps(stage)):
            found |= self._describe_spaces(normalisers, list_steps(stage)) | {"scores": self._score(model["merges"])}
            self.types |= {self.vocabulary.ids[unknown]: keys.UNKNOWN} if (unknown := model.get("unk_token")) else {}
            normalisers = [step for step in normalisers if keys.SPACE not in (step.get("prepend"), step.get("content"))]
        elif pre := recognise(stage, ignores_merges := bool(model.get("ignore_merges"))):
            merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
            found |= {"model": keys.BYTE_LEVEL, "pre": pre, "merges": merges}
            if PRE_TOKENIZERS[pre].ignores_merges != ignores_merges:
                self.warn(
                    "llama.cpp does not follow this tokenizer's ignore_merges, so a few words may split otherwise"
                )
            if pre in ("gpt-4o", "tekken"):
                self.notes.append(Note("llama.cpp approximates this tokenizer's rule for letter case outside ASCII"))
        else:
            raise self.refuse("splits text by a rule of its own")
        if normalisers:
            self.warn("llama.cpp runs no normaliser, so it skips", (str(step.get("type")) for step in normalisers))
        return found

    def _describe_ends(self, template: list[Any]) -> Metadata:
        before, after = template[: template.index(None)], template[template.index(None) + 1 :]
        stops = [self.vocabulary.tokens.get(id) for id in read_stop_ids(self.files, self.vocabulary)[:1]]
        if lost := [*before[1:], *(after if after != stops else ())]:
            self.warn("llama.cpp adds only a first token and the stop token to a text, so not", lost)
        first = {"bos_token_id": self.vocabulary.ids[before[0]]} if before else {}
        return first | {"add_bos_token": bool(before), "add_eos_token": bool(after) and after == stops}

    def _describe_spaces(self, normalisers: list[dict[str, Any]], steps: list[dict[str, Any]]) -> Metadata:
        adds_space = any(step.get("prepend") == keys.SPACE for step in normalisers)
        marks_spaces = any(step.get("content") == keys.SPACE for step in normalisers)
        for step in steps:
            if step.get("type") == "Metaspace":
                scheme = step.get("prepend_scheme") or ("always" if step.get("add_prefix_space", True) else "never")
                adds_space, marks_spaces = adds_space or scheme != "never", True
                if scheme != "never":
                    places = "after special tokens and " * (scheme == "first")
                    self.warn(f"llama.cpp adds a space {places}before a leading space, where this tokenizer does not")
                if step.get("split", True):
                    self.warn("llama.cpp may join spaces into one token, where this tokenizer splits at each")
            elif not (marks_spaces and step.get("pattern") == {"String": " "}):  # Gemma's finds no space left
                raise self.refuse("splits text by a rule of its own")
        if not marks_spaces:
            raise self.refuse(f"does not write spaces as {keys.SPACE}")
        return {"model": keys.SENTENCEPIECE, "pre": "default", "add_space_prefix": adds_space}

    def _score(self, merges: list[Any]) -> Any:
        """llama.cpp makes the token with the highest score first, so score each by its first merge."""
        ranks = {}
        for rank, merge in reversed(list(enumerate(merges))):
            ranks["".join(merge.split(" ") if isinstance(merge, str) else merge)] = -rank
        return np.array(
            [ranks.get(self.vocabulary.tokens.get(id, ""), _NEVER_MERGED) for id in range(self.rows)], np.float32
        )

    def _describe_sentencepiece(self) -> Metadata:
        from sentencepiece import SentencePieceProcessor

        model = SentencePieceProcessor(model_proto=self.files["tokenizer.model"].contents())
        ids = range(min(model.get_piece_size(), self.rows))
        scores = np.full(self.rows, _NEVER_MERGED, np.float32)
        scores[: len(ids)] = model.get_score(list(ids))
        if np.any(scores[: len(ids)] % 1) or not any(map(model.is_byte, ids)):  # a BPE's scores are ranks
            raise self.refuse("is not a SentencePiece BPE with byte fallback")
        for kind, is_kind in (
            (keys.SPECIAL, model.is_control),
            (keys.UNKNOWN, model.is_unknown),
            (keys.UNUSED, model.is_unused),
        ):
            self.types |= dict.fromkeys(filter(is_kind, ids), kind)
        if (plain := model.decode(model.encode(awkward := "a  ﬁ"))) != awkward:
            self.warn(f"llama.cpp runs no normaliser, while this tokenizer turns {awkward!r} into {plain!r}")
        adds_space = self.settings.get("add_prefix_space") is not False and model.encode("a", out_type=str)[
            0
        ].startswith(keys.SPACE)
        found = {"model": keys.SENTENCEPIECE, "pre": "default", "scores": scores, "add_space_prefix": adds_space}
        return found | {"add_bos_token": bool(self.settings.get("add_bos_token", True))}

    def describe_tokens(self, model: str) -> Metadata:
        vocabulary, is_sentencepiece = self.vocabulary, model == keys.SENTENCEPIECE
        if beyond := [text for id, text in vocabulary.tokens.items() if id >= self.rows]:
            if needed := set(beyond) - (vocabulary.added.keys() - list_chat_tokens(self.files, vocabulary)):
                raise WeightsmithError(
                    f"The embedding of {self.label} has no rows for {abridge(sorted(needed))}. Add them with "
                    "`weightsmith resize-vocab`."
                )
            self.warn("tokens left out, since the embedding has no rows for them", beyond)
        tokens, types, seen = [], np.full(self.rows, keys.NORMAL, np.int32), set()
        for id in range(self.rows):
            text = vocabulary.tokens.get(id, "")
            if not text or text in seen:
                text, types[id] = keys.name_gap(id), keys.UNUSED
            elif id in self.types:
                types[id] = self.types[id]
            elif is_sentencepiece and _BYTE.fullmatch(text):
                types[id] = keys.BYTE
            elif flags := vocabulary.added.get(text):
                types[id] = keys.SPECIAL if flags["special"] else keys.ADDED
                spaced = text.replace(keys.SPACE, " ")
                text = spaced if is_sentencepiece and not flags["special"] and spaced not in vocabulary.ids else text
            tokens.append(text)
            seen.add(text)
        return {"tokens": tokens, "token_type": types}

    def describe_roles(self) -> Metadata:
        stated = {role: self.files.setting(f"{role}_id") for role in keys.ROLE_KEYS}
        ids = {
            role: self.vocabulary.ids.get(read_special_token(self.files, role) or "", id) for role, id in stated.items()
        }
        return {keys.ROLE_KEYS[role]: id for role, id in ids.items() if type(id) is int and 0 <= id < self.rows}

    def describe_stops(self) -> Metadata:
        ids, tokens = self.vocabulary.ids, self.vocabulary.tokens
        automatic = [ids[text] for text in (*_ALWAYS_STOP.split(), *_HARMONY) if ids.get(text, self.rows) < self.rows]
        stops = [id for id in read_stop_ids(self.files, self.vocabulary) if 0 <= id < self.rows] or automatic[:1]
        if not stops:  # llama.cpp would stop at some ordinary token
            raise WeightsmithError(
                f"GGUF needs a stop token, and {self.label} has none. Set eos_token in its {TOKENIZER_CONFIG}."
            )
        stops[1:] = sorted(stops[1:], key=automatic.__contains__)
        lost = [id for id in stops[len(keys.STOP_KEYS) :] if id not in automatic]
        lost += [id for id in stops if tokens.get(id) == "<|end|>" and ids.keys() >= set(_HARMONY)]
        if lost:
            self.warn(
                "llama.cpp will not stop at these by itself; give them to it as stop strings",
                (tokens.get(id, str(id)) for id in lost),
            )
        return dict(zip(keys.STOP_KEYS, stops, strict=False))

    def choose_name(self, name: str) -> str:
        """With phi3 in the name, llama.cpp strips spaces after special tokens as Phi-3's tokenizer does."""
        added = self.vocabulary.added
        stripping = {text for text, flags in added.items() if flags["rstrip"]}
        is_phi3 = added.keys() >= {*keys.PHI3_KEEPS_SPACES, "</s>"} and stripping == added.keys() - set(
            keys.PHI3_KEEPS_SPACES
        )
        edged = [
            t
            for t, flags in added.items()
            if flags["lstrip"] or flags["single_word"] or (flags["rstrip"] and not is_phi3)
        ]
        if edged:
            self.warn("llama.cpp ignores lstrip, rstrip and single_word, which these tokens have", edged)
        if is_phi3:
            return name if keys.PHI3.search(name) else f"{name} (phi3)"
        return keys.PHI3.sub(r"\1 \2", name)


def _describe_templates(files: SideFiles) -> Metadata:
    templates = read_named_templates(files)
    found: Metadata = {keys.TEMPLATE: templates.pop("default")} if "default" in templates else {}
    named = {re.sub(r"[^A-Za-z0-9]", "_", name): text for name, text in templates.items()}
    found |= {f"{keys.TEMPLATE}.{name}": text for name, text in named.items()}
    return found | ({keys.TEMPLATE_NAMES: list(named)} if named else {})

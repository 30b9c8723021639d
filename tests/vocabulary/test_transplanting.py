"""transplant-tokenizer, against float64, the real tokenizers and the stored results of mergekit-tokensurgeon."""

import io
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import tokenizers
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import orthogonal_procrustes

import weightsmith as ws
from support import SMOL_BASE
from support.cli import refused, succeeds
from support.experts import STORED, TRANSPLANTS, write_byte_level, write_dense
from support.models import (
    EMBEDDING,
    HEAD,
    edit_json,
    load_model,
    load_tokenizer,
    read_json,
    read_tensors,
    write_json,
    write_llama,
    write_tensors,
)
from weightsmith.api.model import to_checkpoint, to_model
from weightsmith.history import FOLDED, Note
from weightsmith.operations.transplanting.methods import METHODS
from weightsmith.operations.transplanting.side_files import IMPOSED_CLASSES
from weightsmith.tensors import affine_maps, sparse_codes
from weightsmith.tensors.evaluator import SERIAL
from weightsmith.tensors.stored import constant

COMMAND = ("transplant-tokenizer", "model", "--donor", "donor", "-o", "out")
LETTERS = [*"abcdefgh "]
COMMON = [*LETTERS, *(first + second for first in " abcd" for second in "abcdefgh")]
NEW = ["abc", " abh", "hh", "gfe"]
CHATML = "{% for m in messages %}<im_start>{{ m.content }}<im_end>{% endfor %}"


def write_side(folder, words, special=("<unk>", "<s>", "</s>"), *, settings=None, rows=None, **options):
    """Returns the ids by text, and the weights."""
    weights = write_llama(folder, len(folder) + len(words), rows=rows or len(special) + len(words), **options)
    ids = write_byte_level(folder, words, special, **(settings or {}))
    roles = read_json(f"{folder}/tokenizer_config.json")
    stated = {f"{role}_id": ids.get(roles.get(role)) for role in ("bos_token", "eos_token")}
    edit_json(f"{folder}/config.json", **stated)
    write_json(f"{folder}/generation_config.json", stated)
    return ids, weights


@pytest.fixture
def pair(monkeypatch):
    """Limits are lowered so that these small models take several slabs, tiles and batches."""
    monkeypatch.setattr(affine_maps, "SLAB", 7)
    monkeypatch.setattr(sparse_codes, "TILE", 100)
    monkeypatch.setattr(sparse_codes, "LARGEST_BATCH", 3)
    return *write_side("model", [*COMMON, "ha"], rows=56), *write_side("donor", NEW + COMMON[::-1], rows=60, hidden=24)


def rows(weights, ids, words):
    return weights[[ids[word] for word in words]].double().numpy()


def fit_affine(new, theirs, ours):
    return np.c_[new, np.ones(len(new))] @ np.linalg.lstsq(np.c_[theirs, np.ones(len(theirs))], ours)[0]


def pursue(new, theirs, ours, k=8):
    def weigh(target):
        picks, residual = [], target
        for _ in range(k):
            picks.append(np.abs(theirs @ residual).argmax())
            weights = np.linalg.lstsq(theirs[picks].T, target)[0]
            residual = target - weights @ theirs[picks]
        return weights @ ours[picks]

    return np.array([weigh(target) for target in new])


def interpolate(new, theirs, ours):
    distances = np.linalg.norm(new[:, None] - theirs, axis=2)
    weights = (distances <= np.sort(distances)[:, [7]]) / distances
    return weights @ ours / weights.sum(1, keepdims=True)


def rotate(new, theirs, ours):
    components = np.linalg.svd(theirs - theirs.mean(0))[2][: ours.shape[1]].T
    source, target = (theirs - theirs.mean(0)) @ components, ours - ours.mean(0)
    rotation = orthogonal_procrustes(source, target)[0] * np.linalg.norm(target) / np.linalg.norm(source)
    return (new - theirs.mean(0)) @ components @ rotation + ours.mean(0)


ORACLES = {"affine": fit_affine, "omp": pursue, "common_interpolation": interpolate, "landmark_pca": rotate}


@pytest.mark.parametrize("method", [*ORACLES, "subword", "mean", "zero"])
def test_shared_rows_are_kept_and_new_ones_follow_the_method(method, pair):
    old_ids, old, new_ids, donor = pair
    outcome = succeeds(*COMMAND, "--method", method)
    assert f"52 of the 56 tokens (92.9%) are shared, and keep their rows; 4 get new rows by {method}" in outcome.out
    assert not outcome.err and "appended" not in outcome.out and load_model("out").config.vocab_size == 60
    assert load_tokenizer("out").encode("abc hh") == load_tokenizer("donor").encode("abc hh")
    out = read_tensors("out")
    for name in (EMBEDDING, HEAD):
        kept, mean = [*COMMON, "<unk>", "<s>", "</s>"], rows(old[name], old_ids, old_ids).mean(0)
        assert np.array_equal(rows(out[name], new_ids, kept), rows(old[name], old_ids, kept))
        if method in ORACLES:
            theirs = (rows(donor[name], new_ids, words) for words in (NEW, COMMON))
            expected = ORACLES[method](*theirs, rows(old[name], old_ids, COMMON) - mean) + mean
        elif method == "subword":
            pieces = (["ab", "c"], [" a", "bh"], ["h", "h"], ["g", "f", "e"])
            expected = [rows(old[name], old_ids, words).mean(0) for words in pieces]
        else:
            expected = [mean * (method == "mean")] * 4
        np.testing.assert_allclose(rows(out[name], new_ids, NEW), expected, atol=2e-5)
        np.testing.assert_allclose(out[name][56:], [mean] * 4, atol=1e-7)


@pytest.mark.parametrize("method", TRANSPLANTS)
def test_the_rows_are_mergekits(method):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    succeeds(*COMMAND, "--method", method, "-k", 4)
    for name, theirs in read_tensors(f"theirs/{method}.safetensors").items():
        gaps, mean = read_tensors("out")[name] - theirs, read_tensors("model")[name].mean(0)
        if method == "omp":  # whose weights mergekit does not complete with the mean row
            gaps -= torch.outer(gaps @ mean / (mean @ mean), mean)
        assert gaps.abs().max() < 1e-5


@pytest.mark.parametrize("method", [*ORACLES, "subword", "mean", "john_hewitt"])
def test_new_rows_keep_an_offset_that_all_rows_share(method, pair):
    """It changes no probability, and GPT-2's is large."""
    before = ws.transplant_tokenizer("model", "donor", method=method)[HEAD].read()
    write_tensors("model", pair[1] | {HEAD: pair[1][HEAD] + 5})
    np.testing.assert_allclose(
        ws.transplant_tokenizer("model", "donor", method=method)[HEAD].read(), before + 5, atol=1e-4
    )


@settings(max_examples=25)
@given(st.integers(0, 1000), st.integers(1, 6), st.integers(1, 40))
def test_pursuit_stops_when_a_row_is_fitted_or_the_dictionary_has_no_more_directions(seed, rank, k):
    generator = np.random.default_rng(seed)
    dictionary = (generator.normal(size=(40, rank)) @ generator.normal(size=(rank, 12))).astype(np.float32)
    targets = np.vstack([dictionary[:2], np.zeros(12), generator.normal(size=12)]).astype(np.float32)
    codes = sparse_codes.SparseCodes(sparse_codes.pursue_orthogonally, constant(targets), constant(dictionary), k)
    weights = codes.evaluate(SERIAL).toarray()
    assert np.abs(weights).max() < 100 and np.count_nonzero(weights, 1).max() <= min(rank, k)
    if k >= rank:
        projected = targets @ np.linalg.pinv(dictionary.astype(float), 1e-5) @ dictionary
        np.testing.assert_allclose(weights @ dictionary, projected, atol=0.02)


def test_random_rows_have_their_distribution_and_follow_the_seed():
    words = [f"w{number}" for number in range(4000)]
    old = write_llama("model", words=("<unk>", "<s>", "</s>", *"abcde"))[EMBEDDING].numpy()  # a singular covariance
    write_llama("donor", words=("<unk>", "<s>", "</s>", *words))

    def draw(method, seed=0, name=EMBEDDING):
        return ws.transplant_tokenizer("model", "donor", method=method, seed=seed)[name].read()[3:]

    for method, mean, spread in (("john_hewitt", old.mean(0), np.cov(old.T, bias=True)), ("randn", 0, np.eye(16))):
        np.testing.assert_allclose(draw(method).mean(0), mean, atol=0.07 * spread.max() ** 0.5)
        np.testing.assert_allclose(np.cov(draw(method).T), spread, atol=0.08 * spread.max())
        assert np.array_equal(draw(method), draw(method)) and not np.array_equal(draw(method), draw(method, 1))
    assert not np.array_equal(draw("randn"), draw("randn", name=HEAD))


@pytest.mark.parametrize("method", METHODS)
def test_a_tied_model_stays_tied_in_its_dtype_whatever_the_threads(method):
    write_side("model", COMMON, tied=True, dtype=torch.bfloat16), write_side("donor", NEW + COMMON)
    for threads in (1, 2):
        ws.transplant_tokenizer("model", "donor", method=method).save(f"out{threads}", threads=threads)
    one, two = read_tensors("out1"), read_tensors("out2")
    assert HEAD not in one and one[EMBEDDING].dtype == torch.bfloat16 and torch.equal(one[EMBEDDING], two[EMBEDDING])
    assert read_json("out1/config.json")["tie_word_embeddings"]


def test_a_heads_bias_is_made_like_its_rows():
    write_dense("phi", ["model"], vocab_size=3 + len(COMMON))
    old_ids, (new_ids, donor) = write_byte_level("model", COMMON), write_side("donor", NEW + COMMON, tied=True)
    succeeds(*COMMAND)
    old, new = read_tensors("model")["lm_head.bias"], load_model("out").lm_head.bias.detach()
    expected = fit_affine(*(rows(donor[EMBEDDING], new_ids, w) for w in (NEW, COMMON)), rows(old, old_ids, COMMON))
    np.testing.assert_allclose(rows(new, new_ids, NEW + COMMON), [*expected, *rows(old, old_ids, COMMON)], atol=1e-5)


TEXT = "the café naïve 中文 a\tb and the other then 12"


def write_sentencepiece(folder, as_json):
    """Returns the pieces. Letters that the text lacks, and the line feed, have only fallback bytes."""
    trained = io.BytesIO()
    options = {"model_type": "bpe", "vocab_size": 300, "byte_fallback": True, "minloglevel": 2, "num_threads": 1}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter([TEXT] * 9), model_writer=trained, **options)
    pieces = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue()).id_to_piece(list(range(300)))
    write_llama(folder, 7, rows=300)
    Path(folder, "tokenizer.json").unlink()
    write_json(f"{folder}/tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer"})
    if as_json:
        model = tokenizers.models.BPE({piece: id for id, piece in enumerate(pieces)}, [], byte_fallback=True)
        tokenizer = tokenizers.Tokenizer(model)
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
        tokenizer.add_special_tokens(pieces[:3])
        tokenizer.save(f"{folder}/tokenizer.json")
    else:
        Path(folder, "tokenizer.model").write_bytes(trained.getvalue())
    return {piece: id for id, piece in enumerate(pieces)}


@pytest.mark.parametrize("as_json", [False, True])
def test_tokens_match_by_their_bytes_between_sentencepiece_and_byte_level(as_json):
    same = {"▁the": " the", "é": "é", "中": "中", "<0x0A>": "\n", "<0x7A>": "z", "a": "a", "▁": " ", "</s>": "</s>"}
    ids = [write_sentencepiece("pieces", as_json), write_side("bytes", [*same.values()][:-1])[0]]
    pieces, level = (read_tensors(folder)[HEAD] for folder in ("pieces", "bytes"))
    forth = torch.tensor(ws.transplant_tokenizer("pieces", "bytes", method="zero")[HEAD].read())
    back = torch.tensor(ws.transplant_tokenizer("bytes", "pieces", method="zero")[HEAD].read())
    for piece, text in same.items():
        assert torch.equal(forth[ids[1][text]], pieces[ids[0][piece]]), piece
        assert torch.equal(back[ids[0][piece]], level[ids[1][text]]), piece
    assert not back[ids[0]["<0x61>"]].any()  # with the row of "a" it would take half of that token's probability


def test_word_pieces_match_by_their_bytes():
    ids, old = write_side("model", ["a", "b", " ", " a", "ab"])
    write_llama("donor", rows=7, config={"eos_token_id": None})
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        Path("donor", name).unlink()
    Path("donor/vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\n##b\n")
    edit_json("donor/config.json", model_type="bert")
    warnings = succeeds(*COMMAND, "--method", "mean").err
    assert "no token that ends a text" in warnings and "donor has no tokenizer.json" in warnings
    assert torch.equal(read_tensors("out")[HEAD][5:], old[HEAD][[ids[" a"], ids["b"]]])
    assert load_tokenizer("out").encode("AB") == [2, 5, 6, 3]


def write_chat_model():
    roles = {"bos_token": "<im_start>", "eos_token": "<im_end>", "pad_token": "<im_end>", "chat_template": CHATML}
    return write_side("model", COMMON, ("<|endoftext|>", "<im_start>", "<im_end>"), settings=roles)


@pytest.mark.parametrize("padding", [0, 8])
def test_a_donor_without_a_template_leaves_the_model_its_chat(padding):
    _, old = write_chat_model()
    new_ids, _ = write_side("donor", NEW + COMMON, ["<|endoftext|>"], rows=54 + padding)
    write_json("donor/tokenizer_config.json", {"model_max_length": 1024})  # as GPT-2's, which names no class
    assert "stop tokens: <im_end>, <|endoftext|>" in succeeds(*COMMAND).out
    model, tokenizer = load_model("out"), load_tokenizer("out")
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "abc"}])["input_ids"]
    assert chat == [54, new_ids["abc"], 55] and tokenizer.model_max_length > 1024
    assert model.generation_config.eos_token_id == [55, 0] and model.config.vocab_size == max(56, 54 + padding)
    assert torch.equal(model.lm_head.weight[[0, 54, 55]], old[HEAD][:3])  # <|endoftext|> goes by its text, not its role


def test_a_donors_template_and_stop_tokens_take_over():
    ids, old = write_chat_model()
    edit_json("model/generation_config.json", temperature=0.6, do_sample=True, pad_token_id=2)
    edit_json("model/generation_config.json", suppress_tokens=[0, ids["a"]], bad_words_ids=[[0, 4], [ids["b"]]])
    Path("model/tekken.json").write_text("{}")
    roles = {"bos_token": "<begin>", "eos_token": "<eot>", "chat_template": "{{ bos_token }}a<eot>"}
    new_ids, _ = write_side("donor", COMMON[::-1], ("<end>", "<x>", "<y>", "<eot>", "<begin>"), settings=roles)
    edit_json("donor/generation_config.json", eos_token_id=[0, 3])
    outcome = succeeds(*COMMAND)
    assert "<eot> from <im_end>, <begin> from <im_start>" in outcome.out
    assert "template of donor replaces the one that model was trained with" in outcome.err
    model, generation = load_model("out"), read_json("out/generation_config.json")
    assert load_tokenizer("out").apply_chat_template([{}])["input_ids"] == [4, new_ids["a"], 3]
    assert torch.equal(model.lm_head.weight[[4, 3]], old[HEAD][[1, 2]]) and not Path("out/tekken.json").exists()
    assert generation == {
        "bos_token_id": 4,
        "eos_token_id": [3, 0],
        "pad_token_id": None,
        "temperature": 0.6,
        "do_sample": True,
        "suppress_tokens": [new_ids["a"]],
        "bad_words_ids": [[new_ids["b"]]],
    }


def test_the_donors_special_tokens_stay_special_when_the_models_template_takes_their_roles():
    write_chat_model(), write_sentencepiece("donor", as_json=False)
    assert "template" not in succeeds(*COMMAND).err
    tokenizer = load_tokenizer("out")
    assert tokenizer.eos_token == "<im_end>" and tokenizer.encode("<s></s>", add_special_tokens=False) == [1, 2]


def put_around_texts(folder, template):
    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    special = [(token.content, id) for id, token in tokenizer.get_added_tokens_decoder().items()]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(template, special_tokens=special)
    tokenizer.save(f"{folder}/tokenizer.json")


def test_the_token_that_starts_a_text_is_never_lost_or_made_up_quietly():
    _, old = write_side("model", COMMON)
    write_side("donor", COMMON, ["<end>"], settings={"eos_token": "<end>"})
    put_around_texts("model", "<s> $A")
    assert "start each prompt with <s>" in succeeds(*COMMAND).err
    assert torch.equal(read_tensors("out")[EMBEDDING][load_tokenizer("out").encode("<s>")], old[EMBEDDING][[1]])
    warnings = succeeds("transplant-tokenizer", "donor", "--donor", "model", "-o", "back").err
    assert "puts <s> before each text, which donor has never seen" in warnings
    write_side("other", COMMON, ["<go>"], settings={"bos_token": "<go>"})
    assert "start each prompt with <go>" in succeeds(*COMMAND[:3], "other", "-o", "renamed").err
    put_around_texts("other", "<go> $A")
    assert "before each text" not in succeeds(*COMMAND[:3], "other", "-o", "same").err


def test_every_token_that_has_the_row_of_a_stop_token_stops():
    write_side("model", COMMON, ["<|endoftext|>"], settings=dict.fromkeys(["bos_token", "eos_token"], "<|endoftext|>"))
    write_side("donor", COMMON)
    assert "stop tokens: </s>, <s>" in succeeds(*COMMAND).out


def test_a_token_that_the_config_names_is_appended():
    _, old = write_side("model", COMMON, ("<unk>", "<s>", "</s>", "<image>"), config={"image_token_id": 3})
    write_side("donor", NEW + COMMON)
    succeeds(*COMMAND)
    assert read_json("out/config.json")["image_token_id"] == 56 == load_tokenizer("out").encode("<image>")[0]
    assert torch.equal(read_tensors("out")[EMBEDDING][56], old[EMBEDDING][3])


def test_warnings_on_numbers_the_ends_of_a_text_and_a_class_that_transformers_imposes():
    write_dense("qwen2", ["model"], vocab_size=5 + len(COMMON))
    write_byte_level("model", [*COMMON, "1", "2"]), write_side("donor", [*COMMON, "1", "2", "12"])
    put_around_texts("model", "<s> $A"), put_around_texts("donor", "$A </s>")
    warnings = succeeds(*COMMAND).err
    assert "split numbers differently" in warnings and "'12'" in warnings and "expects <s> before each" in warnings
    assert "puts </s> after each text" in warnings and "PreTrainedTokenizerFast.from_pretrained" in warnings
    from transformers import PreTrainedTokenizerFast

    assert PreTrainedTokenizerFast.from_pretrained("out").tokenize("12") == ["12"]


def test_the_imposed_classes_are_those_of_transformers():
    from transformers.models.auto import tokenization_auto as auto

    classes = {kind: auto.TOKENIZER_MAPPING_NAMES[kind] for kind in auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS}
    assert {kind: name for kind, name in classes.items() if name != "TokenizersBackend"} == IMPOSED_CLASSES


def test_a_donor_without_weights_serves_the_methods_that_need_none(pair):
    Path("donor/model.safetensors").unlink()
    assert "With --method subword its tokenizer is enough" in refused(*COMMAND)
    succeeds(*COMMAND, "--method", "subword")
    assert load_model("out").config.vocab_size == 60


def test_a_token_that_the_donor_has_no_row_for_gets_the_mean():
    _, old = write_side("model", COMMON)
    write_side("donor", COMMON + NEW, rows=55)
    assert "get the mean row, since affine has nothing to go by: gfe" in succeeds(*COMMAND).err
    torch.testing.assert_close(load_model("out").lm_head.weight[55], old[HEAD].mean(0))


def test_a_donor_in_another_basis_leaves_the_models_as_it_is(pair):
    donor = replace(to_checkpoint("donor"), notes=(Note(FOLDED, ("donor, AWQ",)),))
    assert donor.basis and not to_checkpoint(ws.transplant_tokenizer("model", to_model(donor))).basis


def test_refusals(pair):
    assert "Did you mean omp?" in refused(*COMMAND, "--method", "omps")
    assert "affine takes no --k" in refused(*COMMAND, "-k", 8)
    assert "from 1 to 512" in refused(*COMMAND, "--method", "omp", "-k", 0)
    assert "Nothing would change" in refused(*COMMAND[:3], "model", "-o", "out")
    donor = pair[3]
    donor[EMBEDDING][10, 0] = torch.nan
    write_tensors("donor", donor)
    for method in ORACLES:
        assert f"{EMBEDDING}: the result holds NaN" in refused(*COMMAND, "--method", method)
    write_side("donor", [*"xyz"])
    assert "share no ordinary token" in refused(*COMMAND)
    edit_json("model/config.json", model_type="roberta", pad_token_id=1)
    assert "counts positions from its pad id" in refused(*COMMAND, "--method", "mean")
    Path("donor/tokenizer.json").unlink()
    assert "donor has no tokenizer.json" in refused(*COMMAND)


def test_arithmetic_between_unrelated_tokenizers_points_here_and_then_works():
    write_side("model", [*LETTERS, *NEW]), write_side("donor", [*LETTERS, "ab", "cd"])
    assert "`weightsmith transplant-tokenizer`" in refused("calc", "(a + b)/2", "a=donor", "b=model", "-o", "mean")
    succeeds(*COMMAND)
    succeeds("calc", "(a + b)/2", "a=donor", "b=out", "-o", "mean")


@pytest.mark.hub
def test_smollm2_with_gpt2s_tokenizer_reads_and_writes_english():
    text = "Thousands of protesters marched through Melbourne on Tuesday, demanding that the senator resign."
    summary = succeeds("transplant-tokenizer", SMOL_BASE, "--donor", "openai-community/gpt2", "-o", "out", "--no-sync")
    assert "36,961 of the 50,257 tokens" in summary.out and "split numbers differently" in summary.err
    model, tokenizer = load_model("out", dtype=torch.float32), load_tokenizer("out")
    ids = torch.tensor([tokenizer.encode(text)])
    assert ids[0].tolist() == load_tokenizer("openai-community/gpt2").encode(text)
    with torch.no_grad():
        written = model.generate(**tokenizer("One, two, three,", return_tensors="pt"), max_new_tokens=3)
        loss = model(ids, labels=ids).loss
        ws.transplant_tokenizer(SMOL_BASE, "openai-community/gpt2", method="mean").load_into(model, names=[EMBEDDING])
        assert loss < 0.9 * model(ids, labels=ids).loss
    assert tokenizer.decode(written[0]) == "One, two, three, four, five"

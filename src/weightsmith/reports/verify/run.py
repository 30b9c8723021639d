"""One verification. Each model is loaded, probed and dropped before the next."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.kernels.dtypes import FLOAT8
from weightsmith.reports.folding import fold_names
from weightsmith.reports.verify import loading, probes, scores, weights
from weightsmith.reports.verify.inputs import Inputs
from weightsmith.reports.verify.judgement import ARITHMETIC_NOISE, find_lost_tokens, judge
from weightsmith.reports.verify.result import Comparison, Verification


class NotRunError(Exception):
    """A model takes no text, and nothing that could be made up for it."""


class ExpectedOutput(NamedTuple):
    name: str
    logits: Any
    base_logits: Any
    fingerprints: set[bytes]  # of the tensors that the model did not have to round
    sketches: dict[str, Any]  # of the parameters that the probes did not reach


def run(inputs: Inputs, dtype: str, progress: Callable[[str], None]) -> Verification:
    with loading.run_quietly():
        config, tokenizer = loading.load_config(inputs.model), loading.load_tokenizer(inputs.model)
        with loading.explain_errors(f"The tokenizer or the chat template of {inputs.model.label} fails"):
            positions = getattr(config, "max_position_embeddings", getattr(config, "max_target_positions", None))
            sequences = probes.build_probes(tokenizer, inputs.rows, positions)
        trial = _Trial(inputs, dtype, progress, config, tokenizer, sequences)
        reference, not_run = None, None
        try:
            reference = trial.run_reference()
        except NotRunError as error:
            not_run = str(error)
        found = trial.check(reference)
    problems = (*find_lost_tokens(inputs), *found.problems)
    return judge(replace(found, problems=problems, not_run=found.not_run or not_run))


@dataclass
class _Trial:
    inputs: Inputs
    dtype: str
    progress: Callable[[str], None]
    config: Any
    tokenizer: Any
    sequences: list[list[int]]

    def load(self, checkpoint: Checkpoint, adapter: Checkpoint | None = None) -> tuple[Any, dict[str, Any]]:
        gc.collect()  # modules hold cycles, which would keep the previous model alive
        self.progress(f"Running {checkpoint.label}")
        return loading.load_model(checkpoint, self.dtype, self.config, adapter)

    def predict(self, model: Any, label: str) -> Any:
        if model.main_input_name == "input_ids":
            with loading.explain_errors(f"transformers cannot run {label} on text"):
                return probes.predict(model, self.sequences)
        try:
            with loading.explain_errors(f"it fails on made-up {model.main_input_name}"):
                return probes.predict(model, self.sequences)
        except WeightsmithError as error:  # the fault is more likely in our input than in the model
            raise NotRunError(f"{label} was not run, since {error}") from error

    def run_reference(self) -> ExpectedOutput | None:
        _, base, adapter, against = self.inputs
        if base and adapter:
            found = self._run_unmerged(base, adapter)
        elif against:
            base_logits = self.predict(self.load(base)[0], base.label) if base else None
            model, keys = self.load(against)
            if lacking := sorted(keys["missing_keys"]):
                raise WeightsmithError(f"{against.label} is no reference, since it lacks {abridge(lacking)}.")
            with weights.find_unreached(model) as unreached:
                logits = self.predict(model, against.label)
            sketches = weights.sketch(model, unreached)
            found = ExpectedOutput(against.name, logits, base_logits, scores.fingerprint_all(model), sketches)
        else:
            return None
        if not all(logits is None or logits.isfinite().all() for logits in (found.logits, found.base_logits)):
            raise WeightsmithError(f"{found.name} is no reference, since its logits or its base's hold NaN or Inf.")
        return found

    def _run_unmerged(self, base: Checkpoint, adapter: Checkpoint) -> ExpectedOutput:
        model, _ = self.load(base, adapter)
        loading.fit_rows(model, adapter)
        if type(model).__name__.endswith("ForSequenceClassification"):  # training scripts set it, as they do the labels
            model.config.pad_token_id = getattr(self.config, "pad_token_id", None)
        with weights.find_unreached(model) as unreached:
            before = self.predict(model, base.label)
        unchanged, untrained = scores.fingerprint_all(model), weights.sketch(model, unreached)
        model = loading.with_adapter(model, adapter)
        after = self.predict(model, adapter.label)
        if after.shape != before.shape:
            raise WeightsmithError(f"{adapter.label} adds virtual tokens, so no merged model can match it.")
        with loading.explain_errors(f"PEFT cannot merge {adapter.label}"):
            sketches = weights.sketch(model.merge_and_unload(), unreached) if unreached else {}
        is_idle = all(sketch.equal(untrained[name]) for name, sketch in sketches.items())
        if is_idle and scores.score(after, before).kl <= ARITHMETIC_NOISE:
            raise WeightsmithError(
                f"In PEFT, {adapter.label} changes nothing in the output of {base.label}, so there is nothing to "
                "compare with. Is it untrained, or for another base?"
            )
        return ExpectedOutput("PEFT's unmerged model", after, before, unchanged, sketches)

    def check(self, reference: ExpectedOutput | None) -> Verification:
        checkpoint = self.inputs.model
        model, keys = self.load(checkpoint)
        lists = keys["missing_keys"], keys["unexpected_keys"], [name for name, *_ in keys["mismatched_keys"]]
        missing, unexpected, misshapen = (tuple(sorted(names)) for names in lists)
        found = Verification(
            checkpoint.name, type(model).__name__, missing, unexpected, misshapen, None, None, None, (), ()
        )
        if broken := weights.list_not_finite(model):
            found = replace(found, problems=(f"These weights hold NaN or Inf: {abridge(fold_names(broken))}.",))
        if misshapen:
            return found
        try:
            with weights.find_unreached(model) as unreached:
                logits = self.predict(model, checkpoint.label)
        except NotRunError as error:
            return replace(found, not_run=str(error))
        found = replace(found, unreached=tuple(unreached))
        if not logits.isfinite().all():
            return replace(found, finite=False)
        found = replace(found, finite=True)
        if (
            getattr(self.tokenizer, "chat_template", None)
            and model.main_input_name == "input_ids"
            and model.can_generate()
            and not self.config.is_encoder_decoder
        ):
            with loading.explain_errors(f"A chat with {checkpoint.label} fails"):
                found = replace(found, chat=probes.run_chat_turn(model, self.tokenizer))
        return self._compare(found, model, logits, reference) if reference else found

    def _compare(self, found: Verification, model: Any, logits: Any, reference: ExpectedOutput) -> Verification:
        if logits.shape != reference.logits.shape:
            text = f"It predicts {logits.shape[1]:,} tokens, and {reference.name} {reference.logits.shape[1]:,}."
            found = replace(found, warnings=(f"{text} Those that both have are compared.",))
        stored = (t for side in (self.inputs.model, self.inputs.against) if side for t in side.tensors.values())
        dtypes = {tensor.dtype.name for tensor in stored if tensor.is_float and tensor.dtype not in FLOAT8}
        if differing := weights.list_differing(model, reference.sketches, dtypes):
            text = f"These weights were not run, and differ from those of {reference.name} by more than rounding"
            found = replace(found, problems=(*found.problems, f"{text}: {abridge(fold_names(differing))}."))
        has_base = reference.base_logits is not None
        comparison = Comparison(
            reference.name,
            len(logits),
            scores.score(reference.logits, logits),
            scores.measure_rounding_noise(model, self.sequences, logits, reference.fingerprints, dtypes),
            scores.score(reference.logits, reference.base_logits) if has_base else None,
            scores.measure_effect(reference.logits, reference.base_logits, logits) if has_base else None,
        )
        return replace(found, comparison=comparison)

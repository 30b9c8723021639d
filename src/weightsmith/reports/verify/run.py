"""One verification. Each model is loaded, probed and dropped before the next."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.kernels.dtypes import FLOAT8
from weightsmith.reports.verify import loading, probes, scores
from weightsmith.reports.verify.inputs import Inputs
from weightsmith.reports.verify.judgement import ARITHMETIC_NOISE, find_lost_tokens, judge
from weightsmith.reports.verify.result import Comparison, Verification


class ExpectedOutput(NamedTuple):
    name: str
    logits: Any
    base_logits: Any
    fingerprints: set[bytes]  # of the tensors that the model did not have to round


def run(inputs: Inputs, dtype: str, progress: Callable[[str], None]) -> Verification:
    with loading.run_quietly():
        config, tokenizer = loading.load_config(inputs.model), loading.load_tokenizer(inputs.model)
        with loading.explain_errors(f"The tokenizer or the chat template of {inputs.model.label} fails"):
            sequences = probes.build_probes(tokenizer, inputs.rows, getattr(config, "max_position_embeddings", None))
        trial = _Trial(inputs, dtype, progress, config, tokenizer, sequences)
        found = trial.check(trial.run_reference())
    return judge(replace(found, problems=tuple(find_lost_tokens(inputs))))


@dataclass
class _Trial:
    inputs: Inputs
    dtype: str
    progress: Callable[[str], None]
    config: Any
    tokenizer: Any
    sequences: list[list[int]]

    def load(self, checkpoint: Checkpoint) -> tuple[Any, dict[str, Any]]:
        gc.collect()  # modules hold cycles, which would keep the previous model alive
        self.progress(f"Running {checkpoint.label}")
        return loading.load_model(checkpoint, self.dtype, self.config)

    def predict(self, model: Any, label: str) -> Any:
        with loading.explain_errors(f"transformers cannot run {label} on text"):
            return probes.predict(model, self.sequences)

    def run_reference(self) -> ExpectedOutput | None:
        _, base, adapter, against = self.inputs
        if base and adapter:
            found = self._run_unmerged(base, adapter)
        elif against:
            base_logits = self.predict(self.load(base)[0], base.label) if base else None
            model, keys = self.load(against)
            if lacking := sorted(keys["missing_keys"]):
                raise WeightsmithError(f"{against.label} is no reference, since it lacks {abridge(lacking)}.")
            logits = self.predict(model, against.label)
            found = ExpectedOutput(against.name, logits, base_logits, scores.fingerprint_all(model))
        else:
            return None
        if not all(logits is None or logits.isfinite().all() for logits in (found.logits, found.base_logits)):
            raise WeightsmithError(f"{found.name} is no reference, since its logits or its base's hold NaN or Inf.")
        return found

    def _run_unmerged(self, base: Checkpoint, adapter: Checkpoint) -> ExpectedOutput:
        model, _ = self.load(base)
        loading.fit_rows(model, adapter)
        before, unchanged = self.predict(model, base.label), scores.fingerprint_all(model)
        after = self.predict(loading.with_adapter(model, adapter), adapter.label)
        if after.shape != before.shape:
            raise WeightsmithError(f"{adapter.label} adds virtual tokens, so no merged model can match it.")
        if scores.score(after, before).kl <= ARITHMETIC_NOISE:
            raise WeightsmithError(
                f"In PEFT, {adapter.label} changes nothing in the output of {base.label}, so there is nothing to "
                "compare with. Is it untrained, or for another base?"
            )
        return ExpectedOutput("PEFT's unmerged model", after, before, unchanged)

    def check(self, reference: ExpectedOutput | None) -> Verification:
        checkpoint = self.inputs.model
        model, keys = self.load(checkpoint)
        lists = keys["missing_keys"], keys["unexpected_keys"], [name for name, *_ in keys["mismatched_keys"]]
        missing, unexpected, misshapen = (tuple(sorted(names)) for names in lists)
        found = Verification(
            checkpoint.name, type(model).__name__, missing, unexpected, misshapen, None, None, None, (), ()
        )
        if misshapen or (model.main_input_name != "input_ids" and not reference):
            return found
        logits = self.predict(model, checkpoint.label)
        if not logits.isfinite().all():
            return replace(found, finite=False)
        found = replace(found, finite=True)
        if (
            getattr(self.tokenizer, "chat_template", None)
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

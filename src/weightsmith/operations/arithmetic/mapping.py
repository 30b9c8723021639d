"""`map`: the user's function of each tensor of several models."""

from collections.abc import Sequence
from fractions import Fraction

from weightsmith.checkpoint import Checkpoint
from weightsmith.operations.arithmetic.linear import Term, combine
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.user_functions import UserFunction


def map_tensors(user: UserFunction, models: Sequence[Checkpoint], exclude: Sequence[str]) -> Checkpoint:
    """Line the models up as for a sum in which only the first counts, so that it gives the kind and the tokens."""

    def call(name: str, *tensors: Tensor) -> Tensor:
        return user.call_lazily(name, tensors, {})

    terms = [Term(Fraction(number == 0), model) for number, model in enumerate(models)]
    result, _ = combine(terms, exclude, template_source=0, function=call)
    inputs = {f"model{number}": model for number, model in enumerate(models, 1)}
    return result.with_step("map", {"function": user.name, "exclude": list(exclude)}, inputs)

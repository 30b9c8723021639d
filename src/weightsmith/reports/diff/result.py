"""What `diff` found."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, NamedTuple

from weightsmith.errors import pluralise
from weightsmith.history import Note
from weightsmith.reports.diff.distance import Distance, sum_distances
from weightsmith.reports.diff.settings import Setting
from weightsmith.reports.diff.tokens import MovedToken, TokenChanges
from weightsmith.reports.folding import fold_names
from weightsmith.reports.wording import figure, percent
from weightsmith.tensors.boxes import Shape


class TensorDiff(NamedTuple):
    shapes: tuple[Shape, Shape]
    dtypes: tuple[str, str]
    distance: Distance | None  # None where the shapes leave nothing to compare


@dataclass(frozen=True, repr=False)
class Diff:
    a: str
    b: str
    tolerance: float
    tensors: Mapping[str, TensorDiff]  # those that both sides have
    only_in_a: tuple[str, ...]
    only_in_b: tuple[str, ...]
    tokens: TokenChanges
    moved_tokens: tuple[MovedToken, ...]
    settings: tuple[Setting, ...]
    notes: tuple[Note, ...]

    @cached_property
    def distances(self) -> dict[str, Distance]:
        return {name: tensor.distance for name, tensor in self.tensors.items() if tensor.distance}

    @cached_property
    def overall(self) -> Distance:
        return self.distance_of(self.distances)

    @cached_property
    def changed(self) -> list[str]:
        """The tensors whose values differ by more than the tolerance."""
        return [name for name, distance in self.distances.items() if distance.exceeds(self.tolerance)]

    @cached_property
    def reshaped(self) -> list[str]:
        return [name for name, tensor in self.tensors.items() if tensor.shapes[0] != tensor.shapes[1]]

    @property
    def same_weights(self) -> bool:
        return not (self.changed or self.reshaped or self.only_in_a or self.only_in_b)

    @property
    def same(self) -> bool:
        return self.same_weights and not self.settings and not any(self.tokens)

    def distance_of(self, names: Iterable[str]) -> Distance:
        return sum_distances(self.distances[name] for name in names)

    @property
    def verdict(self) -> str:
        whole, compared = self.overall, pluralise(len(self.distances), "tensor")
        if self.changed:
            size = f", by {percent(whole.relative_norm)} of the weights' norm" if whole.relative_norm else ""
            values = f"{len(self.changed):,} of {compared} changed{size}"
        elif whole.changed:
            values = f"{compared} within {self.tolerance:g} (largest error {figure(whole.largest_error)})"
        else:
            values = f"{compared} equal in every value" if self.distances else "no tensor in common"
        others = (
            (len(self.only_in_a), "tensor", "only in A"),
            (len(self.only_in_b), "tensor", "only in B"),
            (len(self.reshaped), "tensor", "of another shape"),
            (len(self.tokens.only_in_a), "token", "only in A"),
            (len(self.tokens.only_in_b), "token", "only in B"),
            (len(self.tokens.other_ids), "token", "at another id"),
            (len(self.settings), "setting", "changed"),
            (whole.not_finite_a, "value", "not finite in A"),
            (whole.not_finite_b, "value", "not finite in B"),
        )
        findings = [values, *(f"{pluralise(count, noun)} {what}" for count, noun, what in others if count)]
        return f"{'Same' if self.same else 'Different'}: {'; '.join(findings)}."

    @property
    def findings(self) -> list[Note]:
        """Every difference but those in values and settings, with repeated layers folded."""
        shapes = fold_names(self.reshaped, lambda name: self.tensors[name].shapes)
        recast = dict.fromkeys(" -> ".join(t.dtypes) for t in self.tensors.values() if t.dtypes[0] != t.dtypes[1])
        lists: dict[str, Iterable[str]] = {
            "tensors only in A": fold_names(self.only_in_a),
            "tensors only in B": fold_names(self.only_in_b),
            "other shapes": (
                "{} {} -> {}".format(pattern, *map(list, self.tensors[names[0]].shapes))
                for pattern, names in shapes.items()
            ),
            "not finite in A": fold_names(name for name, distance in self.distances.items() if distance.not_finite_a),
            "not finite in B": fold_names(name for name, distance in self.distances.items() if distance.not_finite_b),
            "tokens only in A": self.tokens.only_in_a,
            "tokens only in B": self.tokens.only_in_b,
            "tokens at other ids, compared by text": self.tokens.other_ids,
            "other dtypes, compared by value": recast,
        }
        return [*(Note(text, names) for text, found in lists.items() if (names := tuple(found))), *self.notes]

    def to_dict(self) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in ("a", "b", "same", "same_weights", "verdict", "tolerance")},
            **{name: list(getattr(self, name)) for name in ("only_in_a", "only_in_b", "changed", "reshaped")},
            "overall": self.overall.to_dict(),
            "tensors": {
                name: {"shapes": shapes, "dtypes": dtypes, **(distance.to_dict() if distance else {})}
                for name, (shapes, dtypes, distance) in self.tensors.items()
            },
            "tokens": self.tokens._asdict(),
            "moved_tokens": [token._asdict() for token in self.moved_tokens],
            "settings": [setting._asdict() for setting in self.settings],
            "notes": [asdict(note) for note in self.notes],
        }

    def to_html(self) -> str:
        """Render one page that needs no other file and no network."""
        from weightsmith.reports.diff.page import render_page  # spares other uses the import of Jinja

        return render_page(self)

    def __repr__(self) -> str:
        return f"<Diff {self.verdict}>"

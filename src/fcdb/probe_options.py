"""The options of a probe on any column."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypedDict, get_args

from fcdb.errors import UsageError
from fcdb.keywords import require_count, require_name, short_list
from fcdb.store.captures import MAX_LAYERS, Layers, Site

Method = Literal["logistic", "ridge", "mass_mean"]
Task = Literal["classification", "regression"]
MAX_PERMUTATIONS = 9999


class ProbeKeywords(TypedDict, total=False):
    task: Task | None
    site: Site | None
    readout: str | None
    run: str | Sequence[str] | None
    layers: Layers | None
    where: str | None
    test_column: str | None
    test_where: str | None
    name: str | None
    permutations: int
    max_rows: int
    seed: int
    save: bool
    scheduler: str | None


@dataclass(frozen=True)
class ProbeOptions:
    method: str | None = None
    groups: str | Sequence[str] | None = None
    task: Task | None = None
    site: Site | None = None
    readout: str | None = None
    run: str | Sequence[str] | None = None
    layers: Layers | None = None
    where: str | None = None
    test_column: str | None = None
    test_where: str | None = None
    name: str | None = None
    permutations: int = 199
    max_rows: int = 10_000
    seed: int = 0
    save: bool = True
    scheduler: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.method, str):
            object.__setattr__(self, "method", self.method.replace("-", "_"))
        for option, choices in (("method", get_args(Method)), ("task", get_args(Task))):
            if (value := getattr(self, option)) not in (None, *choices):
                raise UsageError(
                    f"There is no {option} {value!r}. Choose from {', '.join(choices)}."
                )
        limits = {
            "permutations": (0, MAX_PERMUTATIONS),
            "max_rows": (10, 10**7),
            "seed": (0, 2**32),
        }
        for option, (least, most) in limits.items():
            require_count(option, value := getattr(self, option), least=least, most=most)
            object.__setattr__(self, option, int(value))
        if isinstance(self.layers, Iterator):  # It is read once for each experiment.
            object.__setattr__(self, "layers", short_list("layers", self.layers, MAX_LAYERS))
        if self.name is not None:
            require_name(self.name)

    def names(self, option: Literal["groups", "run"]) -> list[str]:
        """Return an option that takes one name or several, as a list."""
        value = getattr(self, option)
        names = [] if value is None else value if isinstance(value, list | tuple) else [value]
        if not all(isinstance(name, str) for name in names):
            raise UsageError(
                f"{option} takes a name or a list of names. To use values of your own, store "
                "them with exp.save."
            )
        return list(names)

"""Recording a view's calls as Python as it makes them, so that the code shown is the code run."""

from typing import Any


class Recorded:
    """A value with the expression that gave it. Attributes, items and calls extend both."""

    def __init__(self, value: Any, source: str) -> None:
        self._value, self._source = value, source

    def __repr__(self) -> str:
        return self._source

    def __getattr__(self, name: str) -> "Recorded":
        return Recorded(getattr(self._value, name), f"{self}.{name}")

    def __getitem__(self, key: Any) -> "Recorded":
        return Recorded(self._value[_value_of(key)], f"{self}[{key!r}]")

    def __call__(self, *arguments: Any, **keywords: Any) -> "Recorded":
        """Call the value. Keywords that are None are left out, since that is their default."""
        given = {name: value for name, value in keywords.items() if value is not None}
        values = {name: _value_of(value) for name, value in given.items()}
        texts = [*map(repr, arguments), *(f"{name}={value!r}" for name, value in given.items())]
        result = self._value(*map(_value_of, arguments), **values)
        return Recorded(result, f"{self}({', '.join(texts)})")


def _value_of(given: Any) -> Any:
    return given._value if isinstance(given, Recorded) else given


class Script:
    """The lines of Python that reproduce a view, and the values of their variables.

    >>> script = Script()
    >>> script.keep("words", Recorded("a b", "text").split(" ", maxsplit=None))
    ['a', 'b']
    >>> script.keep("first", script["words"][0].upper())
    'A'
    >>> print(script)
    words = text.split(' ')
    first = words[0].upper()
    """

    def __init__(self) -> None:
        self._imports: dict[str, None] = {}
        self._lines: list[str] = []
        self._values: dict[str, Any] = {}

    def module(self, module: Any, name: str) -> Recorded:
        """Add an import of `module` as `name`, and return the module."""
        alias = "" if name == module.__name__ else f" as {name}"
        self._imports[f"import {module.__name__}{alias}"] = None
        return Recorded(module, name)

    def keep(self, name: str, expression: Recorded) -> Any:
        """Add a line that assigns `expression` to `name`, and return its plain value."""
        self._lines.append(f"{name} = {expression}")
        self._values[name] = expression._value
        return expression._value

    def __getitem__(self, name: str) -> Recorded:
        return Recorded(self._values[name], name)

    def __str__(self) -> str:
        return "\n".join([*self._imports, "", *self._lines]).strip()

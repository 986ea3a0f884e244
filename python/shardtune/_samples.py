"""A view of the training samples, as text and as HTML."""

import html
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Sample:
    """A sample as the model gets it, with its template. A preference makes two, one for each side."""

    index: int
    parts: list[tuple[str, bool]]
    """Its text in pieces, each with whether it is trained."""
    tokens: int
    trained_tokens: int
    side: str | None
    """`chosen` or `rejected`, for a preference."""
    label: str | None
    """For classification and regression."""

    @property
    def text(self) -> str:
        return "".join(text for text, _ in self.parts)

    @property
    def trained(self) -> list[str]:
        """The pieces of the text that are trained."""
        return [text for text, is_trained in self.parts if is_trained]

    def _title(self) -> str:
        what = f"{self.trained_tokens} trained" if self.label is None else f"label {self.label}"
        return f"sample {self.index}{f', {self.side}' if self.side else ''}: {self.tokens} tokens, {what}"

    def __str__(self) -> str:
        marked = "".join(f"⟦{text}⟧" if is_trained else text for text, is_trained in self.parts)
        return f"--- {self._title()} ---\n{marked}"

    def _repr_html_(self) -> str:
        marked = "".join(("<mark>{}</mark>" if trained else "{}").format(html.escape(t)) for t, trained in self.parts)
        return f'<b>{html.escape(self._title())}</b><pre style="white-space: pre-wrap">\n{marked}</pre>'


class Samples:
    """Some training samples, and facts about them all. Print it, or leave it as a notebook cell's value."""

    def __init__(self, report: Mapping[str, Any]) -> None:
        self.train: dict[str, Any] = report["train"]
        """The counts `samples`, `tokens` and `trained_tokens`, the `longest` sample, and ranges of `lengths`."""
        self.validation: dict[str, Any] | None = report["validation"]
        """Likewise, if there is validation data."""
        self.chosen: dict[str, str] = report["chosen"]
        """The format and the columns that were read."""
        self.problems: list[str] = [problem["text"] for problem in report["problems"]]
        """What was cut or skipped, or is in both sets."""
        self.findings: list[dict[str, Any]] | None = report["findings"]
        """Duplicates, contradictions and outliers, each with `text`, `advice` and `examples`. None with an offset."""
        self._shown = [
            Sample(
                index=sample["index"],
                parts=[(part["text"], part["trained"]) for part in sample["parts"]],
                tokens=sample["tokens"],
                trained_tokens=sample["trained_tokens"],
                side=sample["side"],
                label=sample["label"],
            )
            for sample in report["samples"]
        ]

    def __len__(self) -> int:
        return len(self._shown)

    def __getitem__(self, index: int) -> Sample:
        return self._shown[index]

    def __iter__(self) -> Iterator[Sample]:
        return iter(self._shown)

    def _summary(self) -> list[str]:
        sets = {"train": self.train, "validation": self.validation}
        counts = "{}: {samples:,} samples, {tokens:,} tokens ({trained_tokens:,} trained)"
        found = [finding["text"] for finding in self.findings or [] if finding["kind"] != "shared"]
        return [counts.format(name, **sizes) for name, sizes in sets.items() if sizes] + self.problems + found

    def __repr__(self) -> str:
        return "\n\n".join(["\n".join(self._summary()), *map(str, self)])

    def _repr_html_(self) -> str:
        summary = "<br>".join(map(html.escape, self._summary()))
        # The classes keep MathJax away from a text's dollar signs.
        shown = "".join(sample._repr_html_() for sample in self)
        return f'<div class="tex2jax_ignore mathjax_ignore"><p>{summary}</p>{shown}</div>'

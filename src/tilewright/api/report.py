"""What the compiler did to a kernel, for people and for programs."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from html import escape
from textwrap import indent
from typing import Any


@dataclass(frozen=True, repr=False)
class Report:
    name: str
    notes: tuple[str, ...]
    """The scheduler's decisions and their reasons."""
    trace: str
    """The schedule's steps, as Python."""
    intrinsics: tuple[str, ...]
    schedule_tree: str
    copies: Mapping[str, Mapping[str, int]]
    """The bytes that each copy block reads in one call, by `source->destination` memory."""
    workspace_bytes: int
    threads: int
    trials: int = 0
    """The number of measurements behind this schedule."""

    @property
    def traffic(self) -> dict[str, int]:
        """The same for all copy blocks together."""
        return dict(sum(map(Counter, self.copies.values()), Counter[str]()))

    def to_dict(self) -> dict[str, Any]:
        """The same facts, ready for JSON."""
        return vars(self) | {
            "notes": list(self.notes),
            "intrinsics": list(self.intrinsics),
            "traffic": self.traffic,
            "copies": {name: dict(links) for name, links in self.copies.items()},
        }

    def __repr__(self) -> str:
        facts = "\n".join(f"{label:12}{value}" for label, value in self._facts())
        notes = "\n".join(f"- {note}" for note in self.notes)
        sections = [(f"Kernel {self.name}", facts), ("Decisions", notes), *self._listings()]
        return "\n\n".join(f"{title}\n{indent(text.rstrip(), '  ')}" for title, text in sections if text.strip())

    def _repr_html_(self) -> str:
        cell = 'style="text-align: left"'
        rows = "".join(
            f"<tr><th {cell}>{label}</th><td {cell}>{escape(text)}</td></tr>" for label, text in self._facts()
        )
        notes = "".join(f"<li>{escape(note)}</li>" for note in self.notes)
        listings = "".join(
            f"<details><summary>{title}</summary><pre>{escape(text)}</pre></details>"
            for title, text in self._listings()
            if text.strip()
        )
        heading = f"<h4>Kernel <code>{escape(self.name)}</code></h4>"
        return f"<div>{heading}<table>{rows}</table><ul>{notes}</ul>{listings}</div>"

    def _facts(self) -> list[tuple[str, str]]:
        traffic = ", ".join(f"{link} {byte_count(count)}" for link, count in self.traffic.items())
        return [
            ("intrinsics", ", ".join(self.intrinsics) or "none"),
            ("threads", f"up to {self.threads}" if self.threads > 1 else "1"),
            ("workspace", byte_count(self.workspace_bytes)),
            ("traffic", traffic or "no copies"),
            *[("trials", str(self.trials))] * bool(self.trials),
        ]

    def _listings(self) -> list[tuple[str, str]]:
        return [("Steps", self.trace), ("Schedule tree", self.schedule_tree)]


def byte_count(count: int) -> str:
    for power, unit in (30, "GiB"), (20, "MiB"), (10, "KiB"):
        if count >> power > 0:
            return f"{count / (1 << power):.1f} {unit}"
    return f"{count} bytes"

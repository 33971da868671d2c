"""A timeline: what each rank did and when, as plain data."""

import json
import math
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

FORWARD = "forward"
BACKWARD = "backward"
INPUT_GRADIENT = "input_gradient"
WEIGHT_GRADIENT = "weight_gradient"

# The letters of torch's own printed schedules.
LETTERS = {FORWARD: "F", BACKWARD: "B", INPUT_GRADIENT: "I", WEIGHT_GRADIENT: "W"}

# The weight gradient still needs the activations, so the input gradient frees none.
_CHANGE_IN_LIVE = {FORWARD: 1, BACKWARD: -1, INPUT_GRADIENT: 0, WEIGHT_GRADIENT: -1}


class Span(NamedTuple):
    """One piece of work on one rank."""

    rank: int
    stage: int
    microbatch: int
    kind: str
    start: float
    end: float


@dataclass(frozen=True, repr=False)
class Timeline:
    """The work of a pipeline's ranks, from :func:`simulate` or a :class:`Recorder`.

    Attributes:
        spans: Named tuples ``(rank, stage, microbatch, kind, start, end)``, rank by rank, in
            the order of execution. ``rank`` counts within the pipeline. ``kind`` is
            ``"forward"``, ``"backward"``, or one half of a split backward: ``"input_gradient"``
            or ``"weight_gradient"``. ``pandas.DataFrame(timeline.spans)`` makes a table of them.
        schedule: The schedule's name, such as ``"1F1B"``.
        origin: For a recording, the moment that its times count from, in seconds since the
            epoch. ``None`` for a simulation.
    """

    spans: tuple[Span, ...]
    schedule: str = ""
    origin: float | None = None

    @property
    def measured(self) -> bool:
        """Whether it was recorded, in seconds. Simulated times have the unit of the costs."""
        return self.origin is not None

    @property
    def ranks(self) -> tuple[int, ...]:
        """The ranks that have work in it, in ascending order."""
        return tuple(sorted({span.rank for span in self.spans}))

    @property
    def duration(self) -> float:
        """The time from the first start to the last end."""
        if not self.spans:
            return 0.0
        return max(span.end for span in self.spans) - min(span.start for span in self.spans)

    @property
    def idle_fraction(self) -> float:
        """The share of ranks × duration in which no work runs, from 0 to 1. This is the bubble."""
        available = len(self.ranks) * self.duration
        busy = math.fsum(span.end - span.start for span in self.spans)
        return max(0.0, (available - busy) / available) if available else 0.0

    @property
    def peak_live_activations(self) -> tuple[int, ...]:
        """For each rank, the most forward passes that awaited their backward pass at once.

        The unit is one microbatch in one stage, so it halves in size when the same model is cut
        into twice as many stages. A split backward frees it with the weight gradient.
        """
        live: Counter[int] = Counter()
        peak: Counter[int] = Counter()
        for span in self.spans:
            live[span.rank] += _CHANGE_IN_LIVE[span.kind]
            peak[span.rank] = max(peak[span.rank], live[span.rank])
        return tuple(peak[rank] for rank in sorted(peak))

    @classmethod
    def merge(cls, timelines: Iterable["Timeline"]) -> "Timeline":
        """Put the recordings of one replica's ranks on one clock, with the first start at 0.

        Ranks on one machine share a clock. Between machines, the result is as good as their
        clock synchronisation.
        """
        parts = _checked_parts(timelines)
        origin = min((p.origin for p in parts if p.origin is not None), default=None)
        spans: list[Span] = []
        for part in parts:
            shift = (part.origin or 0.0) - (origin or 0.0)
            spans += (s._replace(start=s.start + shift, end=s.end + shift) for s in part.spans)
        spans.sort(key=lambda span: span.rank)
        return cls(tuple(spans), parts[0].schedule, origin)

    def save_perfetto(self, path: str | os.PathLike[str]) -> None:
        """Write a JSON trace, with a track for each rank, to open at https://ui.perfetto.dev.

        One unit of simulated time is shown as a millisecond.
        """
        microseconds = 1e6 if self.measured else 1e3
        title = f"{self.schedule} ({'measured' if self.measured else 'simulated'})".strip()
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": title}}
        ]
        # Perfetto keeps id 0 for the kernel's idle thread, and takes tid == pid as the main one.
        for rank in self.ranks:
            name = {"name": f"rank {rank}"}
            events.append(
                {"ph": "M", "name": "thread_name", "pid": 1, "tid": rank + 2, "args": name}
            )
        for span in self.spans:
            # Whole nanoseconds, or rounding makes neighbours overlap, and Perfetto drops one.
            start, end = (round(t * microseconds, 3) for t in (span.start, span.end))
            events.append(
                {
                    "ph": "X",
                    "name": f"{LETTERS[span.kind]}{span.microbatch}",
                    "cat": span.kind,
                    "pid": 1,
                    "tid": span.rank + 2,
                    "ts": start,
                    "dur": round(end - start, 3),
                    "args": {"stage": span.stage, "microbatch": span.microbatch},
                }
            )
        Path(path).write_text(json.dumps({"traceEvents": events}), encoding="utf-8")

    def __repr__(self) -> str:
        source, unit = ("measured", " s") if self.measured else ("simulated", "")
        return (
            f"<Timeline of {self.schedule or 'a pipeline'}, {source}: {len(self.spans)} spans on "
            f"{len(self.ranks)} ranks, duration {self.duration:.4g}{unit}, "
            f"{self.idle_fraction:.1%} idle>"
        )


def _checked_parts(timelines: Iterable[Timeline]) -> list[Timeline]:
    if not isinstance(timelines, Iterable):
        raise TypeError(f"merge needs a list with a Timeline for each rank, not {timelines!r}.")
    parts = list(timelines)
    if not parts:
        raise ValueError("merge got no timelines. Pass one for each rank of the pipeline.")
    for part in parts:
        if not isinstance(part, Timeline):
            raise TypeError(
                f"merge needs Timelines, but got a {type(part).__name__}. "
                "Return recorder.timeline() from each rank."
            )
    if len(sources := {(part.schedule, part.measured) for part in parts}) > 1:
        names = ", ".join(f"{n} ({'measured' if m else 'simulated'})" for n, m in sorted(sources))
        raise ValueError(f"The timelines are from different runs: {names}. Merge each run alone.")
    holders = Counter(rank for part in parts for rank in part.ranks)
    if twice := [rank for rank, count in holders.items() if count > 1]:
        raise ValueError(
            f"{holders[twice[0]]} of the timelines hold pipeline rank {twice[0]}. Each replica "
            "has a pipeline of its own, so merge the ranks of one replica at a time."
        )
    return parts

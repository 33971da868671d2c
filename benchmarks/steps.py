"""The ways to run one step of the benchmark's model on two ranks."""

import copy
from collections import OrderedDict
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.nn import functional as F

from benchmarks import orders
from benchmarks.rounds import meet, now
from pipeparity import Recorder, ShapeGuard, pad_batch, simulate
from pipeparity.samples.model import LanguageModel

ROWS, TOKENS, WIDTH, BLOCKS, VOCABULARY = 64, 64, 256, 4, 96
RATE = 1e-4
# The embedding and one attention part, two blocks' worth, and the rest: equal work for both ranks.
WRAPPED_CUTS = (0, 2, 6, 10)
Step = Callable[[], object]


def _loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")


class _Shift(nn.Module):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.by = nn.Parameter(torch.zeros((), device=device))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.by


class Workload:
    """One model and one batch. Each method returns a function that runs a step on this rank."""

    def __init__(self, device: torch.device, tiny: bool = False) -> None:
        torch.manual_seed(0)
        self.device = device
        self.tokens, self.width = (4, 8) if tiny else (TOKENS, WIDTH)
        self.model = LanguageModel(VOCABULARY, self.width, BLOCKS, context=self.tokens).to(device)
        self.inputs, self.targets = torch.randint(VOCABULARY, (2, ROWS, self.tokens)).to(device)

    def pieces(self, microbatches: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
        inputs, targets = self.inputs.chunk(microbatches), self.targets.chunk(microbatches)
        return list(zip(inputs, targets, strict=True))

    def unsplit(self, cores: int, microbatches: int) -> Step:
        """The whole model on each of ``cores`` ranks, which share the rows and never talk."""
        pieces = self.pieces(microbatches)
        own = pieces[dist.get_rank() :: cores] if dist.get_rank() < cores else []

        def step() -> None:
            self.model.zero_grad()
            for inputs, targets in own:
                _loss(self.model(inputs), targets).backward()

        return step

    def without_messages(self, microbatches: int, meeting: bool) -> Step:
        """Each rank does its stage's work on made-up messages. They may meet after each one."""
        index, pieces = dist.get_rank(), self.pieces(microbatches)
        stage = self.model.stage(index, 2)
        hidden = torch.randn(*pieces[0][0].shape, self.width, device=self.device)

        def step() -> None:
            stage.zero_grad()
            for inputs, targets in pieces:
                if index:
                    _loss(stage(hidden.detach().requires_grad_()), targets).backward()
                else:
                    stage(inputs).backward(hidden)
                if meeting:
                    meet(self.device)

        return step

    def scheduled(self, name: str, microbatches: int) -> tuple[Any, list[Any]]:
        """Return a schedule and this rank's stages: torch's, "Wrapped" or "1F1B, N ahead"."""
        options = {"loss_fn": _loss, "scale_grads": False}
        if name == "Wrapped":
            layers = list(self.model.named_children())
            parts = [nn.Sequential(OrderedDict(layers[a:b])) for a, b in pairwise(WRAPPED_CUTS)]
            stages = self._stages(copy.deepcopy(parts), [0, 1, 0], microbatches)
            order = orders.wrapped(microbatches)
            return orders.schedule_of(order, stages, microbatches, **options), stages
        name, _, lead = name.removesuffix(" ahead").partition(", ")
        spans = simulate(name, ranks=2, microbatches=microbatches).spans
        places = [rank for _, rank in sorted({(span.stage, span.rank) for span in spans})]
        parts = [self.model.stage(i, len(places)) for i in range(len(places))]
        stages = self._stages(parts, places, microbatches)
        if lead:
            order = orders.ahead(int(lead), microbatches)
            return orders.schedule_of(order, stages, microbatches, **options), stages
        kind = getattr(pipelining, f"Schedule{name}")
        return kind(stages if len(stages) > 1 else stages[0], microbatches, **options), stages

    def pipelined(self, name: str, microbatches: int, extra: str = "") -> Step:
        """A schedule by itself, or with an ``extra``: "guarded", "recorded" or "AdamW"."""
        schedule, stages = self.scheduled(name, microbatches)
        module = nn.ModuleList(stage.submod for stage in stages)

        def bare(inputs: Any = self.inputs, targets: Any = self.targets) -> None:
            module.zero_grad()
            given = [inputs] if stages[0].is_first else []
            schedule.step(*given, target=targets, return_outputs=False)

        def recorded() -> None:
            with Recorder(schedule) as recorder:
                bare()
            recorder.timeline()

        if extra == "AdamW":
            optimizer = torch.optim.AdamW(module.parameters(), RATE)

            def trained() -> None:
                bare()
                optimizer.step()

            return trained
        if extra != "guarded":
            return recorded if extra == "recorded" else bare
        guard = ShapeGuard(stages, rows=ROWS, microbatches=microbatches)

        def guarded() -> None:
            inputs, targets = pad_batch(self.inputs, self.targets, rows=ROWS)
            guard.check(inputs, target=targets)
            tokens = (targets != -100).sum()
            dist.all_reduce(tokens)  # between the two ranks, as between two replicas
            bare(inputs, targets)
            for parameter in module.parameters():
                if parameter.grad is not None:
                    parameter.grad /= tokens

        return guarded

    def _stages(
        self, parts: list[nn.Sequential], places: list[int], microbatches: int
    ) -> list[Any]:
        count = len(parts)
        rows = ROWS // microbatches
        hidden, logits = (
            torch.zeros(rows, self.tokens, size, device=self.device, requires_grad=True)
            for size in (self.width, VOCABULARY)
        )
        shapes = [self.inputs[:rows], *[hidden] * (count - 1), logits]
        return [
            pipelining.PipelineStage(parts[i], i, count, self.device, shapes[i], shapes[i + 1])
            for i, place in enumerate(places)
            if place == dist.get_rank()
        ]

    def hollow(self, microbatches: int) -> Step:
        """1F1B with the same messages, but stages that compute next to nothing."""
        batch = torch.ones(ROWS, self.tokens, self.width, device=self.device)
        piece = batch[: ROWS // microbatches].clone().requires_grad_()
        module = _Shift(self.device)
        index = dist.get_rank()
        given = piece if index else piece.detach()
        stage = pipelining.PipelineStage(module, index, 2, self.device, given, piece)
        schedule = pipelining.Schedule1F1B(stage, microbatches, loss_fn=lambda x, _: x.sum())

        def step() -> None:
            schedule.step(*([] if index else [batch]), target=self.targets, return_outputs=False)

        return step

    def predict(self, microbatches: int, hollow: Callable[[], float]) -> float:
        """Return 1F1B's simulated seconds, from each layer's time with both ranks busy.

        ``hollow`` times a step without layers: what the schedule and its messages cost.
        """
        rows = ROWS // microbatches
        each_pass = hollow() / (2 * (microbatches + 1))
        passes = [self._layer_costs(rows) for _ in range(max(3, microbatches // 2))]
        layers = torch.tensor(passes, device=self.device).mean(0)  # (layers, forward or backward)
        # Cores differ in speed, so each rank's times stand for the stage that it runs.
        own = layers.split([len(self.model.stage(i, 2)) for i in (0, 1)])[dist.get_rank()]
        stages = layers.new_zeros(2, 2)
        stages[dist.get_rank()] = own.sum(0)
        dist.all_reduce(stages)
        forward, backward = (stages + each_pass).T.tolist()
        return simulate(
            "1F1B", ranks=2, microbatches=microbatches, forward=forward, backward=backward
        ).duration

    def _layer_costs(self, rows: int) -> list[list[float]]:
        layers, x = list(self.model.children()), self.inputs[:rows]
        costs, ends = [], []
        for layer in layers:
            start = now(self.device)
            y = _loss(layer(x), self.targets[:rows]) if layer is layers[-1] else layer(x)
            costs.append([now(self.device) - start])
            ends.append((x, y))
            x = y.detach().requires_grad_()
        gradient = None
        for cost, (x, y) in zip(reversed(costs), reversed(ends), strict=True):
            start = now(self.device)
            y.backward(gradient)
            cost.append(now(self.device) - start)
            gradient = x.grad
        return costs

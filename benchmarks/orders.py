"""Orders of passes that torch does not offer, run by torch's own runtime, on two ranks."""

from typing import Any

import torch.distributed as dist
from torch.distributed.pipelining.schedules import _Action, _PipelineScheduleRuntime

#: For each rank, its passes in torch's notation: ``2B5`` is stage 2, backward, microbatch 5.
Order = list[list[str]]


def ahead(lead: int, microbatches: int) -> Order:
    """1F1B whose first stage runs ``lead`` forward passes before a backward pass.

    torch's runs two, so either stage waits as soon as the other is late with one microbatch.
    """
    return [_alternating(0, lead, microbatches), _alternating(1, 1, microbatches)]


def wrapped(microbatches: int) -> Order:
    """Three stages: rank 0 holds a short first one and the last, and rank 1 the middle.

    The short stage's forward passes fill the time until the first microbatch comes round, and
    its backward passes the time while the last one goes back. So there is next to no bubble,
    and no backward pass is split, which costs extra work. Rank 1 runs ahead, for slack.
    """
    short = _alternating(0, microbatches, microbatches)
    last = _alternating(2, 1, microbatches)
    return [short[:microbatches] + last + short[microbatches:], _alternating(1, 4, microbatches)]


def _alternating(stage: int, lead: int, count: int) -> list[str]:
    passes = [f"{stage}F{i}" for i in range(min(lead, count))]
    for i in range(count):
        passes += [f"{stage}B{i}", *[f"{stage}F{i + lead}"] * (i + lead < count)]
    return passes


def schedule_of(order: Order, stages: list[Any], microbatches: int, **options: Any) -> Any:
    """Return a schedule that follows ``order``. The options are those of any schedule."""
    schedule = _PipelineScheduleRuntime(stages, microbatches, **options)
    actions = {rank: list(map(_Action.from_str, passes)) for rank, passes in enumerate(order)}
    schedule._prepare_schedule_with_comms(actions)
    # gloo moves a message only once its receive is posted, so post them all at the start. NCCL
    # runs messages in order, and a send would wait for ever behind such a receive.
    if dist.get_backend() == "gloo":
        own = schedule.pipeline_order_with_comms[dist.get_rank()]
        own.sort(key=lambda action: "RECV" not in str(action))
    return schedule

"""The benchmark's own orders may win a race only if they compute the same step."""

import torch
from torch.nn import functional as F

from benchmarks.pipeline import OWN_ORDERS
from benchmarks.steps import Workload
from pipeparity import launch


def gradients_of_each_order(device):
    torch.set_default_dtype(torch.float64)
    work, results = Workload(device, tiny=True), {}
    for setting in OWN_ORDERS:
        schedule, stages = work.scheduled(*setting)
        for _ in range(2):  # the second step reuses the buffers, and adds to the gradients
            schedule.step(*([work.inputs] if stages[0].is_first else []), target=work.targets)
        named = [pair for stage in stages for pair in stage.submod.named_parameters()]
        results[setting] = {name: p.grad.cpu() / 2 for name, p in named}
    logits = work.model(work.inputs)
    F.cross_entropy(logits.flatten(0, 1), work.targets.flatten(), reduction="sum").backward()
    return results, {name: p.grad.cpu() for name, p in work.model.named_parameters()}


def test_each_order_gives_the_gradients_of_one_process():
    (first, whole), (second, _) = launch(gradients_of_each_order, world_size=2)
    for setting in OWN_ORDERS:
        assert not first[setting].keys() & second[setting].keys()
        torch.testing.assert_close(first[setting] | second[setting], whole, rtol=0, atol=1e-10)

"""Let a model with ``sparse=True`` embeddings, and ``SparseAdam``, train as in one process.

Summing over replicas, sharding and clipping all need dense gradients. So the embeddings compute
dense ones, which have the same values, and ``SparseAdam`` gets them back in its own form.
"""

from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor


def use_dense_gradients(module: nn.Module) -> None:
    for layer in module.modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            layer.sparse = False


def feed_used_rows(optimizer: torch.optim.SparseAdam) -> None:
    """Before each step, keep only the rows of a gradient that are not all zero."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    if any(isinstance(weight, DTensor) for weight in weights):
        raise ValueError("SparseAdam cannot step sharded weights. Leave out --shard.")

    def to_sparse(*_: Any) -> None:
        for weight in weights:
            if weight.grad is not None:
                weight.grad = weight.grad.to_sparse(sparse_dim=1)

    def to_dense(*_: Any) -> None:
        for weight in weights:
            if weight.grad is not None:
                weight.grad = weight.grad.to_dense()
        for state in optimizer.state.values():  # it counts in an int, and checkpoints hold tensors
            state["step"] = torch.as_tensor(state["step"], dtype=torch.float64)

    optimizer.register_step_pre_hook(to_sparse)
    optimizer.register_step_post_hook(to_dense)

"""Records tensor operations, to replay them on the same memory without the Python around them."""

from functools import partial

import torch

_WAITS_FOR_THE_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def waits_for_the_host(op):
    return not _WAITS_FOR_THE_HOST.isdisjoint(op.tags)


def tensors_in(*values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(*value)
        elif isinstance(value, dict):
            found += tensors_in(*value.values())
    return found


def map_tensors(function, value):
    """Over an operator's arguments or results. torch's pytree would take most of a test's time."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, (list, tuple)):
        return [map_tensors(function, each) for each in value]
    if isinstance(value, dict):
        return {key: map_tensors(function, each) for key, each in value.items()}
    return value


class Tape:
    """It keeps every tensor that it saw alive, as a graph keeps its memory."""

    def __init__(self):
        self.steps = []

    def check(self, op):
        if waits_for_the_host(op):
            raise RuntimeError(f"{op} depends on a tensor's values, which a capture cannot")

    def add(self, op, args, kwargs, result):
        run = partial(op, *args, **kwargs)
        if op._schema.is_mutable:
            self.steps.append(run)
        elif not op.is_view:
            self.steps.append(partial(run_into, run, tensors_in(result)))

    def replay(self):
        for step in self.steps:
            step()


def run_into(run, outputs):
    for output, fresh in zip(outputs, tensors_in(run()), strict=True):
        output.copy_(fresh)

"""Seeded random anchors, tails and schedules."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F

from kernelwright.compiler.graph.ir import Convolution
from kernelwright.compiler.schedule.schedule import Schedule

UNARY = [
    F.relu, F.gelu, F.silu, F.mish, F.hardswish, F.softplus, F.elu, torch.tanh, torch.sigmoid,
    lambda x: F.leaky_relu(x, 0.1), lambda x: x.clamp(-0.5, 1.5), lambda x: x * 1.5 - 0.25,
    lambda x: (x.abs() + 1) ** 0.7, lambda x: torch.max(x, torch.zeros_like(x)),
]  # fmt: skip


class RandomModel:
    """``steps`` map (the value so far, all earlier values, all inputs) to the next value."""

    def __init__(self, rng, device, dtype, batch=None, network=False):
        self.rng, self.device, self.dtype, self.batch = rng, device, dtype, batch
        self.inputs, self.steps, self.values = [], [], []
        if network:
            self.add(self.network_convolution())
        else:
            self.add(self.convolution() if rng.random() < 0.75 else self.product())
        kinds = [self.unary, self.operand, self.reduction, self.softmax, self.pool, self.norm]
        kinds += [self.pool, self.norm, self.residual, self.reshape, self.larger_operand]
        kinds += [self.other_layout]
        for _ in range(rng.randint(1, 4)):
            if step := rng.choice(kinds)():
                self.add(step)

    def __call__(self, *inputs):
        values = []
        for step in self.steps:
            values.append(step(values[-1] if values else None, values, inputs))
        return values[-1]

    def add(self, step):
        self.steps.append(step)
        self.values.append(step(self.values[-1] if self.values else None, self.values, self.inputs))

    def tensor(self, *shape, scale=1.0, positive=False, any_layout=False):
        order = list(range(len(shape)))
        if any_layout and self.rng.random() < 0.3:
            self.rng.shuffle(order)
        values = torch.empty_permuted(shape, order).normal_(0, scale)
        self.inputs.append((values.abs() + 0.5 if positive else values).to(self.device, self.dtype))
        return len(self.inputs) - 1

    @property
    def shape(self):
        return self.values[-1].shape

    def convolution(self):
        rng, rank, transposed = self.rng, self.rng.randint(1, 3), self.rng.random() < 0.45
        channels_in, channels_out = rng.choice([1, 3, 4, 8, 17]), rng.choice([1, 4, 6, 16, 20])
        sizes = [rng.randint(1, 4 if rank < 3 else 3) for _ in range(rank)]
        stride = [rng.choice([1, 1, 2, 2, 3]) for _ in sizes]
        dilation = [rng.choice([1, 1, 1, 2]) for _ in sizes]
        padding = [rng.randint(0, size // 2) for size in sizes]
        longest = {1: 30, 2: 8, 3: 3}[rank] // (2 if transposed else 1)
        image = [
            rng.randint(2, longest + 1) + (0 if transposed else step * (size - 1))
            for size, step in zip(sizes, dilation, strict=True)
        ]
        x = self.tensor(self.batch or rng.randint(1, 3), channels_in, *image, any_layout=True)
        channels = (channels_in, channels_out)[:: 1 if transposed else -1]
        w = self.tensor(*channels, *sizes, scale=(channels_in * math.prod(sizes)) ** -0.5)
        b = self.tensor(channels_out)
        options = {"stride": stride, "padding": padding, "dilation": dilation}
        if transposed:
            options["output_padding"] = [rng.randrange(step) for step in stride]
        function = getattr(F, f"conv{'_transpose' * transposed}{rank}d")
        return lambda _, __, given: function(given[x], given[w], given[b], **options)

    def network_convolution(self):
        """Depthwise, grouped or dense, mostly channels-last, and often behind a prologue."""
        rng, rank, transposed = self.rng, self.rng.choice([1, 2, 2, 2, 3]), self.rng.random() < 0.25
        groups, inputs, outputs = rng.choice(
            [
                (8, 1, 1),
                (5, 1, 1),
                (24, 1, 1),
                (2, 8, 4),
                (3, 2, 5),
                (4, 1, 2),
                (1, 16, 20),
                (1, 6, 8),
            ]
        )
        sizes = [rng.choice([1, 1, 2, 3, 3, 5][: 6 if rank < 3 else 4]) for _ in range(rank)]
        options = {
            "stride": [rng.choice([1, 1, 2]) for _ in sizes],
            "dilation": [rng.choice([1, 1, 1, 2]) for _ in sizes],
            "padding": [rng.choice([0, size // 2]) for size in sizes],
        }
        spans = [step * (size - 1) for size, step in zip(sizes, options["dilation"], strict=True)]
        image = [rng.randint(2, 12 // rank) + (0 if transposed else span) for span in spans]
        shape = (self.batch or rng.randint(1, 3), groups * inputs, *image)
        channels = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
        x = self.tensor(*shape, any_layout=True)
        w = self.tensor(*channels, *sizes, scale=(inputs * math.prod(sizes)) ** -0.5)
        for index in (index for index in (x, w) if rng.random() < 0.7):
            self.inputs[index] = self.inputs[index].movedim(1, -1).contiguous().movedim(-1, 1)
        prologue = self.prologue(shape) if rng.random() < 0.5 else lambda x, _: x
        function = getattr(F, f"conv{'_transpose' * transposed}{rank}d")
        return lambda _, __, g: function(prologue(g[x], g), g[w], groups=groups, **options)

    def prologue(self, shape):
        activation = self.rng.choice(UNARY)
        if self.rng.random() < 0.5:
            mean, var = self.tensor(shape[1]), self.tensor(shape[1], positive=True)
            w, b = self.tensor(shape[1]), self.tensor(shape[1])
            return lambda x, g: activation(F.batch_norm(x, g[mean], g[var], g[w], g[b]))
        other = self.tensor(*(size if self.rng.random() < 0.5 else 1 for size in shape))
        return lambda x, given: activation(x + given[other])

    def product(self):
        rng = self.rng
        m, n, k = rng.choice([1, 5, 32, 37]), rng.choice([1, 12, 32, 50]), rng.choice([3, 32, 45])
        batches = [(), (), (self.batch,)] if self.batch else [(), (2,), (3, 2), (3, 1)]
        x = self.tensor(*rng.choice(batches), m, k, any_layout=True)
        if rng.random() < 0.5:
            w, b = self.tensor(n, k, scale=k**-0.5, any_layout=True), self.tensor(n)
            return lambda _, __, given: F.linear(given[x], given[w], given[b])
        w = self.tensor(*rng.choice(batches), k, n, scale=k**-0.5, any_layout=True)
        return lambda _, __, given: given[x] @ given[w]

    def unary(self):
        function = self.rng.choice(UNARY)
        return lambda x, *_: function(x)

    def operand(self):
        shape = [size if self.rng.random() < 0.5 else 1 for size in self.shape]
        other = self.tensor(*shape[self.rng.randint(0, len(shape)) :], any_layout=True)
        function = self.rng.choice([torch.add, torch.mul, torch.sub, torch.maximum])
        if self.inputs[other].dim() % 2:  # computed, and by way of views
            return lambda x, _, g: function(
                x, g[other].unsqueeze(0).transpose(0, -1).tanh().transpose(0, -1).squeeze(0)
            )
        return lambda x, _, given: function(x, given[other])

    def larger_operand(self):
        """It adds a dimension, or brings back one that a reduction has just removed."""
        rng, shape = self.rng, list(self.shape)
        dim = rng.randint(0, len(shape))
        restores = dim < len(shape) and rng.random() < 0.6
        size = shape[dim] if restores and rng.random() < 0.6 else rng.choice([2, 3, 17])
        shape[dim : dim + restores] = [size]
        sizes = [n if at == dim or rng.random() < 0.5 else 1 for at, n in enumerate(shape)]
        other = self.tensor(*sizes, any_layout=True)
        if restores:
            return lambda x, _, given: x.mean(dim, keepdim=True) * given[other]
        return lambda x, _, given: x.unsqueeze(dim) + given[other]

    def residual(self):
        alike = [index for index, value in enumerate(self.values) if value.shape == self.shape]
        index = self.rng.choice(alike)
        return lambda x, values, _: x + values[index]

    def reshape(self):
        if len(self.shape) < 3:
            return None
        if self.rng.random() < 0.5:
            return lambda x, *_: x.flatten(2)
        return lambda x, *_: x.transpose(1, -1)

    def other_layout(self):
        if len(self.shape) < 2:
            return None
        dim = self.rng.randrange(len(self.shape) - 1)
        return lambda x, *_: x.movedim(dim, -1).contiguous().movedim(-1, dim)

    def reduction(self):
        if not self.shape:
            return None
        dims = self.rng.sample(range(len(self.shape)), self.rng.randint(1, len(self.shape)))
        function = self.rng.choice([torch.sum, torch.mean, torch.amax, torch.amin, torch.logsumexp])
        if self.rng.random() < 0.1:
            return lambda x, *_: F.normalize(x, dim=dims, eps=0.1)
        if self.rng.random() < 0.25:
            return lambda x, *_: x - 0.5 * function(x, dims, keepdim=True)
        keepdim = self.rng.random() < 0.7
        return lambda x, *_: function(x, dims, keepdim=keepdim)

    def softmax(self):
        if not self.shape:
            return None
        dim = self.rng.randrange(len(self.shape))
        function = self.rng.choice([F.softmax, F.log_softmax])
        return lambda x, *_: function(x, dim)

    def pool(self):
        rank = len(self.shape) - 2
        if not 1 <= rank <= 3 or min(self.shape[2:]) < 2:
            return None
        sizes = [self.rng.randint(2, min(size, 3)) for size in self.shape[2:]]
        options = {}
        if self.rng.random() < 0.4:
            options = {"stride": self.rng.randint(1, 2), "padding": self.rng.randint(0, 1)}
            options["ceil_mode"] = self.rng.random() < 0.5
        kind = self.rng.choice(["max", "avg"])
        if kind == "avg":
            options["count_include_pad"] = self.rng.random() < 0.5
        function = getattr(F, f"{kind}_pool{rank}d")
        if rank == 3 and self.device.type == "cpu":  # the CPU has no 16-bit avg_pool3d
            return lambda x, *_: function(x.float(), sizes, **options).to(x.dtype)
        return lambda x, *_: function(x, sizes, **options)

    def norm(self):
        shape, kind = self.shape, self.rng.choice(["batch", "group", "instance", "layer"])
        if len(shape) < 2 or math.prod(shape) // shape[1] < 4 or math.prod(shape[1:]) < 8:
            return None
        if kind == "layer":
            over = shape[self.rng.randint(1, len(shape) - 1) :]
            if math.prod(over) < 4:
                return None
            w, b = self.tensor(*over), self.tensor(*over)
            if self.rng.random() < 0.3:
                return lambda x, _, given: F.rms_norm(x, over, given[w])
            return lambda x, _, given: F.layer_norm(x, over, given[w], given[b])
        w, b = self.tensor(shape[1]), self.tensor(shape[1])
        if kind == "batch":
            mean, var = self.tensor(shape[1]), self.tensor(shape[1], positive=True)
            training = self.rng.random() < 0.7
            return lambda x, _, g: F.batch_norm(x, g[mean], g[var], g[w], g[b], training)
        if kind == "instance" and math.prod(shape[2:]) >= 4:
            return lambda x, _, given: F.instance_norm(x, weight=given[w], bias=given[b])
        divisors = [g for g in range(1, shape[1] + 1) if shape[1] % g == 0]
        groups = self.rng.choice([g for g in divisors if math.prod(shape[1:]) // g >= 4])
        return lambda x, _, given: F.group_norm(x, groups, given[w], given[b])


def random_schedule(rng, anchor):
    merge = ()
    is_convolution = isinstance(anchor, Convolution)
    if is_convolution and rng.random() < 0.6:
        units = [slide.stride if anchor.transposed else 1 for slide in anchor.slides.values()]
        merge = tuple(rng.choice([1, unit, 2 * unit]) for unit in units)
    schedule = Schedule(
        tile=(rng.choice([16, 64, 128]), rng.choice([16, 32, 128]), rng.choice([16, 32, 64])),
        swap=rng.random() < 0.5,
        merge=merge,
        resident=rng.choice([1, 1, 3]),
        pack_input=not is_convolution and rng.random() < 0.5,
        pack_weight=not is_convolution and rng.random() < 0.5,
        split=rng.random() < 0.3,
        recompute=rng.random() < 0.4,
        sweep=rng.choice([128, 2048]),
        overlap=rng.random() < 0.5,
    )
    if rng.random() < 0.3:
        tile = (*schedule.tile[:2], 16)
        return replace(schedule, tile=tile, parts=rng.choice([2, 3]), merge=(), resident=1)
    if is_convolution and anchor.is_depthwise and rng.random() < 0.75:
        merge = (*[1] * (len(anchor.slides) - 1), rng.choice([1, 2, 4]))
        steps = {"swap": False, "resident": 1, "pack_weight": rng.random() < 0.5}
        if schedule.sweep < 2048:  # by planes
            merge, steps["tile"] = merge[::-1], (schedule.tile[0], 1, 16)
        return replace(schedule, direct=True, merge=merge, **steps)
    if is_convolution and rng.random() < 0.4:
        return replace(schedule, unpacked=True, pack_weight=rng.random() < 0.2)
    return schedule

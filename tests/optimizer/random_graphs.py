"""Seeded random networks with odd shapes, strides and types."""

import math

import torch
import torch.nn.functional as F

from tests.compiler.random_regions import UNARY, RandomModel

WIDTHS = (1, 3, 8, 13, 16, 24, 33, 48, 64, 72, 130)


class RandomGraph(RandomModel):
    """Layers of every kind that has kernels, each with a random tail."""

    def __init__(self, rng, device, dtype, most_elements):
        self.rng, self.device, self.dtype, self.most_elements = rng, device, dtype, most_elements
        self.inputs, self.steps, self.values, self.names = [], [], [], []
        self.arguments, self.variances, self.kept = set(), set(), []
        image = self.argument(*self.first_shape())
        self.add(lambda _, __, given: given[image])
        spatial = [self.convolution] * 10 + [self.upsampled, self.branches, self.pool]
        rows = [self.linear] * 3 + [self.product, self.gated, self.chain, self.attention]
        rows += [self.recurrence, self.scan, self.loss, self.siblings]
        tails = [self.unary] * 3 + [self.operand, self.reduction, self.softmax, self.pool]
        tails += [self.norm, self.norm, self.residual, self.reshape, self.larger_operand]
        tails += [self.other_layout, self.sliced, self.cast, self.masked, self.mean]
        for _ in range(rng.choice([1, 1, 2, 2, 3])):
            is_spatial = rng.random() < {3: 0.3, 4: 0.8, 5: 0.9}.get(len(self.shape), 0)
            self.attempt(rng.choice(spatial if is_spatial else rows))
            for _ in range(rng.randint(0, 3)):
                self.attempt(rng.choice(tails))
            if rng.random() < 0.25:
                self.kept.append(len(self.values) - 1)

    def __call__(self, *inputs):
        values = []
        for step in self.steps:
            values.append(step(values[-1] if values else None, values, inputs))
        return [values[index] for index in self.kept] + [values[-1]]

    def attempt(self, kind):
        """A step may not apply to the value so far, or make it too large."""
        if self.values[-1].numel() > 1 and (step := kind()):
            self.add(step)
            if self.values[-1].numel() > 4 * self.most_elements:
                del self.steps[-1], self.values[-1]
            else:
                self.names.append(kind.__name__)

    def first_shape(self):
        rng = self.rng
        rank = rng.choice([2, 3, 3, 4, 4, 4, 4, 5])
        shape = [rng.choice([1, 2, 3, 5, 16] if rank > 2 else [1, 7, 64, 129, 1000])]
        shape.append(rng.choice(WIDTHS))
        sides = {3: (*WIDTHS, 257), 4: (2, 5, 7, 14, 16, 31, 32, 65, 130), 5: (2, 5, 8, 17, 32)}
        shape += [rng.choice(sides[rank]) for _ in range(rank - 2)]
        while math.prod(shape) > self.most_elements:
            at = rng.randrange(rank)
            shape[at] = (shape[at] + 1) // 2
        return shape

    def tensor(self, *shape, scale=1.0, positive=False, any_layout=False):
        """Besides permuted ones: with gaps, off the start of its storage, and expanded."""
        rng, dim = self.rng, self.rng.randrange(len(shape)) if shape else None
        form = rng.choice(["gaps", "steps", "expanded"]) if any_layout and shape else None
        form = form if rng.random() < 0.3 else None
        stored = list(shape)
        if form:
            stored[dim] = {"gaps": shape[dim] + 3, "steps": 2 * shape[dim], "expanded": 1}[form]
        index = super().tensor(*stored, scale=scale, positive=positive, any_layout=any_layout)
        tensor = self.inputs[index]
        if len(shape) > 3 and rng.random() < 0.3:
            tensor = tensor.movedim(1, -1).contiguous().movedim(-1, 1)
        if form == "gaps":
            tensor = tensor.narrow(dim, rng.randrange(4), shape[dim])
        elif form == "steps":
            tensor = tensor[(*[slice(None)] * dim, slice(None, None, 2))]
        self.inputs[index] = tensor.expand(shape)
        self.variances |= {index} if positive else set()
        return index

    def argument(self, *shape):
        index = self.tensor(*shape, any_layout=True)
        self.arguments.add(index)
        return index

    def width(self):
        return self.rng.choice(WIDTHS if self.most_elements > 2**14 else WIDTHS[:7])

    def layer(self, inputs, outputs):
        weight = self.tensor(
            outputs, inputs, scale=inputs**-0.5, any_layout=self.rng.random() < 0.3
        )
        if self.rng.random() < 0.3:
            return lambda x, given: F.linear(x, given[weight])
        bias = self.tensor(outputs)
        return lambda x, given: F.linear(x, given[weight], given[bias])

    def filtering(self, outputs=None, keeps_size=False):
        rng, (_, inputs, *image) = self.rng, self.shape
        rank, transposed = len(image), not keeps_size and rng.random() < 0.3
        groups = rng.choice([1, 1, 1, 1, inputs, math.gcd(inputs, 6)]) if not outputs else 1
        outputs = outputs or groups * (rng.choice([1, 1, 2, 5]) if groups > 1 else self.width())
        sizes = [rng.choice([1, 3, 3] if keeps_size else [1, 2, 3, 3, 3, 4, 5]) for _ in image]
        sizes = [min(size, 3) for size in sizes] if rank == 3 else sizes
        options = {"padding": [size // 2 for size in sizes], "groups": groups}
        if not keeps_size:
            options["stride"] = [rng.choice([1, 1, 1, 2, 2, 3]) for _ in image]
            options["dilation"] = [rng.choice([1, 1, 1, 1, 2]) for _ in image]
            spans = [(size - 1) * gap for size, gap in zip(sizes, options["dilation"], strict=True)]
            options["padding"] = [
                rng.randint(0, span // 2) if transposed or side > span else (span + 1) // 2
                for span, side in zip(spans, image, strict=True)
            ]
        if transposed:
            options["output_padding"] = [rng.randrange(step) for step in options["stride"]]
        channels = (inputs, outputs // groups) if transposed else (outputs, inputs // groups)
        weight = self.tensor(*channels, *sizes, scale=(inputs // groups * math.prod(sizes)) ** -0.5)
        bias = self.tensor(outputs) if rng.random() < 0.7 else None
        function = getattr(F, f"conv{'_transpose' * transposed}{rank}d")
        return lambda x, g: function(x, g[weight], None if bias is None else g[bias], **options)

    def convolution(self):
        filtering = self.filtering()
        return lambda x, _, given: filtering(x, given)

    def upsampled(self):
        filtering = self.filtering(self.width(), keeps_size=True)
        return lambda x, _, given: filtering(F.interpolate(x, scale_factor=2), given)

    def branches(self):
        first, second = (self.filtering(self.width(), keeps_size=True) for _ in range(2))
        activation = self.rng.choice(UNARY)
        return lambda x, _, g: torch.cat([activation(first(x, g)), x, second(x, g)], 1)

    def linear(self):
        layer = self.layer(self.shape[-1], self.width())
        return lambda x, _, given: layer(x, given)

    def product(self):
        batch = [size if self.rng.random() < 0.7 else 1 for size in self.shape[:-2]]
        other, scale = self.argument(*batch, self.shape[-1], self.width()), self.shape[-1] ** -0.5
        if len(self.shape) > 1 and self.rng.random() < 0.3:
            return lambda x, _, g: torch.einsum("...ik,...kj->...ji", x, g[other]) * scale
        return lambda x, _, given: x @ given[other] * scale

    def gated(self):
        hidden, activation = self.width(), self.rng.choice(UNARY)
        if self.rng.random() < 0.4:
            both = self.layer(self.shape[-1], 2 * hidden)
            return lambda x, _, given: F.glu(both(x, given))
        gate, up = (self.layer(self.shape[-1], hidden) for _ in range(2))
        return lambda x, _, given: activation(gate(x, given)) * up(x, given)

    def chain(self):
        widths = [self.shape[-1], *(self.width() for _ in range(self.rng.randint(2, 4)))]
        layers = [self.layer(*widths[at : at + 2]) for at in range(len(widths) - 1)]
        activation = self.rng.choice(UNARY)

        def step(x, _, given):
            for layer in layers:
                x = activation(layer(x, given))
            return x

        return step

    def siblings(self):
        layers = [self.layer(self.shape[-1], self.width()) for _ in range(3)]
        return lambda x, _, given: torch.cat([layer(x, given).tanh() for layer in layers], -1)

    def attention(self):
        if len(self.shape) < 2 or self.shape[-2] > 300:
            return None
        heads, width, length = self.rng.randint(1, 3), min(self.width(), 64), self.shape[-2]
        layers = [self.layer(self.shape[-1], heads * width) for _ in range(3)]
        masking, bias = self.rng.choice(["none", "causal", "bias"]), self.tensor(length, length)

        def step(x, _, given):
            q, k, v = (f(x, given).unflatten(-1, (heads, width)).transpose(-2, -3) for f in layers)
            scores = q @ k.mT * width**-0.5
            if masking == "causal":
                future = torch.ones(length, length, dtype=torch.bool, device=x.device).triu(1)
                scores = scores.masked_fill(future, -math.inf)
            elif masking == "bias":
                scores = scores + given[bias]
            return (scores.softmax(-1) @ v).transpose(-2, -3).flatten(-2)

        return step

    def recurrence(self):
        rng = self.rng
        if len(self.shape) != 3 or self.shape[1] > 72:
            return None
        kind = rng.choice([torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN])
        options = {"batch_first": rng.random() < 0.5, "bidirectional": rng.random() < 0.3}
        layer = kind(self.shape[-1], self.width(), rng.randint(1, 3), **options)
        self.inputs.append(layer.to(self.device, self.dtype).requires_grad_(False))
        index = len(self.inputs) - 1
        return lambda x, _, given: given[index](x)[0]

    def scan(self):
        scale = self.shape[-1] ** -0.5
        if self.rng.random() < 0.4:
            return lambda x, *_: x.flip(-1).cumsum(-1).flip(-1) * scale
        return lambda x, *_: x.tanh().cumsum(-1) * scale

    def loss(self):
        classes, rows = self.width() + 2, math.prod(self.shape[:-1])
        layer, index = self.layer(self.shape[-1], classes), len(self.inputs)
        self.inputs.append(torch.randint(classes, (rows,)).to(self.device))
        self.arguments.add(index)
        return lambda x, _, given: F.cross_entropy(
            layer(x, given).reshape(rows, classes), given[index], reduction="none", ignore_index=1
        )

    def softmax(self):
        """Over a single element it is exact in PyTorch, and no rounding at all would pass."""
        dim = self.rng.choice([dim for dim, size in enumerate(self.shape) if size > 1])
        function = self.rng.choice([F.softmax, F.log_softmax])
        return lambda x, *_: function(x, dim)

    def norm(self):
        return super().norm() if len(self.shape) <= 5 else None  # as far as cuDNN goes

    def sliced(self):
        dim = self.rng.randrange(len(self.shape))
        if self.shape[dim] < 3:
            return None
        part = (*[slice(None)] * dim, slice(1, None, self.rng.randint(1, 2)))
        return lambda x, *_: x[part]

    def cast(self):
        """Within the float64 reference, a cast to a wider type changes nothing."""
        activation = self.rng.choice(UNARY)
        return lambda x, *_: activation(x.float()).to(x.dtype)

    def masked(self):
        index = len(self.inputs)
        self.inputs.append((torch.rand(self.shape[-2:]) < 0.3).to(self.device))
        return lambda x, _, given: torch.where(given[index], 0.5, x)

    def mean(self):
        """Of the kind that algebra moves."""
        if len(self.shape) < 3:
            return None
        dims = tuple(range(2, len(self.shape)))
        return lambda x, *_: x.mean(dims, keepdim=True)


class RandomNetwork(torch.nn.Module):
    """A graph's tensors are the call's arguments, or else this module's state."""

    def __init__(self, graph):
        super().__init__()
        self.steps, self.kept, self.sources = graph.steps, graph.kept, []
        self.example = tuple(graph.inputs[index] for index in sorted(graph.arguments))
        for index, value in enumerate(graph.inputs):
            name = f"{'var' if index in graph.variances else 'weight'}_{index}"
            if index in graph.arguments:
                self.sources.append(sorted(graph.arguments).index(index))
                continue
            self.sources.append(name)
            if isinstance(value, torch.nn.Module):
                self.add_module(name, value)
            elif index in graph.variances or index + 1 in graph.variances or value.dim() == 0:
                self.register_buffer(name, value)  # a batch norm's mean comes before its variance
            elif value.is_floating_point():
                self.register_parameter(name, torch.nn.Parameter(value))
            else:
                self.register_buffer(name, value)

    def forward(self, *arguments):
        given = [arguments[at] if isinstance(at, int) else getattr(self, at) for at in self.sources]
        return RandomGraph.__call__(self, *given)

"""Where a model's linear layers are, and which of them another module can stand in for."""

import dis
import functools
import inspect
from collections.abc import Iterator, Mapping
from types import CodeType

from torch import Tensor, nn

from kernelwright.base.errors import BadInput
from kernelwright.base.tensors import is_strided

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise BadInput(f"model must be an nn.Module, not a {type(model).__name__}")


def joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def names_by_module(model: nn.Module) -> dict[nn.Module, list[str]]:
    """A module that is shared has several."""
    names: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        names.setdefault(module, []).append(name)
    return names


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _code_of_forward(kind: type) -> Iterator[CodeType]:
    """With that of the methods and properties which it names, and so on."""
    classes = [each for each in kind.__mro__ if each not in nn.Module.__mro__]
    names = ["forward"]
    for name in names:  # which grows
        for member in [vars(each)[name] for each in classes if name in vars(each)]:
            function = member.fget if isinstance(member, property) else member
            if inspect.isfunction(function) and inspect.isfunction(own := inspect.unwrap(function)):
                for code in _with_inner(own.__code__):
                    names += [each for each in code.co_names if each not in names]
                    yield code


@functools.cache
def _attribute_chains(kind: type) -> str:
    """Such as ``.layers.proj.weight.`` for ``self.layers[i].proj.weight``, with spaces between."""
    parts = []
    for code in _code_of_forward(kind):
        for step in dis.get_instructions(code):
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                parts.append(step.argval)
            elif step.opname.startswith(("CALL", "RETURN")) or "self" in step.argrepr.split(", "):
                parts.append(" ")
    return f".{'.'.join(parts)}."


def _reader_of_weight(model: nn.Module, name: str) -> str | None:
    """A reading that this misses, as through a variable, raises an AttributeError when it runs."""
    path = name.split(".")
    for depth in reversed(range(len(path))):
        owner: type = type(model.get_submodule(".".join(path[:depth])))
        attributes = [part for part in path[depth:] if not part.isdigit()]
        if attributes and f".{'.'.join(attributes)}.weight." in _attribute_chains(owner):
            return owner.__name__
    return None


def obstacle(model: nn.Module, layer: nn.Module, names: list[str]) -> str | None:
    """Why something would be lost, or would break, if the layer were replaced."""
    if not all(names):
        return "it is the whole model; put it in an nn.Sequential"
    if reader := next(filter(None, (_reader_of_weight(model, name) for name in names)), None):
        return f"{reader} reads its weight"
    if hasattr(layer, "weight_orig"):
        return "it is reparametrized; after pruning, call torch.nn.utils.prune.remove"
    if any(getattr(layer, kind) for kind in _HOOKS) or "forward" in vars(layer):
        return "it has hooks"
    if not isinstance(layer, nn.Linear):
        return None
    if type(layer) is not nn.Linear:
        return f"it is a {type(layer).__name__}, which may compute something else"
    if layer._modules or layer._buffers or set(layer._parameters) != {"weight", "bias"}:
        return "it holds other things than the parameters weight and bias"
    if type(layer.weight) not in (Tensor, nn.Parameter) or not is_strided(layer.weight):
        return "its weight is not a plain dense tensor"
    return None


def replace_layers(model: nn.Module, new_by_old: Mapping[nn.Module, nn.Module]) -> None:
    for parent in list(model.modules()):
        for name, old in parent._modules.items():
            if old is not None and old in new_by_old:
                parent._modules[name] = new_by_old[old].train(old.training)

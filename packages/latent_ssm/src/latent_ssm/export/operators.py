"""What torch's operators are in CasADi, by their names in ATen.

A tensor is a column of its numbers in row-major order. Operators that are not here are first
decomposed by torch.
"""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import casadi
import torch
from casadi import MX
from torch import Tensor
from torch.nn.functional import unfold

Read = Callable[[Tensor], MX]


def _clamp(x: MX, low: MX | float | None = None, high: MX | float | None = None) -> MX:
    """As in torch, and unlike with fmin and fmax, a NaN stays one."""
    x = x if low is None else casadi.if_else(x < low, low, x)
    return x if high is None else casadi.if_else(x > high, high, x)


def _elu(x: MX, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> MX:
    return scale * casadi.if_else(x > 0, x, alpha * casadi.expm1(_clamp(x, None, 0) * input_scale))


def _is_nan(x: MX) -> MX:
    return casadi.logic_not(casadi.atan(x) < 2)  # CasADi would simplify x != x to false


def _equal(x: MX, y: MX) -> MX:
    return casadi.logic_not(_is_nan(x)) if x is y else x == y


_SAME_NAME = "sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh exp expm1 log "
_SAME_NAME += "log1p log10 sqrt sign floor ceil erf hypot fmod fmin fmax copysign"

# Their tensors are broadcast first.
POINTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(casadi, name) for name in _SAME_NAME.split()},
    **{name: getattr(operator, name) for name in ("mul", "neg", "pow", "lt", "le", "gt", "ge")},
    **dict.fromkeys(("logical_and", "bitwise_and"), casadi.logic_and),
    **dict.fromkeys(("logical_or", "bitwise_or"), casadi.logic_or),
    **dict.fromkeys(("logical_not", "bitwise_not"), casadi.logic_not),
    **dict.fromkeys(("clamp", "hardtanh", "clamp_min"), _clamp),
    **dict.fromkeys(("clamp_max", "minimum"), lambda x, y: _clamp(x, None, y)),
    "maximum": _clamp,
    "relu": lambda x: _clamp(x, 0),
    "add": lambda x, y, alpha=1: x + alpha * y,
    "sub": lambda x, y, alpha=1: x - alpha * y,
    "rsub": lambda x, y, alpha=1: y - alpha * x,
    "addcmul": lambda x, y, z, value=1: x + value * y * z,
    "div": lambda x, y: x / y,
    "remainder": lambda x, y: x - y * casadi.floor(x / y),
    "round": lambda x: x - casadi.remainder(x, 1),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / casadi.sqrt(x),
    "abs": casadi.fabs,
    "sigmoid": lambda x: 1 / (1 + casadi.exp(-x)),
    "silu": lambda x: x / (1 + casadi.exp(-x)),
    "elu": _elu,
    "where": casadi.if_else,
    "isnan": _is_nan,
    "eq": _equal,
    "ne": lambda x, y: casadi.logic_not(_equal(x, y)),
}

# They only move numbers about, which are those of the arguments at these places.
MOVING: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("cat", "stack", "clone", "flip", "roll", "repeat"), (0,)),
    **dict.fromkeys(("index", "index_select", "gather", "replication_pad2d"), (0,)),
    **dict.fromkeys(("copy", "slice_scatter", "select_scatter"), (0, 1)),
    "index_put": (0, 2),
}

# They read only the shape of their tensor.
CONSTANT = {
    *(f"{name}_like" for name in ("zeros", "ones", "full", "empty")),
    *(f"new_{name}" for name in ("zeros", "ones", "full", "empty")),
}


def _transposed(read: Read, matrix: Tensor) -> MX:
    """CasADi's matrices are column-major, so this moves nothing."""
    return casadi.reshape(read(matrix), matrix.shape[1], matrix.shape[0])


def _product(read: Read, left: Tensor, right: Tensor) -> MX:
    if right.shape[1] == 1 and not left.is_contiguous():
        return casadi.mtimes(_transposed(read, left.T), read(right))
    return casadi.vec(casadi.mtimes(_transposed(read, right), _transposed(read, left)))


def _affine(read: Read, offset: Tensor, left: Tensor, right: Tensor) -> MX:
    return read(offset.expand(len(left), right.shape[1])) + _product(read, left, right)


def _reduced(combine: Callable[[MX], MX]) -> Callable[..., MX]:
    """`combine` takes a matrix with a column for each number of the result."""

    def rule(read: Read, x: Tensor, dims: Any = None, keepdim: bool = False, **_: object) -> MX:
        dims = [dims] if isinstance(dims, int) else dims or range(x.ndim)
        rows = x.movedim(tuple(dims), tuple(range(-len(dims), 0)))
        count = math.prod(x.shape[dim] for dim in dims)
        return casadi.vec(combine(casadi.reshape(read(rows), count, -1)))

    return rule


def _running_sum(read: Read, x: Tensor, dim: int) -> MX:
    along = casadi.reshape(read(x.movedim(dim, 0)), -1, x.shape[dim])
    places = torch.arange(x.numel()).view(x.movedim(dim, 0).shape).movedim(0, dim)
    return casadi.vec(casadi.cumsum(along, 1))[places.flatten().tolist()]


def _convolution(read: Read, images: Tensor, weight: Tensor, bias: Tensor, *options: Any) -> MX:
    stride, padding, dilation, transposed, _, groups = options
    if transposed or groups != 1 or weight.ndim != 4 or bias is None:
        raise NotImplementedError
    places = torch.arange(1.0, images[0].numel() + 1, dtype=torch.float64).view(images[:1].shape)
    patches = unfold(places, weight.shape[2:], dilation, padding, stride)[0].long()  # 0 is padding
    order, kernels = patches.T.flatten().tolist(), _transposed(read, weight.flatten(1)).T
    columns = (casadi.vertcat(0, read(image))[order] for image in images)
    maps = (kernels @ casadi.reshape(x, *patches.shape) + read(bias) for x in columns)
    return casadi.vertcat(*(casadi.vec(channels.T) for channels in maps))


def _converted(read: Read, x: Tensor, dtype: torch.dtype | None = None, **_: object) -> MX:
    if dtype == torch.bool:
        return read(x) != 0
    whole = x.is_floating_point() and dtype is not None and not dtype.is_floating_point
    return read(x) - casadi.fmod(read(x), 1) if whole else read(x)


def _padded(read: Read, x: Tensor, widths: list[int], value: float = 0) -> MX:
    places = torch.constant_pad_nd(torch.arange(1, x.numel() + 1).view(x.shape), widths)
    return casadi.vertcat(value, read(x))[places.flatten().tolist()]


# They take `read`, and then the operator's own arguments.
STRUCTURED: dict[str, Callable[..., MX]] = {
    "mm": _product,
    "addmm": _affine,
    "mv": lambda read, matrix, x: _product(read, matrix, x[:, None]),
    "dot": lambda read, x, y: casadi.dot(read(x), read(y)),
    "bmm": lambda read, x, y: casadi.vertcat(*map(_product, [read] * len(x), x, y)),
    "sum": _reduced(casadi.sum1),
    "mean": _reduced(lambda x: casadi.sum1(x) / x.size1()),
    "any": _reduced(lambda x: casadi.sum1(x != 0) > 0),
    "all": _reduced(lambda x: casadi.sum1(x == 0) == 0),
    "amax": _reduced(lambda x: reduce(_clamp, casadi.vertsplit(x))),
    "amin": _reduced(lambda x: -reduce(_clamp, casadi.vertsplit(-x))),
    "cumsum": _running_sum,
    "convolution": _convolution,
    "_to_copy": _converted,
    "constant_pad_nd": _padded,
}

"""Run torch code once, and record what it does to its inputs as a CasADi function.

Whatever does not depend on the inputs is computed by torch alone, and becomes a constant.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import casadi
import numpy as np
import torch
from casadi import MX
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from latent_ssm.errors import LatentSSMError
from latent_ssm.export.graphs import Graph, check
from latent_ssm.export.operators import CONSTANT, MOVING, POINTWISE, STRUCTURED


class _Contents(NamedTuple):
    """What a storage holds. Views and writes in place need no rules, since they share it."""

    owner: Tensor  # keeps the storage's address from being used again
    column: MX
    places: Tensor  # for each number of the storage, its place in the column


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _seen_as(tensor: Tensor, storage: Tensor) -> Tensor:
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _constant(values: Tensor) -> MX:
    return MX(casadi.DM(values.double().flatten().tolist()))


def _picked(column: MX, places: Tensor) -> MX:
    whole = torch.equal(places.flatten(), torch.arange(column.numel()))
    return column if whole else column[places.flatten().tolist()]


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.storages: dict[int, _Contents] = {}

    def varies(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.numel() > 0 and _address(value) in self.storages

    def read(self, tensor: Tensor) -> MX:
        if not self.varies(tensor):
            return _constant(tensor)
        _, column, places = self.storages[_address(tensor)]
        return _picked(column, _seen_as(tensor, places))

    def write(self, tensor: Tensor, column: MX) -> None:
        count = tensor.untyped_storage().nbytes() // tensor.element_size()
        places, kept = torch.arange(count), MX(0, 1)
        if column.numel() != tensor.numel():
            column = casadi.repmat(column, tensor.numel())
        if tensor.numel() < count:
            kept = self.read(tensor.as_strided((count,), (1,), 0))
        _seen_as(tensor, places).copy_(
            torch.arange(tensor.numel()).view(tensor.shape) + kept.numel()
        )
        column = casadi.vertcat(kept, casadi.densify(column))
        self.storages[_address(tensor)] = _Contents(tensor, column, places)

    def _pointwise(self, rule: Callable[..., MX], args: Any, kwargs: Any) -> MX:
        tensors = {id(x): x for x in args if isinstance(x, Tensor)}
        shape = torch.broadcast_shapes(*(x.shape for x in tensors.values()))
        columns = {
            k: self.read(x.expand(shape) if x.numel() > 1 else x) for k, x in tensors.items()
        }
        return rule(*(columns.get(id(x), x) for x in args), **kwargs)

    def _moved(self, func: Any, data: tuple[int, ...], args: Any, kwargs: Any) -> MX:
        """Let torch move the numbers' places, to see where each lands."""
        columns: list[MX] = []

        def numbered(tensor: Tensor) -> Tensor:
            start = sum(column.numel() for column in columns)
            columns.append(self.read(tensor))
            return torch.arange(start, start + tensor.numel()).double().view(tensor.shape)

        others = [x for index, x in enumerate(args) if index not in data]
        if any(self.varies(x) or x is True for x in tree_leaves(others)):
            raise NotImplementedError  # an index that varies, or writes that accumulate
        given = [tree_map_only(Tensor, numbered, x) if i in data else x for i, x in enumerate(args)]
        return _picked(casadi.vertcat(*columns), func(*given, **kwargs).long())

    def _column(self, func: Any, name: str, args: Any, kwargs: Any) -> MX:
        if name in MOVING:
            return self._moved(func, MOVING[name], args, kwargs)
        if name in POINTWISE and _takes(POINTWISE[name], args, kwargs):
            return self._pointwise(POINTWISE[name], args, kwargs)
        if name in STRUCTURED and _takes(STRUCTURED[name], (self.read, *args), kwargs):
            return STRUCTURED[name](self.read, *args, **kwargs)
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__.removesuffix("_")
        is_view = func.is_view or torch.Tag.inplace_view in func.tags or name == "_unsafe_view"
        if is_view or name in CONSTANT or not any(map(self.varies, tree_leaves((args, kwargs)))):
            return func(*args, **kwargs)
        if torch.Tag.data_dependent_output in func.tags:
            raise LatentSSMError(
                "The model takes a number out of a tensor or branches on one, which a graph "
                "cannot hold. In code of your own, use torch.where in place of `if`."
            )
        try:
            column = self._column(func, name, args, kwargs)
        except NotImplementedError:
            return self._decomposed(func, args, kwargs)
        result = func(*args, **kwargs)
        if result.numel():
            self.write(result, column)
        return result

    def _decomposed(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func in decomposition_table:
            with self:
                result = decomposition_table[func](*args, **kwargs)
            if result is not NotImplemented:
                return result
        raise LatentSSMError(
            f"The model uses torch's operator {func}, which has no form in CasADi or C. Write it "
            "with simpler operators, or export to ONNX."
        )


def _takes(rule: Callable[..., MX], args: Any, kwargs: Any) -> bool:
    try:
        inspect.signature(rule).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


@torch.no_grad()
def trace(name: str, graph: Graph) -> tuple[casadi.Function, float]:
    """`graph` for one row of a batch, and its largest difference from torch on all the rows.

    An input [n, ...] becomes a matrix with a column for each of the n. Outputs are columns.
    """
    recorder, symbols = _Recorder(), []
    inputs = {key: values[:1].contiguous().clone() for key, values in graph.example.items()}
    for key, values in inputs.items():
        columns = values.shape[1] if values.ndim > 2 or key == "actions" else 1
        symbols.append(MX.sym(key, values.numel() // columns, columns))
        recorder.write(values, casadi.vec(symbols[-1]))
    with recorder:
        outputs = graph.function(inputs)
    results = [recorder.read(values) for values in outputs.values()]
    function = casadi.Function(name, symbols, results, list(inputs), list(outputs))

    found = []
    for row in zip(*graph.example.values(), strict=True):
        pairs = zip(row, symbols, strict=True)
        found.append(function.call([x.double().reshape(s.shape[::-1]).numpy().T for x, s in pairs]))
    stacked = {key: np.array([row[i].full() for row in found]) for i, key in enumerate(outputs)}
    return function, check(name, stacked, graph.function(graph.example))

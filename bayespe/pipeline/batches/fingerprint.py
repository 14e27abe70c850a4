"""A hash of all that a PyMC model means, which is the same in every process."""

import copyreg
import dis
import hashlib
import site
import sys
import sysconfig
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import pandas as pd
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.op import HasInnerGraph, Op
from pytensor.graph.traversal import toposort
from pytensor.tensor.random.type import RandomType

from bayespe.errors import ModelError

_INSTALLED = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
_CLASS_BOOKKEEPING = {"__dict__", "__weakref__", "__doc__", "__module__", "__firstlineno__", "__slotnames__"}


def fingerprint(model: Any, replaced: Collection[str] = ()) -> str:
    """``replaced`` names the observed variables and pm.Data whose values do not count, as data sets replace them."""
    model = model.root
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # Only the density shows what a CustomDist's logp or a transform does.
        try:
            density = model.logp(sum=False)
        except (NotImplementedError, RuntimeError, ValueError) as error:
            raise ModelError(f"PyMC cannot derive the model's log density: {error}") from error
    places = {x: x.name for x in model.data_vars} | {model.rvs_to_values[rv]: rv.name for rv in model.observed_RVs}
    ignored = {x for x, name in places.items() if name in replaced or x.name in replaced}
    roles = (model.free_RVs, model.observed_RVs, model.deterministics, model.potentials, model.data_vars)
    starts = [model.rvs_to_initial_values.get(rv) for rv in model.free_RVs]
    hasher = _Hasher(ignored)
    hasher.add([[[x.name for x in role] for role in roles], model.named_vars_to_dims, starts])
    hasher.add({dim: list(map(str, labels or ())) for dim, labels in model.coords.items()})
    hasher.add_graph([], [*(x for role in roles for x in role), *model.value_vars, *density])
    return hasher.digest.hexdigest()


class _Hasher:
    """Pickles will not do: they hold random states and caches, and name a function without saying what it does."""

    def __init__(self, ignored: Collection[Variable]) -> None:
        self.digest, self._ignored = hashlib.sha256(), ignored
        #: Objects are kept, so that no id is used twice.
        self._seen: dict[int, tuple[int, Any]] = {}

    def add_graph(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        numbers = {x: number for number, x in enumerate(inputs)}

        def add_variable(x: Variable) -> None:
            is_data = isinstance(x, Constant | SharedVariable) and not isinstance(x.type, RandomType)
            if x in numbers or not is_data:
                self.add(numbers.setdefault(x, len(numbers)))
            elif isinstance(x, Constant):
                self.add(None if x in self._ignored else x.data)
            else:
                self.add([x.name, None if x in self._ignored else x.get_value(borrow=True)])
            self.add([getattr(x.type, "dtype", None), getattr(x.type, "dims", None)])

        for node in toposort(outputs, blockers=inputs):
            self.add([node.op, len(node.inputs)])
            for x in (*node.inputs, *node.outputs):
                add_variable(x)
        for x in outputs:
            add_variable(x)

    def add(self, value: Any) -> None:
        if value is None or isinstance(value, str | bytes | int | float | complex | np.generic | np.dtype | range):
            self.digest.update(repr(value).encode() + b",")
        elif isinstance(value, np.ndarray):
            self.add([value.dtype, value.shape, value.tolist() if value.dtype.hasobject else None])
            self.digest.update(b"" if value.dtype.hasobject else value.tobytes())
        elif isinstance(value, list | tuple):
            self.digest.update(b"[%d," % len(value))
            for item in value:
                self.add(item)
        elif isinstance(value, set | frozenset):
            self.add(sorted(value, key=repr))
        elif id(value) in self._seen:
            self.add(f"seen {self._seen[id(value)][0]}")
        else:
            self._seen[id(value)] = len(self._seen), value
            if isinstance(value, Variable):
                self.add_graph([], [value])
            elif isinstance(value, HasInnerGraph):
                self.add([type(value).__qualname__, getattr(value, "info", None)])
                self.add_graph(value.inner_inputs, value.inner_outputs)
            else:
                self.add(_parts(value))
            if isinstance(value, Op):  # Whether two equal operations are one object means nothing.
                del self._seen[id(value)]


def _parts(value: Any) -> Any:
    """What decides how an object behaves. Installed code is known by its name, and the user's by its content."""
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, FunctionType):
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        loads = [] if _is_installed(value.__module__) else list(_loads(value.__code__))
        names, members = [name for name, is_global in loads if is_global], [name for name, _ in loads]
        read = [_globals_read(value.__globals__[name], members) for name in names if name in value.__globals__]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, closure, read]
    if isinstance(value, type):
        module, name = value.__module__, value.__name__
        if _is_installed(module) and getattr(sys.modules[module], name, None) is value:
            return [module, name]
        return [value.__bases__, {key: x for key, x in vars(value).items() if key not in _CLASS_BOOKKEEPING}]
    if isinstance(value, property):
        return value.fget
    if isinstance(value, Op):
        declared = hasattr(value, "__props__") and _is_installed(type(value).__module__)
        return [type(value), [getattr(value, name) for name in value.__props__] if declared else vars(value)]
    if callable(value) and hasattr(value, "__wrapped__"):
        return value.__wrapped__
    if isinstance(value, pd.DataFrame | pd.Series):  # Their pickles change as they are used.
        return [[list(axis) for axis in value.axes], value.to_numpy()]
    try:
        reduce: Any = copyreg.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    except TypeError:  # A lock or an open file, say.
        return [type(value).__qualname__, getattr(value, "__name__", None), getattr(value, "__dict__", None)]
    return reduced if isinstance(reduced, str) else [list(x) if isinstance(x, Iterator) else x for x in reduced]


def _loads(code: CodeType) -> Iterator[tuple[str, bool]]:
    """The names that code uses, and whether each is a global and not an attribute."""
    for step in dis.get_instructions(code):
        if step.opcode in dis.hasname:
            yield step.argval, step.opname in ("LOAD_GLOBAL", "LOAD_NAME")
        elif isinstance(step.argval, CodeType):
            yield from _loads(step.argval)


def _globals_read(value: Any, names: Sequence[str]) -> Any:
    """Of a user's module, the members that a function may name."""
    if isinstance(value, ModuleType) and not _is_installed(value.__name__):
        return {name: vars(value)[name] for name in names if name in vars(value)}
    return value


@cache
def _is_installed(module: str | None) -> bool:
    if module == "__main__" or module not in sys.modules:
        return False
    file = getattr(sys.modules[module], "__file__", None)
    return module in sys.builtin_module_names or str(file).startswith(_INSTALLED)

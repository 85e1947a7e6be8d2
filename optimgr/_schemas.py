"""What the manager knows about each optimizer class. All that differs between them is here."""

from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor, optim

from optimgr._errors import InvalidTypeError, InvalidValueError
from optimgr._kernels import tables


@attrs.frozen
class Plane:
    """A state tensor with one value for each of the parameter's."""

    key: str
    when: str | None = None  # The option that switches it on.
    fresh: str | None = None  # The option that holds its first value, where that is not zero.


@attrs.frozen(kw_only=True)
class Schema:
    """The defaults describe a class about which nothing is known."""

    stock: bool = False  # One of torch's own classes, exactly.
    declared: bool = False  # Stock or registered: its state holds plain tensors, by parameter.
    elementwise: bool = False
    by_rows: bool = False  # Takes sparse gradients only, so regions are whole rows.
    takes_sparse: bool = False
    couples_tensors: bool = False
    only_matrices: bool = False
    eager: bool = False  # Makes state in its constructor, not in its first step.
    counts_steps: bool = True  # Has a "step" in its state.
    scalars: tuple[str, ...] = ()  # Further state that is one number per tensor.
    planes: tuple[Plane, ...] = ()  # Listed where a kernel or a non-zero fresh value needs them.
    rule: np.dtype[Any] | None = None  # The options that its kernel takes.
    read_options: Callable[[Mapping[str, Any]], tuple[Any, ...]] = lambda _: ()

    def needed(self, group: Mapping[str, Any]) -> int:
        """A bit for each listed plane that a group's options call for."""
        needed, bit = 0, 1
        for plane in self.planes:
            if plane.when is None or group[plane.when]:
                needed |= bit
            bit <<= 1
        return needed

    def fresh_value(self, key: str, group: Mapping[str, Any], dtype: torch.dtype) -> complex:
        """What a newly built optimizer has in the plane `key`."""
        option = next((plane.fresh for plane in self.planes if plane.key == key), None)
        value = 0.0 if option is None else float(group[option])
        return complex(value, value) if dtype.is_complex else value

    def is_plane(self, key: str, value: Any, shape: torch.Size) -> bool:
        """Whether an item of the state of a parameter of `shape` has a value for each element."""
        shaped = isinstance(value, Tensor) and value.shape == shape
        return shaped and not self.is_scalar(key, value, shape)

    def is_scalar(self, key: str, value: Any, shape: torch.Size) -> bool:
        """Whether an item of the state of a parameter of `shape` is one number for all of it."""
        if isinstance(value, Tensor):
            return key == "step" or key in self.scalars or (value.ndim == 0 and len(shape) > 0)
        return isinstance(value, int | float)


def new_step(count: float, group: Mapping[str, Any], device: torch.device) -> Tensor:
    """A step count with the dtype and device that torch's optimizers give it."""
    wide = torch.get_default_dtype() is torch.float64 and not group.get("fused")
    on_device = group.get("fused") or group.get("capturable")
    dtype = torch.float64 if wide else torch.float32
    return torch.full((), count, dtype=dtype, device=device if on_device else "cpu")


_adam_rest = itemgetter("eps", "amsgrad", "decoupled_weight_decay")


def _adam_options(group: Mapping[str, Any]) -> tuple[Any, ...]:
    common = group["lr"], group["weight_decay"], group["maximize"]
    return (*common, *group["betas"], *_adam_rest(group))


def _stock(**facts: Any) -> Schema:
    if "rule" in facts:
        facts.setdefault("read_options", itemgetter(*facts["rule"].names))
    return Schema(stock=True, declared=True, **{"elementwise": True, **facts})


_ADAM = _stock(
    planes=(Plane("exp_avg"), Plane("exp_avg_sq"), Plane("max_exp_avg_sq", when="amsgrad")),
    rule=tables.ADAM,
    read_options=_adam_options,
)

_SCHEMAS: dict[type, Schema] = {
    optim.Adam: _ADAM,
    optim.AdamW: _ADAM,
    optim.SGD: _stock(
        planes=(Plane("momentum_buffer", when="momentum"),),
        rule=tables.SGD,
        counts_steps=False,
        takes_sparse=True,
    ),
    optim.Adagrad: _stock(
        planes=(Plane("sum", fresh="initial_accumulator_value"),),
        rule=tables.ADAGRAD,
        eager=True,
        takes_sparse=True,
    ),
    optim.RMSprop: _stock(
        planes=(
            Plane("square_avg"),
            Plane("momentum_buffer", when="momentum"),
            Plane("grad_avg", when="centered"),
        ),
        rule=tables.RMSPROP,
    ),
    optim.Adadelta: _stock(),
    optim.Adamax: _stock(),
    optim.RAdam: _stock(),
    optim.NAdam: _stock(scalars=("mu_product",)),
    optim.ASGD: _stock(scalars=("eta", "mu")),
    optim.Rprop: _stock(planes=(Plane("prev"), Plane("step_size", fresh="lr"))),
    optim.SparseAdam: _stock(by_rows=True, takes_sparse=True),
    optim.Adafactor: _stock(elementwise=False),
    optim.Muon: _stock(elementwise=False, counts_steps=False, only_matrices=True),
    optim.LBFGS: _stock(elementwise=False, counts_steps=False, couples_tensors=True),
}


def schema_for(optimizer: optim.Optimizer) -> Schema:
    """A subclass may change the arithmetic, so it inherits restrictions and nothing else."""
    return _SCHEMAS.get(type(optimizer)) or Schema(
        couples_tensors=isinstance(optimizer, optim.LBFGS)
    )


def register_optimizer(cls: type[optim.Optimizer], *, elementwise: bool) -> None:
    """Declare a third-party optimizer fit for compaction and, if `elementwise`, for regions.

    By registering, you vouch that `cls` makes a parameter's state in its first step, keeps all of
    it in `state[p]`, and holds no other reference to it. `elementwise` adds that an element's
    update depends on no other element, and that each item of state is either shaped like the
    parameter or one number. It takes effect for existing managers too, but not for subclasses.
    """
    if not (isinstance(cls, type) and issubclass(cls, optim.Optimizer)):
        raise InvalidTypeError(f"Expected a subclass of torch.optim.Optimizer, not {cls!r}.")
    known = _SCHEMAS.get(cls, Schema())
    if known.stock and elementwise == known.elementwise:
        return
    if known.stock or issubclass(cls, optim.LBFGS):
        raise InvalidValueError(
            f"optimgr already knows how {cls.__name__} updates. Register only third-party classes."
        )
    _SCHEMAS[cls] = Schema(declared=True, elementwise=bool(elementwise))

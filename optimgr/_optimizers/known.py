"""The rules of torch's optimizers, and of those that users register."""

from typing import Any
from weakref import WeakKeyDictionary

import attrs
from torch import optim

from optimgr._errors import InvalidTypeError, InvalidValueError
from optimgr._optimizers.rule import Kernel, Plane, Rule, Scalar

_RULES: dict[type, Rule] = {}
_UNKNOWN = WeakKeyDictionary[type, Rule]()


def _stock(name: str, *, elementwise: bool = True, **facts: Any) -> Rule:
    rule = Rule(name=name, stock=True, declared=True, elementwise=elementwise, **facts)
    _RULES[getattr(optim, name)] = rule
    return rule


SGD = _stock(
    "SGD",
    planes=(Plane("momentum_buffer", when="momentum"),),
    kernel=Kernel("lr weight_decay momentum dampening", "nesterov", momentum=0.9),
    counts_steps=False,
    takes_sparse=True,
)
ADAM = _stock(
    "Adam",
    planes=(Plane("exp_avg"), Plane("exp_avg_sq"), Plane("max_exp_avg_sq", when="amsgrad")),
    kernel=Kernel("betas lr weight_decay eps", "amsgrad decoupled_weight_decay"),
    saves_numbers=True,
)
ADAGRAD = _stock(
    "Adagrad",
    planes=(Plane("sum", fresh="initial_accumulator_value"),),
    kernel=Kernel("lr weight_decay lr_decay eps initial_accumulator_value", lr_decay=0.1),
    eager=True,
    saves_numbers=True,
    takes_sparse=True,
)
RMSPROP = _stock(
    "RMSprop",
    planes=(Plane("square_avg"), *SGD.planes, Plane("grad_avg", when="centered")),
    kernel=Kernel("lr weight_decay alpha eps momentum", "centered", momentum=0.9),
    saves_numbers=True,
)
_stock("AdamW", planes=ADAM.planes, kernel=ADAM.kernel, saves_numbers=True)
ADADELTA = _stock(
    "Adadelta",
    planes=(Plane("square_avg"), Plane("acc_delta")),
    kernel=Kernel("lr weight_decay rho eps"),
)
ADAMAX = _stock(
    "Adamax",
    planes=(Plane("exp_avg"), Plane("exp_inf")),
    kernel=Kernel("betas lr weight_decay eps"),
)
RADAM = _stock(
    "RAdam",
    planes=ADAM.planes[:2],
    kernel=Kernel("betas lr weight_decay eps", "decoupled_weight_decay"),
)
NADAM = _stock(
    "NAdam",
    planes=ADAM.planes[:2],
    scalars=(Scalar("mu_product"),),
    kernel=Kernel("betas lr weight_decay eps momentum_decay", "decoupled_weight_decay"),
)
ASGD = _stock(
    "ASGD",
    planes=(Plane("ax"),),
    scalars=(Scalar("eta", fresh="lr"), Scalar("mu")),
    kernel=Kernel("lr weight_decay lambd alpha t0 pace", lambd=0.1, t0=3),
    counts_on_device=True,
)
RPROP = _stock(
    "Rprop",
    planes=(Plane("prev"), Plane("step_size", fresh="lr")),
    kernel=Kernel("etas step_sizes lr pace", step_sizes=(0.5, 1.0)),
)
SPARSE_ADAM = _stock(
    "SparseAdam",
    planes=ADAM.planes[:2],
    kernel=Kernel("betas lr eps"),
    by_rows=True,
    takes_sparse=True,
)
_stock("Adafactor", elementwise=False)
_stock("Muon", elementwise=False, counts_steps=False, only_matrices=True, has_only_momentum=True)
_stock("LBFGS", elementwise=False, counts_steps=False, couples_tensors=True)


def rule_for(cls: type) -> Rule:
    """A subclass may change the arithmetic, so it inherits restrictions and nothing else."""
    return _RULES.get(cls) or _UNKNOWN.get(cls) or _UNKNOWN.setdefault(cls, _unknown(cls))


def _unknown(cls: type) -> Rule:
    packages = {each.__module__.partition(".")[0] for each in cls.__mro__}
    return Rule(
        name=cls.__name__,
        couples_tensors=issubclass(cls, optim.LBFGS),
        picks_precision=not packages.isdisjoint({"bitsandbytes", "torchao"}),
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
    known = rule_for(cls)
    if known.stock and elementwise == known.elementwise:
        return
    if known.stock or known.couples_tensors:
        raise InvalidValueError(
            f"optimgr already knows how {cls.__name__} updates. Register only third-party classes."
        )
    _RULES[cls] = attrs.evolve(known, declared=True, elementwise=bool(elementwise))

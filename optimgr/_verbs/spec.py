"""A verb's traits. Each is declared once, beside the verb, and none has a default."""

import enum

import attrs


class Effect(enum.IntEnum):
    """What a verb does. From `STATE` on, every rank must call it alike."""

    REPORTS = enum.auto()  # It reads the manager.
    LOOKS = enum.auto()  # It reads the model's parameters too, past what FSDP has gathered.
    LOCAL = enum.auto()  # What it changes is one rank's own affair.
    STATE = enum.auto()  # It changes state or options, but not what trains.
    REWINDS = enum.auto()  # It goes back to something saved, which an engine must follow.
    LIMITS = enum.auto()  # It makes less train. From here on, ranks need an engine to stay alike.
    ADMITS = enum.auto()  # It may take in the tensors that it names.
    SYNCS = enum.auto()  # It may take in any of the model's, and reports what was edited by hand.
    RESIZES = enum.auto()


@attrs.frozen(kw_only=True)
class VerbSpec:
    """No verb enters a graph: all are kept from `torch.compile`."""

    name: str
    effect: Effect
    ordered: bool  # Whether the order of its targets matters, so that ranks must agree on it.
    in_plans: bool  # Whether an entry of a plan may call it.


VERBS: dict[str, VerbSpec] = {}  # Filled in as the manager declares them.

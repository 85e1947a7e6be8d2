"""What a run can be told."""

import attrs


class UsageError(Exception):
    """The command cannot run as asked. The message is one line."""


@attrs.frozen(kw_only=True)
class Settings:
    """The sizes and choices of one run of one workload. A size that it does not use is 0."""

    steps: int
    warmup: int = 3
    tensors: int = 0
    size: int = 0
    active: int = 0
    churn: int = 0
    rows: int = 0
    window: int = 0
    optimizer: str = "adamw"
    backend: str = "auto"
    device: str = "cpu"
    seed: int = 0

    @property
    def rounds(self) -> int:
        return self.warmup + self.steps

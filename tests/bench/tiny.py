"""Sizes at which every workload takes a moment."""

TINY = {"tensors": 24, "size": 8, "active": 6, "churn": 3, "rows": 40, "window": 4, "steps": 3}


def flags(*names: str) -> list[str]:
    return [word for name in names or TINY for word in (f"--{name}", str(TINY[name]))]

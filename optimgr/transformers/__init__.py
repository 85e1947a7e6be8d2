"""Parameter lifecycles for Hugging Face's Trainer: a callback that manages and runs a plan."""

try:
    import accelerate  # noqa: F401
    import transformers  # noqa: F401
except ModuleNotFoundError as error:
    if error.name not in ("accelerate", "transformers"):
        raise
    raise ModuleNotFoundError(
        "optimgr.transformers needs transformers and accelerate. Install them with: "
        "pip install 'optimgr[transformers]'",
        name=error.name,
    ) from error

from optimgr.transformers._callback import OptimizerManagerCallback

__all__ = ["OptimizerManagerCallback"]

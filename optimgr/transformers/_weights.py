"""What a Trainer's checkpoint of the weights cannot bring back by itself."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from optimgr._checkpoint.shapes import match_shapes
from optimgr._errors import InvalidValueError, warn
from optimgr._native.modules import peel


@contextmanager
def taking_saved_shapes(model: nn.Module) -> Iterator[None]:
    """For the Trainer's own load. Those of the user keep torch's check."""
    with peel(model).register_load_state_dict_pre_hook(_resize):
        yield


def _resize(model: nn.Module, weights: Mapping[str, Any], *_: Any) -> None:
    before = {key: getattr(value, "shape", None) for key, value in model.state_dict().items()}
    if all(before.get(key) in (None, getattr(v, "shape", None)) for key, v in weights.items()):
        return
    tables = {owner: len(table.weight) for owner, table in _vocabularies(model)}
    match_shapes(model, weights)
    # The losses of language models reshape by `vocab_size`, and no configuration is loaded.
    for owner, table in _vocabularies(model):
        for holder in owner, owner.config.get_text_config():
            if getattr(holder, "vocab_size", None) == tables[owner]:
                holder.vocab_size = len(table.weight)


def _vocabularies(model: nn.Module) -> Iterator[tuple[Any, nn.Embedding]]:
    for module in model.modules():
        if hasattr(type(module), "get_input_embeddings"):
            owner: Any = module
            try:
                table = owner.get_input_embeddings()
            except NotImplementedError:  # It reads no tokens.
                continue
            if isinstance(table, nn.Embedding):
                yield owner, table


class BaseWeights:
    """Those that train beside an adapter. The Trainer saves only the adapter of a PEFT model."""

    def __init__(self, model: nn.Module) -> None:
        self._model = peel(model)
        self._trained: set[str] = set()
        named = self._model.named_parameters() if hasattr(self._model, "peft_config") else ()
        self._idle = {name: tensor for name, tensor in named if not tensor.requires_grad}

    def note_gradients(self) -> None:
        """Before each step."""
        woken = {name: tensor for name, tensor in self._idle.items() if tensor.grad is not None}
        adapters = self._in_adapters() if woken else set()
        names = [name for name, tensor in woken.items() if id(tensor) not in adapters]
        if names and not self._trained:
            warn(
                f"{names[0]!r} trains, but is no part of the PEFT adapter. Checkpoints keep it "
                "with the optimizer, and save_model() leaves it out. List its layer in "
                "modules_to_save, or merge the adapter before saving."
            )
        self._trained.update(names)
        for name in woken:
            del self._idle[name]

    def saved(self) -> dict[str, Tensor]:
        named = self._model.named_parameters() if self._trained else ()
        return {name: p.detach().to("cpu", copy=True) for name, p in named if name in self._trained}

    @torch.no_grad()
    def load(self, saved: Mapping[str, Tensor]) -> None:
        present = dict(self._model.named_parameters())
        for name, values in saved.items():
            if name not in present or present[name].shape != values.shape:
                raise InvalidValueError(
                    f"The checkpoint has the weight {name!r} of shape {tuple(values.shape)}, and "
                    "the model has none such. Build the model as it was when saved."
                )
        for name, values in saved.items():
            present[name].copy_(values)
        self._trained.update(saved)

    def _in_adapters(self) -> set[int]:
        from peft import get_peft_model_state_dict

        model: Any = self._model
        live, found = model.state_dict(keep_vars=True), set[int]()
        for name in model.peft_config:
            saved = get_peft_model_state_dict(model, live, name, save_embedding_layers=False)
            found.update(map(id, saved.values()))
        return found

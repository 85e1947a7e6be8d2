"""The versions of all that is saved, and the way from each older one to the present."""

from collections.abc import Callable
from typing import Any, NoReturn

import attrs

from optimgr._errors import InvalidValueError


@attrs.frozen
class Format:
    """Saved data is `(version, fields)`. `migrations[n]` turns fields of version `n` to `n + 1`."""

    what: str
    version: int
    migrations: dict[int, Callable[[Any], Any]] = attrs.Factory(dict)

    def encode(self, fields: dict[str, Any]) -> tuple[int, dict[str, Any]]:
        """A tuple, because torch.distributed.checkpoint stores and loads one of those whole."""
        return self.version, fields

    def decode(self, encoded: Any) -> Any:
        if not (isinstance(encoded, tuple | list) and encoded and type(encoded[0]) is int):
            damaged("its metadata does not begin with a format version", self.what)
        if encoded[0] > self.version:
            raise InvalidValueError(
                f"This {self.what} has format version {encoded[0]}, and this optimgr reads "
                f"versions up to {self.version}. Upgrade optimgr."
            )
        if encoded[0] < 1:
            damaged(f"there is no format version {encoded[0]}", self.what)
        if len(encoded) != 2:
            damaged("its metadata is invalid (it is no pair of a version and fields)", self.what)
        first, fields = encoded
        for version in range(first, self.version):
            fields = self.migrations[version](fields)
        return fields

    def pickle(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {"optimgr": self.encode(fields)}

    def unpickle(self, state: dict[str, Any]) -> Any:
        """Pickles of version 1 do not say so."""
        return self.decode(state.get("optimgr", (1, state)))


CHECKPOINT = Format("checkpoint", 1)
# Pickles refer to tensors, modules and schedulers themselves, and are plain data otherwise.
MANAGER = Format("pickled manager", 2)
SNAPSHOT = Format("pickled snapshot", 2)
GROUP = Format("pickled group", 2)
KEYED = Format("pickled KeyedEmbedding", 1)


def damaged(cause: str, what: str = CHECKPOINT.what) -> NoReturn:
    raise InvalidValueError(
        f"This {what} is damaged: {cause}. Pass all that state_dict() returned, or use an "
        "earlier checkpoint."
    )

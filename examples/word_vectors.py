"""Word vectors from a stream of text, with an open vocabulary and a cap on rows.

Skip-gram learns to tell a word's neighbours from random words, in one pass. The default text is
the docstrings of the Python that runs this, and every tenth passage of it is held out.

The keyed table is compared with three plain ones that take as much memory. They cannot know the
words beforehand either: two give rows to the first words that come, and one more to all the rest,
and the third hashes words to rows.
"""

import argparse
import re
import sysconfig
from collections.abc import Callable, Iterator
from hashlib import blake2b
from pathlib import Path

import torch
from torch import Tensor, nn, optim
from torch.nn.functional import softplus

from optimgr import KeyedEmbedding, OptimizerManager

WIDTH, PASSAGE, WINDOW = 32, 256, 2
# A row has a word's two vectors, each with Adam's two moments. A keyed one also has its step
# count, and its id's share of the directory.
PLAIN_ROW_BYTES = 3 * 2 * WIDTH * 4
KEYED_ROW_BYTES = PLAIN_ROW_BYTES + 4 + 40
Learner = tuple[Callable[[Tensor], Tensor], optim.Optimizer]


def docstrings() -> Iterator[str]:
    library = Path(sysconfig.get_path("stdlib"))
    for path in sorted([*library.glob("*.py"), *library.glob("*/*.py")]):
        if not {"site-packages", "test"} & set(path.relative_to(library).parts):
            yield from re.findall(r'"""(.*?)"""', path.read_text("utf-8", "replace"), re.DOTALL)


def passages(text: str, most_words: int) -> Tensor:
    words = re.findall(r"[^\W\d_]+", text.casefold())[:most_words]
    digests = {word: blake2b(word.encode(), digest_size=8).digest() for word in set(words)}
    ids = [int.from_bytes(digests[word], "little", signed=True) for word in words]
    return torch.tensor(ids[: len(ids) // PASSAGE * PASSAGE]).view(-1, PASSAGE)


def loss_on(look_up: Callable[[Tensor], Tensor], passage: Tensor, noise: Tensor) -> Tensor:
    (words, contexts), strangers = look_up(passage).chunk(2, 1), look_up(noise)[:, WIDTH:]
    shifts = [shift for shift in range(-WINDOW, WINDOW + 1) if shift]
    near = [softplus(-(words * contexts.roll(shift, 0)).sum(1)) for shift in shifts]
    far = [softplus((words * strangers.roll(shift, 0)).sum(1)) for shift in shifts]
    return torch.cat(near + far).mean()


def first_values(count: int) -> Tensor:
    return torch.cat([torch.randn(count, WIDTH) / WIDTH, torch.zeros(count, WIDTH)], 1)


def keyed(rows: int, rate: float) -> Learner:
    table = KeyedEmbedding(
        2 * WIDTH, max_rows=rows, evict="lfu", init=lambda ids: first_values(len(ids))
    )
    return table, OptimizerManager(optim.Adam(table.parameters(), rate), table)


def plain(rows: int, rate: float, *, sparse: bool, hashing: bool = False) -> Learner:
    rows, places = rows * KEYED_ROW_BYTES // PLAIN_ROW_BYTES, dict[int, int]()
    table = nn.Embedding.from_pretrained(first_values(rows), freeze=False, sparse=sparse)

    def look_up(ids: Tensor) -> Tensor:
        if hashing:
            return table(ids % rows)
        for word in ids.tolist() if torch.is_grad_enabled() else ():
            if len(places) < rows - 1:
                places.setdefault(word, len(places))
        return table(torch.tensor([places.get(word, rows - 1) for word in ids.tolist()]))

    return look_up, (optim.SparseAdam if sparse else optim.Adam)(table.parameters(), rate)


LEARNERS: dict[str, Callable[[int, float], Learner]] = {
    "keyed, exact Adam": keyed,
    "first come, SparseAdam": lambda *args: plain(*args, sparse=True),
    "first come, dense Adam": lambda *args: plain(*args, sparse=False),
    "hashing, SparseAdam": lambda *args: plain(*args, sparse=True, hashing=True),
}


def held_out_loss(name: str, text: Tensor, rows: int, rate: float) -> float:
    torch.manual_seed(0)
    noise = text.flatten()[torch.randint(text.numel(), text.shape)]
    is_held_out = torch.arange(len(text)) % 10 == 9
    look_up, optimizer = LEARNERS[name](rows, rate)
    for pair in zip(text[~is_held_out], noise[~is_held_out], strict=True):
        loss_on(look_up, *pair).backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        pairs = zip(text[is_held_out], noise[is_held_out], strict=True)
        return torch.stack([loss_on(look_up, *pair) for pair in pairs]).mean().item()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="a file in UTF-8")
    parser.add_argument("--words", type=int, default=10**7, help="the most to read")
    parser.add_argument("--rows", type=int, default=2000, help=f"at least {2 * PASSAGE}")
    parser.add_argument("--rates", type=float, nargs="+", default=[0.003, 0.01, 0.03, 0.1])
    given = parser.parse_args(arguments)
    source = given.text.read_text("utf-8-sig") if given.text else " ".join(docstrings())
    if len(text := passages(source, given.words)) < 10:
        parser.error(f"the text needs at least {10 * PASSAGE:,} words")
    print(f"{text.numel():,} words, {len(text.unique()):,} distinct. Chance has a loss of 0.693.")
    for name in LEARNERS:
        loss, rate = min((held_out_loss(name, text, given.rows, r), r) for r in given.rates)
        print(f"{name:24}held-out loss {loss:.4f}, at its best rate of {rate}")
        assert loss < 0.693


if __name__ == "__main__":
    main()

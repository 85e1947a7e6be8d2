"""Large CPU chunks are mappings, which are used again only once nothing can reach them."""

import sys

import pytest
import torch

from optimgr._arena import chunks
from tests.operations.support import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
CPU, SIZE = torch.device("cpu"), 1 << 20


def test_memory_is_reused_only_after_its_last_view_has_gone():
    chunks._spare.clear()
    storage = chunks.new_chunk(SIZE, CPU).fill_(1).untyped_storage()[16:32]
    other = chunks.new_chunk(SIZE, CPU, at_once=True).fill_(2)
    assert storage.tolist() == [1] * 16
    del storage
    reused = chunks.new_chunk(2 * SIZE, CPU, at_once=True)
    assert reused.shape == (2 * SIZE,)
    assert reused[:SIZE].eq(1).all()
    reused.fill_(3)
    assert other.eq(2).all()


@pytest.mark.parametrize("spare", [False, True])
def test_too_large_a_chunk_is_a_lack_of_memory(spare):
    chunks._spare.clear()
    if spare:
        chunks.new_chunk(SIZE, CPU)
    with pytest.raises(torch.OutOfMemoryError):
        chunks.new_chunk(1 << 60, CPU, at_once=True)


def test_a_forked_child_writes_to_a_copy():
    script = f"""
import os, torch
from optimgr._arena.chunks import new_chunk

chunk = new_chunk({SIZE}, torch.device("cpu"))
chunk[0] = 1
if not os.fork():
    chunk[0] = 2
    os._exit(0)
os.wait()
print(int(chunk[0]))
"""
    assert run_python("-c", script).strip() == "1"


@pytest.mark.parametrize("words", ["can't allocate memory", "not enough memory"])
def test_each_platforms_lack_of_memory_is_one_error(words, monkeypatch):
    def empty(*args, **kwargs):
        raise RuntimeError(f"DefaultCPUAllocator: {words}: you tried to allocate 64 bytes.")

    monkeypatch.setattr(torch, "empty", empty)
    with pytest.raises(torch.OutOfMemoryError, match="No room for 64 bytes"):
        chunks.new_chunk(64, torch.device("cpu"))

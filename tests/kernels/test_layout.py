"""Layouts in DLPack's terms."""

import runpy

import pytest
import torch

from optimgr._kernels import layout


@pytest.mark.parametrize(("hip", "code"), [(None, 2), ("6.4", 10)])
def test_a_rocm_tensor_has_a_device_type_of_its_own(monkeypatch, hip, code):
    monkeypatch.setattr(torch.version, "hip", hip)
    signature = runpy.run_path(layout.__file__)["signature"]
    facts = layout.Layout(torch.Size([2]), (1,), torch.float32, torch.device("cuda:1"))
    assert signature(facts)[layout.DEVICE] == code | 1 << 32

"""Each way to copy, against one stock optimizer for each element, moved by the same function."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from optimgr import OptimizerManager
from tests.invariants import violations
from tests.regions.elementwise import OPTIMIZERS, Element, Elementwise

ROWS, MASK = torch.tensor([2, 0, 2]), torch.arange(12).view(4, 3) % 5 < 2


def into(shape, write):
    def build(a, b):
        write(result := a.new_zeros(shape), a, b)
        return result

    return build


def through_out(a, b):
    torch.index_select(a, 0, ROWS, out=(out := a.new_empty(0)))
    return out


def with_an_index_that_changes(a, b):
    picked = a[index := ROWS.clone()]
    index.zero_()
    return picked


def row_by_row(result, a, b):
    for i in range(4):
        result[2 * i], result[2 * i + 1] = a[i], b[3 - i]


def shuffled_in_place(a, b):
    result = a.clone()
    result[[1, 2, 3, 0]] = result.clone()
    return result


def copied_before_a_write(a, b):
    early, late = (base := a.clone()).clone(), base
    late[0] = b[1]
    return torch.cat([early, late])


def in_inference_mode(a, b):
    with torch.inference_mode():
        result = torch.hstack([a.t().reshape(4, 3), b.to(torch.float32).tile(1, 2)]).double()
    return result.clone()


# Zeros stand for what is fresh.
COPIES = {
    "alias": lambda a, b: b,
    "slice": lambda a, b: a[1:, ::2],
    "clone": lambda a, b: b.clone(),
    "deepcopy": lambda a, b: copy.deepcopy(b),
    "cast": lambda a, b: a.half().double(),
    "transpose": lambda a, b: a.t().contiguous(),
    "reshape": lambda a, b: a.t().reshape(2, 6),
    "index": lambda a, b: a[ROWS],
    "mask": lambda a, b: a[MASK],
    "columns": lambda a, b: a.index_select(1, ROWS),
    "gather": lambda a, b: a.gather(0, ROWS[None]),
    "embedding": lambda a, b: F.embedding(ROWS, a),
    "cat": lambda a, b: torch.cat([a, torch.zeros_like(a), b], 1),
    "stack": lambda a, b: torch.stack([a[0], b[1]]),
    "chunk": lambda a, b: torch.cat(a.chunk(2)[::-1]),
    "repeat": lambda a, b: a[:2].repeat(2, 1).repeat_interleave(2, 1),
    "expand": lambda a, b: a[0].expand(2, 3).clone(),
    "flip and roll": lambda a, b: a.flip(0).roll(1, 1).rot90(),
    "pad": lambda a, b: F.pad(a, (1, 0, 0, 2)),
    "reflect": lambda a, b: F.pad(a[None], (1, 1), "reflect"),
    "where": lambda a, b: torch.where(MASK, a, b),
    "masked_fill": lambda a, b: a.masked_fill(MASK, 0),
    "tril": lambda a, b: a.tril(),
    "block_diag": lambda a, b: torch.block_diag(a, b),
    "index_copy": lambda a, b: a.index_copy(0, ROWS[:2], b[:2]),
    "view copy": lambda a, b: torch.transpose_copy(a, 0, 1),
    "copy_": into((6, 4), lambda r, a, b: r[1:5, :3].copy_(a)),
    "broadcast": into((2, 3), lambda r, a, b: r.copy_(b[1])),
    "foreach": into((8, 3), lambda r, a, b: torch._foreach_copy_([r[4:], r[:4]], [a, b])),
    "index_put_": into((5, 3), lambda r, a, b: r.index_put_((ROWS[:2],), b[:2])),
    "masked_scatter_": into((4, 3), lambda r, a, b: r.masked_scatter_(MASK, a)),
    "scatter_": into((4, 3), lambda r, a, b: r.scatter_(0, ROWS[None], b)),
    "row by row": into((8, 3), row_by_row),
    "out": through_out,
    "changing index": with_an_index_that_changes,
    "shuffle": shuffled_in_place,
    "copy before write": copied_before_a_write,
    "inference mode": in_inference_mode,
    "nothing left": lambda a, b: a[:0].clone(),
}


class Scene:
    """`a` has clocks by row and a frozen row. `b` is younger."""

    def __init__(self, name, backend="auto"):
        torch.manual_seed(0)
        self.cls, self.options = OPTIMIZERS[name]
        self.model = nn.ParameterDict({k: torch.randn(4, 3, dtype=torch.float64) for k in "ab"})
        optimizer = self.cls(self.model.parameters(), **self.options)
        self.manager = OptimizerManager(optimizer, self.model, backend=backend)
        self.twins = {k: Elementwise(p, self.cls, self.options) for k, p in self.model.items()}
        self.step("a")
        self.step("a", "b")
        self.manager.freeze("a", index=[2])
        self.step("a", "b")

    def step(self, *names):
        for name in names:
            p = self.model[name]
            p.grad = torch.randn_like(p)
            self.twins[name].step(p.grad, ~self.manager.frozen_mask(p).expand(p.shape))
        self.manager.step()
        self.manager.zero_grad()

    def expect(self, name, origins):
        """`origins` counts from 1 through `a` and `b`."""
        elements = [*self.twins["a"].elements.flat, *self.twins["b"].elements.flat]
        twin = Elementwise(p := self.model[name], self.cls, self.options)
        for i, origin in enumerate(origins.flatten().long().tolist()):
            value = p.detach().flatten()[i]
            heir = copy.deepcopy(elements[origin - 1]) if origin else None
            twin.elements.reshape(-1)[i] = heir = heir or Element(value, self.cls, self.options)
            heir.param.data.fill_(value)
        self.twins[name] = twin
        frozen = self.manager.frozen_mask(p).expand(p.shape)
        assert frozen.equal((origins > 6) & (origins <= 9))
        for _ in range(2):
            self.step(*self.model)
            for key, each in self.twins.items():
                each.check(self.manager, self.model[key])
        assert violations(self.manager) == []


def numbered():
    return torch.arange(1.0, 25.0, dtype=torch.float64).view(2, 4, 3).clone().unbind()


def check(move, optimizer, name, backend="auto"):
    scene = Scene(optimizer, backend)
    with scene.manager.surgery() as changes:
        scene.model[name] = nn.Parameter(move(scene.model.a.data, scene.model.b.data))
        if name != "b":  # Two parameters on the same memory would step it twice.
            scene.model[name].data = scene.model[name].data.clone()
        elif scene.model.b.untyped_storage() is scene.model.a.untyped_storage():
            scene.model.b.data = scene.model.b.data.clone()
    origins = move(*(each.clone() for each in numbered()))
    assert changes.inherited == {name: origins.count_nonzero()}
    assert (changes.added, changes.replaced) == ((("c",), ()) if name == "c" else ((), ("b",)))
    scene.expect(name, origins)


@pytest.mark.parametrize("name", ["b", "c"])
@pytest.mark.parametrize("how", COPIES)
def test_copied_elements_keep_state_clock_and_frozen_status(how, name):
    check(COPIES[how], "Adam", name)


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_fresh_elements_beside_copied_ones_start_as_newly_built(optimizer, backend):
    check(COPIES["cat"], optimizer, "b", backend)


def test_a_parameter_that_stays_keeps_its_own_where_nothing_was_copied_in():
    scene, (a, b) = Scene("NAdam"), numbered()
    with scene.manager.surgery() as changes, torch.no_grad():
        scene.model.b[0] = scene.model.a[2]
        scene.model.b[1] = torch.randn(3, dtype=torch.float64)
        scene.model.b.mul_(2)
    b[0] = a[2]
    assert (changes.added, changes.replaced, changes.inherited) == ((), (), {})
    scene.expect("b", b)


def test_assigning_data_of_the_same_shape_keeps_state_between_the_copies():
    scene, (a, b) = Scene("Adam"), numbered()
    with scene.manager.surgery():
        scene.model.b.data = torch.cat([scene.model.b.data[:3] + 1, scene.model.a.data[:1]])
    scene.expect("b", torch.cat([b[:3], a[:1]]))


def test_editing_a_copy_keeps_its_state_and_overwriting_it_does_not():
    scene, (a, _) = Scene("Adam"), numbered()
    with scene.manager.surgery():
        values = scene.model.a.data.clone().mul_(0.5)
        values[0], values[1] = 0, torch.randn(3, dtype=torch.float64)
        scene.model["c"] = values
    a[1] = 0
    scene.expect("c", a)


@pytest.mark.parametrize(
    "compute",
    [
        lambda a: torch.from_numpy(np.array(a.numpy())),
        lambda a: torch.tensor(a.tolist(), dtype=a.dtype),
        lambda a: a * 1,
        lambda a: a.view(torch.int32).flip(1).flip(1).view(a.dtype),
        lambda a: torch.zeros_like(a).index_put_((torch.arange(4),), a, accumulate=True),
    ],
)
def test_equal_values_that_were_not_traced_start_fresh(compute):
    scene = Scene("Adam")
    with scene.manager.surgery() as changes:
        scene.model["b"] = compute(scene.model.b.data)
    assert changes.inherited == {"b": 0}
    scene.expect("b", torch.zeros(4, 3))


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize(
    "edit",
    [
        lambda state, p: state[p]["exp_avg"].zero_(),
        lambda state, p: state[p]["step"].fill_(99),
        lambda state, p: state[p].update(exp_avg=torch.zeros(1)),
        lambda state, p: setattr(state[p]["exp_avg"], "data", torch.zeros(1)),
        lambda state, p: state.pop(p),
        lambda state, p: state.update({p: {}}),
        lambda state, p: state.clear(),
    ],
)
def test_what_was_traced_overrides_edits_to_state(edit, backend):
    scene, (a, b) = Scene("Adam", backend), numbered()
    with scene.manager.surgery():
        for name in "ab":
            edit(scene.manager.state, scene.model[name])
            scene.model[name] = scene.model[name].data.clone()
        scene.model["c"] = torch.cat([scene.model.a.data, scene.model.b.data])
    scene.expect("c", torch.cat([a, b]))


def test_parameters_that_share_one_flat_buffer_are_told_apart():
    scene, (a, b) = Scene("Adam"), numbered()
    flat = nn.utils.parameters_to_vector(scene.model.parameters()).detach()
    nn.utils.vector_to_parameters(flat, scene.model.parameters())
    with scene.manager.surgery() as changes:
        scene.model["c"] = flat[9:15].clone()
    assert changes.replaced == ()
    scene.expect("c", torch.cat([a[3], b[0]]))


def test_more_sources_than_a_byte_can_number():
    nodes = nn.ParameterList(torch.randn(1) for _ in range(300))
    manager = OptimizerManager(torch.optim.Adam(nodes), nodes)
    for count in 300, 100:
        torch.cat(list(nodes)[:count]).square().sum().backward()
        manager.step()
        manager.zero_grad()
    expected = torch.cat([manager.state[node]["exp_avg"] for node in nodes])
    with manager.surgery():
        nodes.append(torch.cat([node.data for node in nodes]))
    assert manager.state[nodes[-1]]["exp_avg"].equal(expected)
    assert manager.step_counts(nodes[-1]).tolist() == [2] * 100 + [1] * 200

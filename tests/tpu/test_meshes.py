"""`make_mesh` on made-up TPU slices, which JAX's own functions lay out."""

import itertools
import types

import numpy as np
import pytest

import jaxshard as js
from jaxshard.sharding.mesh import read_sizes
from tests.support import tpu
from tests.support.machines import Tpu

pytestmark = [pytest.mark.each_jax, pytest.mark.filterwarnings("error::UserWarning")]


@pytest.fixture
def grid(monkeypatch):
    """Returns the devices of a mesh on slices of this shape. A real `Mesh` takes no stand-ins."""
    monkeypatch.setattr(
        "jaxshard.sharding.mesh.Mesh", lambda d, _: types.SimpleNamespace(devices=d)
    )

    def of(text, shape, slices=1, kind="TPU v5 lite", cores=1):
        places = itertools.product(*map(range, (slices, *shape[::-1], cores)))
        pool = [Tpu(kind, (x, y, z), core, number) for number, z, y, x, core in places]
        devices = js.make_mesh(devices=pool, **read_sizes(text)).devices
        assert len(set(devices.flat)) == devices.size
        return devices

    return of


def crossing(devices):
    """For each axis, the number of slices that one line along it passes through."""
    numbers = np.vectorize(lambda device: device.slice_index)(devices)
    lines = (np.moveaxis(numbers, axis, -1).reshape(-1, n) for axis, n in enumerate(numbers.shape))
    return tuple(max(len(set(line)) for line in each) for each in lines)


@pytest.mark.parametrize(
    ("text", "slices", "shape", "expected"),
    [
        ("data=4,fsdp=4,tensor=2", 2, (4, 4, 1, 1, 2), (2, 1, 1, 1, 1)),
        ("fsdp=-1,pipeline=2", 2, (1, 16, 2, 1, 1), (1, 1, 2, 1, 1)),
        ("fsdp=-1,expert=2", 2, (1, 16, 1, 2, 1, 1), (1, 2, 1, 1, 1, 1)),
        ("data=2,pipeline=3,tensor=16", 6, (2, 1, 3, 1, 16), (2, 1, 3, 1, 1)),
    ],
)
def test_the_quietest_axes_cross_the_slices(text, slices, shape, expected, grid):
    devices = grid(text, (4, 4, 1), slices)
    assert (devices.shape, crossing(devices)) == (shape, expected)


def test_a_busy_axis_across_slices_warns(grid):
    with pytest.warns(UserWarning, match="The tensor axis crosses TPU slices"):
        assert crossing(grid("tensor=8", (2, 2, 1), 2)) == (1, 1, 1, 1, 2)


def test_unequal_shares_of_the_slices_are_refused(grid):
    with pytest.raises(ValueError, match="takes 4, 2 devices.*data=-1"):
        grid("data=6", (2, 2, 1), 2)


def test_on_part_of_a_host_an_axis_is_a_ring_of_neighbours(grid):
    places = np.array([device.coords for device in grid("fsdp=4", (2, 4, 1)).flat])
    assert abs(places - np.roll(places, 1, 0)).sum(1).tolist() == [1] * 4


def test_devices_that_fill_no_box_keep_their_order(grid):
    devices = grid("tensor=3", (2, 2, 1))
    assert [device.coords for device in devices.flat] == [(0, 0, 0), (1, 0, 0), (0, 1, 0)]


def test_the_two_cores_of_a_chip_share_the_tensor_axis(grid):
    devices = grid("data=2,fsdp=4,tensor=2", (2, 2, 1), 2, "TPU7x", cores=2)
    assert all(one.coords == other.coords for one, other in devices.reshape(-1, 2))


def test_a_tpu_gets_no_compiler_options():
    assert js.compiler_options(tpu.mesh("data=2")) == {}

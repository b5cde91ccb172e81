"""Containers as each format version wrote them. They must open in every later release: never remake one."""

import numpy as np
import pytest
from support import ROOT, error_in_range

import coli
from coli.checkpoint.container import FORMAT_VERSION

RELEASED = sorted((ROOT / "tests" / "released").glob("container-*"))


@pytest.mark.parametrize("folder", RELEASED, ids=lambda folder: folder.name)
def test_it_gives_the_logits_that_it_gave(folder):
    expected = np.loadtxt(folder / "logits.txt")
    with coli.load(folder) as engine:
        assert error_in_range(engine.logits(range(len(expected))), expected) < 1e-3


def test_every_version_has_one():
    assert {int(folder.name.split("-")[1]) for folder in RELEASED} == set(range(1, FORMAT_VERSION + 1))

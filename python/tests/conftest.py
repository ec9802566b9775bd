import lowtide
import pytest
from support import METHODS, NAMED


@pytest.fixture
def runtime():
    with lowtide.Runtime(threads=1) as runtime:
        yield runtime


@pytest.fixture
def method(runtime):
    """Loads one of the methods of fixtures/make.py."""
    return lambda name, **options: runtime.load(METHODS, entry=name, **options)


@pytest.fixture
def affine(runtime):
    """It gives x * 2 + 1."""
    return runtime.load(METHODS)


@pytest.fixture
def named(runtime):
    return runtime.load(NAMED)

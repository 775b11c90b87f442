"""The Python scope. What the choice does to a call is tested on the simulated device, and in tests/gpu."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import shoal
from shoal import _C


def choice():
    current = _C._exchange_avoid_record_streams(None)
    _C._exchange_avoid_record_streams(current)
    return current


def test_scopes_nest_and_end_on_an_exception():
    with shoal.avoid_record_streams(True):
        with pytest.raises(KeyError), shoal.avoid_record_streams(False):
            assert choice() is False
            raise KeyError
        assert choice() is True
    assert choice() is None


def test_a_scope_applies_only_to_its_thread():
    with shoal.avoid_record_streams(True), ThreadPoolExecutor(1) as other:
        assert other.submit(choice).result() is None


def test_the_flag_must_be_a_bool():
    with pytest.raises(TypeError, match="True or False"), shoal.avoid_record_streams("0"):
        pass

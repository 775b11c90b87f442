"""The ways of placing ranks that the backend's tests run on, as arguments of `harness.run`."""

import os

import pytest

# `make test-transports` also runs these over libfabric.
BETWEEN_HOSTS = "libfabric" if "STRICT_LIBFABRIC" in os.environ else "tcp"


def apart(rank):
    """No two ranks share memory."""
    return {"SHOAL_TRANSPORT": BETWEEN_HOSTS} | ({"SHOAL_HOST": f"host{rank}"} if BETWEEN_HOSTS == "libfabric" else {})


on_each_transport = pytest.mark.parametrize("env", [{}, apart], ids=["shm", BETWEEN_HOSTS])

on_each_layout = pytest.mark.parametrize(
    "layout",
    [
        pytest.param({"size": 1}, id="alone"),
        pytest.param({"size": 3}, id="shm"),
        pytest.param({"size": 3, "env": apart}, id=BETWEEN_HOSTS),
        pytest.param({"size": 6, "hosts": [0, 0, 0, 1, 2, 2]}, id="3+1+2"),
        pytest.param({"size": 4, "hosts": [0, 1, 0, 1]}, id="interleaved"),
    ],
)

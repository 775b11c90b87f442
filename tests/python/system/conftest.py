import contextlib

import pytest
import torch

import namespaces


def pytest_addoption(parser):
    parser.addoption("--full-length", action="store_true", help="500 chaos trials, and a soak of a million calls")


@pytest.fixture(scope="session", autouse=True)
def imports_before_forking():
    """An optimizer's first use imports much of torch, which would take every forked rank seconds."""
    import shoal.fsdp  # noqa: F401

    torch.optim.SGD([torch.zeros(1)]).step()


@pytest.fixture
def make_network():
    with contextlib.ExitStack() as cleanup:

        def make(hosts, **options):
            try:
                return cleanup.enter_context(namespaces.network(hosts, **options))
            except namespaces.UnavailableError as error:
                pytest.skip(str(error))

        yield make

"""Training that goes on after a process or a host is lost. See docs/survival.md."""

from shoal.survival._job import survive
from shoal.survival._run import Run, protect

__all__ = ["Run", "protect", "survive"]

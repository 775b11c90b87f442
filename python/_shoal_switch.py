"""What every `import torch` runs. It lies outside the package, so that without SHOAL_REPLACE nothing more is loaded."""

import os


def on_import_of_torch() -> None:
    if not os.environ.get("SHOAL_REPLACE"):
        return
    try:
        from shoal import _replace

        _replace.follow_environment()
    except (ImportError, ValueError) as error:
        # torch would bury an exception under its advice to load no extensions, and some callers would swallow it.
        raise SystemExit(f"shoal: {error}") from error

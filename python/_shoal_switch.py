"""What every `import torch` runs. It lies outside the package, which is loaded only if a variable asks for it."""

import os


def _is_as_under_shoal_run() -> bool:
    on_one_machine = os.environ.get("LOCAL_WORLD_SIZE", "") == os.environ.get("WORLD_SIZE")
    return on_one_machine and os.environ.get("MASTER_ADDR") == "127.0.0.1" and "TORCHELASTIC_RUN_ID" not in os.environ


def on_import_of_torch() -> None:
    if _is_as_under_shoal_run():
        # torch makes the store before it loads the backend that a program names.
        from _shoal_store import narrow_stores

        narrow_stores()
    if not os.environ.get("SHOAL_REPLACE") and os.environ.get("SHOAL_PROTECT", "0") in ("", "0"):
        return
    try:
        from shoal import _replace

        _replace.follow_environment()
    except (ImportError, ValueError) as error:
        # torch would bury an exception under its advice to load no extensions, and some callers would swallow it.
        raise SystemExit(f"shoal: {error}") from error

"""`shoal checkpoint` for URLs. The command hands those over to here, because the clients of stores are Python's."""

import argparse
import os
import sys

from shoal._C import checkpoint as native
from shoal.checkpoint import CheckpointError, export
from shoal.checkpoint._stores import location


def main() -> None:
    parser = argparse.ArgumentParser(prog="shoal checkpoint")
    actions = parser.add_subparsers(dest="action", required=True)
    inspecting, verifying, exporting = map(actions.add_parser, ("inspect", "verify", "export"))
    for action in (inspecting, verifying, exporting):
        action.add_argument("path")
    inspecting.add_argument("--all", action="store_true")
    exporting.add_argument("folder")
    exporting.add_argument("--overwrite", action="store_true")
    exporting.add_argument("--rank", type=int)
    arguments = parser.parse_args()
    try:
        if arguments.action == "inspect":
            print(os.fsdecode(native.inspect(location(arguments.path), arguments.all)), end="")
        elif arguments.action == "verify":
            print(os.fsdecode(native.verify(location(arguments.path))), "is whole")
        else:
            export(arguments.path, arguments.folder, overwrite=arguments.overwrite, rank=arguments.rank)
            print("exported to", arguments.folder)
    except (CheckpointError, FileNotFoundError, ValueError) as error:
        sys.exit(f"shoal: {error}")


if __name__ == "__main__":
    main()

"""usage: link_torch.py SITE_PACKAGES

Links this Python's torch, and what it requires, into another environment, which spares a download of gigabytes.
"""

import importlib.metadata
import re
import sys
from pathlib import Path


def link(name, site, seen):
    try:
        package = importlib.metadata.distribution(name)
    except importlib.metadata.PackageNotFoundError:
        return  # It is required only on other platforms, or for extras.
    if package.name in seen or any(site.glob(f"{package.name}-*-info")):
        return
    seen.add(package.name)
    for top in {file.parts[0] for file in package.files or ()} - {"..", "__pycache__"}:
        if not (site / top).exists():
            (site / top).symlink_to(package.locate_file(top))
    for requirement in package.requires or ():
        if package.name == "cuda-toolkit" or "extra ==" not in requirement:
            link(re.match(r"[\w.-]+", requirement)[0], site, seen)


link("torch", Path(sys.argv[1]), set())

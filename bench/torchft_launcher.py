"""Runs torchft's lighthouse and two replicas of torchft_job.py, and starts a replica again when it dies.

usage: torchft_launcher.py FOLDER
"""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from torchft.coordination import LighthouseServer


def main() -> None:
    # With the default of 5 s, the survivor would wait that long for the dead replica.
    lighthouse = LighthouseServer("127.0.0.1:0", min_replicas=1, join_timeout_ms=1000, heartbeat_timeout_ms=1000)
    os.environ["TORCHFT_LIGHTHOUSE"] = f"http://127.0.0.1:{lighthouse.address().rpartition(':')[2]}"
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    replicas: dict[str, subprocess.Popen[bytes]] = {}
    try:
        for _ in range(10**5):
            for name in "01":
                if name not in replicas or replicas[name].poll() is not None:
                    job = Path(__file__).with_name("torchft_job.py")
                    replicas[name] = subprocess.Popen([sys.executable, job, sys.argv[1], name])
            time.sleep(0.05)
    finally:
        for replica in replicas.values():
            replica.kill()
            replica.wait()


if __name__ == "__main__":
    main()

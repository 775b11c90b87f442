"""S3 servers on loopback, for the tests and the benchmark of stores: moto, or the real one of SeaweedFS."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

BUCKET = "runs"
# With these a client reaches nothing but its endpoint, and uses no real key.
SETTINGS = {
    "AWS_ENDPOINT_URL": "http://127.0.0.1:1",
    "AWS_ACCESS_KEY_ID": "dummy-key-id",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_EC2_METADATA_DISABLED": "true",
}
_START_SECONDS = 180


def keep_clients_on_loopback() -> None:
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
        del os.environ[name]
    os.environ.update(SETTINGS)


def plain_client(endpoint: str) -> Any:
    """One that shares no code with fsspec's."""
    from botocore.session import Session

    return Session().create_client("s3", endpoint_url=endpoint)


@contextlib.contextmanager
def serve(kind: str, folder: str | None = None) -> Iterator[str]:
    """Gives the endpoint of a server that has BUCKET. `kind` is moto or seaweedfs."""
    with tempfile.TemporaryDirectory(dir=folder) as data, Path(data, "log").open("w") as log:
        ports = _free_ports(8)
        moto = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(ports[0])]
        command = moto if kind == "moto" else _seaweedfs(data, ports)
        server = subprocess.Popen(command, cwd=data, stdout=log, stderr=log)
        try:
            if not _make_bucket(server, ports[0]):
                raise RuntimeError(f"{kind} did not start:\n{Path(data, 'log').read_text()[-3000:]}")
            yield f"http://127.0.0.1:{ports[0]}"
        finally:
            server.kill()
            server.wait()
            # No option moves these.
            for name in (f"seaweedfs-*-grpc-{port}.sock" for port in ports):
                for path in Path("/tmp").glob(name):
                    path.unlink()


def _seaweedfs(data: str, ports: list[int]) -> list[str]:
    if (program := shutil.which("weed")) is None:
        raise RuntimeError("weed is not on the PATH; scripts/seaweedfs.sh installs it")
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    return [
        *(program, "server", "-s3", f"-dir={data}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
        *("-s3.port.iceberg=0", "-master.peers=none", "-master.volumeSizeLimitMB=1024", "-volume.max=100"),
        *(f"-{part}.localSocket={data}/{part}.sock" for part in ("s3", "filer")),
        *(f"-{name}={port}" for name, port in zip(names, ports, strict=True)),
    ]


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _make_bucket(server: subprocess.Popen[bytes], port: int) -> bool:
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
            plain_client(f"http://127.0.0.1:{port}").create_bucket(Bucket=BUCKET)
            return True
        time.sleep(0.1)
    return False

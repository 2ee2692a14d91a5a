"""The embedded Ray: private to one search, listening on loopback only, and calling no outside address."""

import logging
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager
from pathlib import Path

# Ray reads some of these as it is imported, so `embedded_ray` sets them first.
SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",  # or it reports that reporting is off
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: use loopback, and do not look for an address
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or under `uv run` it uploads the working folder
    "RAY_AUTH_MODE": "token",  # other users of the machine can reach loopback too
    "RAY_DEDUP_LOGS": "0",
}
_OBJECT_STORE_BYTES = 100 * 2**20
# Ray's socket paths add about 65 bytes to its folder's, and must end within 107.
_LONGEST_TEMP = 24


@contextmanager
def embedded_ray(resources: Mapping[str, float]) -> Iterator[Path]:
    """Start Ray, and give a scratch folder that goes with it. It changes this process's environment."""
    os.environ.update(SETTINGS, RAY_AUTH_TOKEN=secrets.token_hex(32))
    import ray

    short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP
    scratch = Path(tempfile.mkdtemp(prefix="nas-", dir=None if short else "/tmp"))
    # Ray asks cloud metadata addresses what it runs on, even with usage statistics off, unless its
    # home folder holds a cluster config. Only Ray's own processes get this home.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    home = str(Path.home())
    try:
        os.environ["HOME"] = str(scratch)
        try:
            with chdir(scratch):  # Ray puts the working folder on its workers' import path
                ray.init(
                    address="local",
                    num_cpus=int(-(-resources["CPU"] // 1)),
                    num_gpus=int(resources["GPU"]),
                    object_store_memory=_OBJECT_STORE_BYTES,
                    include_dashboard=False,
                    logging_level=logging.ERROR,
                    _node_ip_address="127.0.0.1",
                    _temp_dir=str(scratch),
                )
        finally:
            os.environ["HOME"] = home
        yield scratch
    finally:
        ray.shutdown()
        shutil.rmtree(scratch, ignore_errors=True)

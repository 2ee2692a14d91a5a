"""`ray start`, for a node of a cluster that is all on loopback.

Ray has one switch for staying on loopback and for refusing to join a cluster. It stays as it is for the
node's processes, and only the refusal is lifted here.
"""

from ray._private import ray_constants, services
from ray.scripts.scripts import main

if __name__ == "__main__":
    ray_constants.ENABLE_RAY_CLUSTER = True
    vars(services)["node_ip_address_from_perspective"] = lambda *_: "127.0.0.1"
    main()  # type: ignore[no-untyped-call]

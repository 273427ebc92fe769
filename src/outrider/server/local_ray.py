"""A Ray cluster that stays on this machine. Ray has no options for some of this, so its version is pinned."""

import logging
import os
import secrets
from typing import Any
from unittest import mock

from outrider.errors import OutriderError

_OBJECT_STORE_BYTES = 256 << 20  # only requests and tokens pass through it


def prepare_environment() -> None:
    """Sets the variables that Ray reads as it is imported, and that its processes inherit."""
    os.environ |= {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps a node on loopback
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",  # whoever can call Ray can run code
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }


def start(num_cpus: int) -> None:
    import ray

    # Even with no dashboard and no statistics, the API server asks the clouds' metadata addresses where it runs.
    with mock.patch("ray._private.node.Node.start_api_server"):
        try:
            ray.init(
                address="local",
                num_cpus=num_cpus,
                num_gpus=0,
                resources={"TPU": 0},  # finding one also asks a metadata address
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=False,
                logging_level=logging.ERROR,
                log_to_driver=False,
            )
        except Exception as error:  # when its processes are slow to start, Ray raises this very class
            raise OutriderError(f"Ray did not start: {error}") from error


def keep_replica_on_loopback() -> None:
    """Binds a replica's port for calls between deployments to loopback. Serve would open it on every interface."""
    from ray.serve._private import replica

    module: Any = replica
    add_port = module.add_port_to_grpc_server
    module.add_port_to_grpc_server = lambda server, address: add_port(server, "127.0.0.1:0")

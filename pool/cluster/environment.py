"""The variables that Ray reads as it is imported."""

import secrets
from collections.abc import MutableMapping

# A local Ray shares the kernels' cores. Its chores, mostly ten a second, would take a sixth of one.
_FEWER_CHORES = {
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    "RAY_enable_metrics_collection": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}


def prepare_for_ray(environment: MutableMapping[str, str], is_local: bool) -> None:
    environment.update(RAY_USAGE_STATS_ENABLED="0", RAY_SERVE_LOG_TO_STDERR="0")
    # Otherwise a call after we have left Ray would start a new one, with its API server.
    environment["RAY_ENABLE_AUTO_CONNECT"] = "0"
    if is_local:
        # Despite its name, this keeps Ray on loopback on any system.
        environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        # Without a token, Ray would write one to the home folder.
        for name, value in (_FEWER_CHORES | {"RAY_AUTH_TOKEN": secrets.token_hex()}).items():
            environment.setdefault(name, value)

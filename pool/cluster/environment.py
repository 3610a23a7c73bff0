"""The variables that Ray reads as it is imported."""

import secrets
from collections.abc import MutableMapping


def prepare_for_ray(environment: MutableMapping[str, str], is_local: bool) -> None:
    environment.update(RAY_USAGE_STATS_ENABLED="0", RAY_SERVE_LOG_TO_STDERR="0")
    if is_local:
        # Despite its name, this keeps Ray on loopback on any system.
        environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        # Otherwise Ray would write one to the home folder.
        environment.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())
        # Ray would start an idle Python process for each core.
        environment.update(RAY_enable_worker_prestart="0", RAY_prestart_worker_first_driver="0")

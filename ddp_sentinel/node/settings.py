"""The options that a rank passes to its node: where the metrics go, and whether the job is strict."""

import os
from typing import Any

from ddp_sentinel.config import Options

Settings = dict[str, Any]
_DESTINATIONS = ("metrics_port", "pushgateway", "metrics_textfile")


def of(options: Options) -> Settings:
    settings = {name: getattr(options, name) for name in (*_DESTINATIONS, "metrics_host", "metrics_linger", "strict")}
    if options.metrics_textfile:
        # The exporter may run in another process, and a script may change its directory.
        settings["metrics_textfile"] = os.path.abspath(options.metrics_textfile)
    return settings


def changes(base: Settings, settings: Settings) -> Settings:
    return {name: value for name, value in settings.items() if value != base[name]}


def exports(settings: Settings) -> bool:
    return any(settings[name] is not None for name in _DESTINATIONS)

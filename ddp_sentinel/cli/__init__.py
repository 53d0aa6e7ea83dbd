"""The commands: sentinel-run, ddp-sentinel, and the hooks that they and `enable` set inside a worker."""

"""A rank that dies of an uncaught halt with the given verdict, without the cost of importing torch."""

import sys

from ddp_sentinel import TrainingHalted, config
from ddp_sentinel.incident import Culprit, Incident
from ddp_sentinel.metrics.loading import start_exporter
from ddp_sentinel.node import sender

sender.start(config.resolve({}), start_exporter)
incident = Incident(4, "non_finite", "halted", "step 4 halted", [Culprit(0, verdict=sys.argv[1])])
sender.announce_halt(incident)
raise TrainingHalted(incident)

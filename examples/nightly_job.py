"""A nightly job on three replicas. Each night one of them runs it, whichever are alive.

    python examples/nightly_job.py jobs.db &
    python examples/nightly_job.py jobs.db &
    python examples/nightly_job.py jobs.db &

To see it sooner, set REPORT_CRON='*/5 * * * * *', which is every five seconds.
"""

import os
import sys
from urllib.parse import quote

from eventbus import Bus, Queue, Retry

REPORTS = Queue("reports")


def report(event):
    # The id names the tick, such as nightly@2027-01-01T02:00:00Z, also when it is handled late.
    print(f"replica {os.getpid()} reports for {event.id}\n", end="", flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    bus = Bus(f"sqlite:///{quote(sys.argv[1])}")
    bus.subscribe(REPORTS, report, retry=Retry(delay=60))
    cron = os.environ.get("REPORT_CRON", "0 3 * * *")
    # With missed="all", the nights on which no replica ran get their reports too.
    bus.schedule(REPORTS, name="nightly", cron=cron, tz="Europe/Berlin", missed="all")
    bus.run()

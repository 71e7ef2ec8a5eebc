"""Print pip constraints that hold each requirement of setup.cfg to its lowest version.

It is run as a file, before anything is installed, so it imports only the standard library.
"""

import configparser
import re
from pathlib import Path


def lowest(setup_cfg: str) -> list[str]:
    """For the product, its extras and the tests. The benchmarks' peers should be new."""
    config = configparser.ConfigParser()
    config.read_string(setup_cfg)
    extras = config["options.extras_require"]
    lines = "\n".join([config["options"]["install_requires"], extras["all"], extras["test"]])
    return [_pin(line) for line in lines.splitlines() if line]


def _pin(requirement: str) -> str:
    found = re.match(r"([\w.-]+)(?:\[.*\])?[>=]=([^,;]+)", requirement)
    if not found:
        raise ValueError(f"{requirement!r} in setup.cfg needs a lowest version first: name>=1.2")
    return "==".join(found.groups())


if __name__ == "__main__":
    print(*lowest((Path(__file__).parents[2] / "setup.cfg").read_text()), sep="\n")

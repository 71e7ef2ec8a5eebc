"""`publish` stops at its first problem, to stay quick. This finds the others afterwards."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from eventbus import _checks as checks
from eventbus._codecs import resolve
from eventbus._errors import ConfigError
from eventbus._headers import check_text

if TYPE_CHECKING:
    from collections.abc import Mapping

    from eventbus._codecs import Codec


def with_the_rest(
    first: ConfigError,
    texts: Mapping[str, object],
    codec: str | Codec | None,
    ttl: float | None,
    timeout: float | None,
) -> ConfigError:
    """One error for `first` and all else that is wrong with these arguments."""
    problems = [*first.problems, *checks.caught(partial(checks.seconds, timeout))]
    if codec is not None:
        problems += checks.caught(partial(resolve, codec))
    if ttl is not None:
        problems += checks.number("ttl", ttl)
    for field, text in texts.items():
        if text is not None:
            problems += checks.caught(partial(check_text, field, text))
    return ConfigError(*dict.fromkeys(problems))

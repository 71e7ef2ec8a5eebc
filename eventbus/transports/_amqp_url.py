"""Reads the options that RabbitMQ defines for the query of a URL, for both AMQP transports."""

from collections.abc import Sequence
from typing import Any

from eventbus._credentials import Tls
from eventbus._errors import ConfigError
from eventbus._validation import choice

_TLS_FIELDS = {
    "cacertfile": "ca_cert",
    "certfile": "client_cert",
    "keyfile": "client_key",
    "password": "key_password",
    "server_name_indication": "server_name",
}
_WITHOUT_EFFECT = {
    "verify": ("verify_peer",),
    "customize_hostname_check": ("https",),
    "fail_if_no_peer_cert": ("true", "false"),
}
"""Options that are ignored with these values: the bus always does that, or only a server can."""
_UNCHECKED = (("verify", "verify_none"), ("server_name_indication", "disable"))
_NUMBERS = {
    "connection_timeout": ("_timeout_ms", 3_600_000, "milliseconds"),
    "frame_max": ("max_frame_size", 2**31 - 1, "bytes"),
    "channel_max": ("_channel_max", 65535, "channels"),
    "depth": (None, 255, "certificates"),
}
_MECHANISMS = ("plain", "amqplain", "external")
_TLS_ONLY = (*_TLS_FIELDS, *_WITHOUT_EFFECT, "depth")

PARAMETERS = (*_TLS_ONLY, "connection_timeout", "frame_max")
"""The URL options of both protocols. AMQP 0-9-1 also takes `channel_max` and `auth_mechanism`."""

_CHECKED = "The bus always checks the broker's certificate and host name."
_TRUST = "Remove it, and give a private authority as cacertfile=PATH."
ADVICE = {
    **dict.fromkeys(("ssl_cert_reqs", "ssl_check_hostname"), f"{_CHECKED} {_TRUST}"),
    "no_verify_ssl": f"{_CHECKED} {_TRUST}",
    **dict.fromkeys(
        ("ssl_options", "ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "cafile"),
        "Give the files as cacertfile=, certfile= and keyfile=.",
    ),
    **dict.fromkeys(
        ("connect_timeout", "socket_timeout", "stack_timeout", "timeout"),
        "Write connection_timeout=, in milliseconds.",
    ),
    **dict.fromkeys(
        ("connection_attempts", "retry_delay", "blocked_connection_timeout"),
        "The bus waits and reconnects for as long as it takes. Remove it.",
    ),
    "ssl": "The scheme says whether TLS is used. Remove it.",
}
"""What to write in place of the options of kombu, pika and aio-pika."""


def translate(
    parameters: Sequence[tuple[str, str]], secure: bool
) -> tuple[dict[str, object], list[str]]:
    """The attributes of a `Broker` that these options set, and their problems."""
    found: dict[str, object] = {}
    tls: dict[str, Any] = {}
    names, mechanisms, problems = [name for name, _ in parameters], [], []
    for index, (name, text) in enumerate(parameters):
        if name == "auth_mechanism":
            mechanisms.append(text.upper())
            problems += choice(name, text.lower(), _MECHANISMS)
        elif name in names[:index]:
            problems.append(f"The URL gives {name} twice. Keep one.")
        elif name == "password" and "certfile" not in names:
            problems.append(
                "password in the URL's query is that of a client's key, and there is no certfile. "
                "To log in, pass it as Broker(url, password=...)."
            )
        elif name in _TLS_ONLY and not secure:
            problems.append(f"{name} is for TLS. Add an 's' to the URL's scheme, or remove it.")
        elif (name, text.lower()) in _UNCHECKED:
            problems.append(
                f"{name}={text} would turn checking off. {_CHECKED} {_TRUST} If the certificate "
                "is for another name than the URL's host, add server_name_indication=NAME."
            )
        elif name in _TLS_FIELDS:
            tls[_TLS_FIELDS[name]] = text
        elif name in _WITHOUT_EFFECT:
            problems += choice(name, text.lower(), _WITHOUT_EFFECT[name])
        else:
            attribute, most, unit = _NUMBERS[name]
            if not (text.isascii() and text.isdigit() and len(text) < 20 and int(text) <= most):
                wanted = f"a whole number of {unit} from 0 to {most}"
                problems.append(f"{name} must be {wanted}, not {text!r}.")
            elif attribute and int(text):  # 0 leaves the default.
                found[attribute] = int(text)
    try:
        found |= {"tls": Tls(**tls) if tls else None, "_mechanisms": tuple(mechanisms) or None}
    except ConfigError as error:
        problems += error.problems
    return found, problems

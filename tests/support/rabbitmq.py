"""Private RabbitMQ nodes and clusters.

`rabbitmqctl` boots an Erlang machine for each command, and the management plugin reports figures
that are seconds old. So the frequent operations call the node's own functions through `erl_call`,
which is quick and exact.
"""

import base64
import contextlib
import json
import os
import secrets
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from tests.support import install
from tests.support.certificates import Certificates
from tests.support.ports import is_listening
from tests.support.process import Process
from tests.support.server import Server
from tests.support.waiting import wait_until

Row = dict[str, Any]

_LIGHT = "+S 2:2 +SDcpu 1:1 +SDio 4 +sbwt none +sbwtdcpu none +sbwtdio none"
_LOOPBACK = "-kernel inet_dist_use_interface {127,0,0,1}"
_WATERMARK = 0.6

# Makes any term fit for JSON: AMQP tables and property lists become objects.
_PLAIN = """
Plain = fun
    P(M) when is_map(M) -> maps:map(fun(_, V) -> P(V) end, M);
    P([{_, _} | _] = L) -> P(maps:from_list(L));
    P([{_, _, _} | _] = L) -> P([{K, V} || {K, _, V} <- L]);
    P(L) when is_list(L) -> lists:map(P, L);
    P({resource, _, _, Name}) -> Name;
    P(X) when is_number(X); is_binary(X); is_atom(X) -> X;
    P(X) -> iolist_to_binary(io_lib:format("~0p", [X]))
end
"""


def _binary(text: str) -> str:
    return f'base64:decode("{base64.b64encode(text.encode()).decode()}")'


class RabbitMQ(Server):
    """One node of RabbitMQ 3 (Debian's) or 4 (conda-forge's), with the user guest:guest.

    `tls` adds a TLS listener. `plugins` takes names such as "mqtt" and "shovel". `config` holds
    extra lines of rabbitmq.conf, which override ours. `advanced` is advanced.config's text.
    """

    def __init__(
        self,
        version: int = 4,
        *,
        tls: Certificates | None = None,
        require_client_cert: bool = False,
        plugins: Sequence[str] = (),
        config: Sequence[str] = (),
        advanced: str = "[].",
        sibling_of: "RabbitMQ | None" = None,
    ) -> None:
        self._script = install.rabbitmq(version)
        super().__init__()
        self.version = version
        self.alarm_raised = False
        self.node = f"rabbit{self.port}@localhost"
        plugins = [f"rabbitmq_{name.removeprefix('rabbitmq_')}" for name in plugins]
        self.tls_port = self._claim_port() if tls else None
        self.mqtt_port = self._claim_port() if "rabbitmq_mqtt" in plugins else None
        self.http_port = self._claim_port() if "rabbitmq_management" in plugins else None
        self._listeners = list(self._ports)
        self._dist_port = self._claim_port()

        # The nodes of a cluster find each other through one port mapper and share a cookie.
        self._first = sibling_of or self
        self._epmd: Process | None = None
        self._epmd_port = sibling_of._epmd_port if sibling_of else self._claim_port()
        self._cookie = sibling_of._cookie if sibling_of else secrets.token_hex(16)
        (self.folder / ".erlang.cookie").write_text(self._cookie)
        (self.folder / ".erlang.cookie").chmod(0o400)

        self._write("enabled_plugins", f"[{','.join(plugins)}].")
        self._write("advanced.config", advanced)
        self._settings: dict[str, str] = {}
        self.configure(*self._own_config(tls, require_client_cert), *config)
        self.env = self._environment()

    @property
    def url(self) -> str:
        """The URL of the default virtual host."""
        return f"amqp://guest:guest@{self.host}:{self.port}/%2F"

    @property
    def mqtt_url(self) -> str:
        assert self.mqtt_port, "Pass plugins=['mqtt'] for an MQTT listener."
        return f"mqtt://guest:guest@{self.host}:{self.mqtt_port}"

    def configure(self, *lines: str) -> None:
        """Set lines of rabbitmq.conf, from the next start."""
        self._settings |= {line.partition("=")[0].strip(): line for line in lines}
        self._write("rabbitmq.conf", *self._settings.values())

    def vhost(self) -> "VirtualHost":
        """Make an empty virtual host, in which guest may do anything."""
        vhost = VirtualHost(self, f"test-{secrets.token_hex(6)}")
        self.eval(
            f'ok = rabbit_vhost:add({_binary(vhost.name)}, <<"tests">>), '
            + _grant("guest", vhost.name, ".*", ".*", ".*")
        )
        return vhost

    def add_user(self, name: str, password: str) -> None:
        """Add a user, or change its password. It may do nothing until `VirtualHost.grant`."""
        self.eval(
            f'U = {_binary(name)}, W = {_binary(password)}, By = <<"tests">>, '
            "ok = case rabbit_auth_backend_internal:lookup_user(U) of "
            "{ok, _} -> rabbit_auth_backend_internal:change_password(U, W, By); "
            "_ -> rabbit_auth_backend_internal:add_user(U, W, By) end"
        )

    def import_definitions(self, definitions: Mapping[str, Any]) -> None:
        self.eval(f"ok = rabbit_definitions:import_raw({_binary(json.dumps(definitions))})")

    def memory_alarm(self, on: bool = True) -> None:
        """Raise or clear the memory alarm, which blocks publishers in every virtual host."""
        self.alarm_raised = on
        self.eval(
            f"vm_memory_monitor:set_vm_memory_high_watermark({'0.00001' if on else _WATERMARK})"
        )
        wait_until(lambda: self.alarmed == on, message="the memory alarm did not change")

    @property
    def alarmed(self) -> bool:
        return self.eval("rabbit_alarm:get_alarms() =/= []")

    def connections(self) -> list[Row]:
        """The AMQP 0-9-1 connections to this node, in all virtual hosts."""
        return self.eval(
            "[I || C <- rabbit_networking:local_connections(), I <- [catch "
            "rabbit_networking:connection_info(C, [name, vhost, user, state, channels, timeout, "
            "ssl, frame_max, peer_port, client_properties])], is_list(I)]"
        )

    def ctl(self, *arguments: str, tool: str = "rabbitmqctl", timeout: float = 60) -> str:
        """Run `rabbitmqctl`, or another `tool` such as `rabbitmq-queues`; return its output."""
        return self._run([self._script.with_name(tool), "-q", *arguments], "", timeout)

    def eval(self, expressions: str, timeout: float = 60) -> Any:
        """Evaluate Erlang on the node and return the result as JSON values."""
        # erl_call abbreviates what it prints, so the result comes back in a file.
        result = self.folder / f"{secrets.token_hex(8)}.json"
        output = self._run(
            [
                self._erl_call(),
                "-address",
                f"{self.host}:{self._dist_port}",
                "-h",
                result.stem,
                "-e",
            ],
            f"Result = begin {expressions} end, {_PLAIN}, "
            f"file:write_file({_binary(str(result))}, rabbit_json:encode(Plain(Result))).\n",
            timeout,
        )
        if not result.exists():
            raise RuntimeError(f"RabbitMQ could not evaluate {expressions}: {output}")
        try:
            return json.loads(result.read_bytes())
        finally:
            result.unlink()

    def kill(self) -> None:
        """Crash, by SIGKILL, having first put the definitions (and no messages) on disk.

        RabbitMQ writes those a second or two after it answers, so a crash sooner than that would
        lose a test's new virtual host or queue, whatever the client did.
        """
        if self.running:
            with contextlib.suppress(RuntimeError, subprocess.TimeoutExpired):
                self.eval("catch mnesia:sync_log(), [catch dets:sync(T) || T <- dets:all()]", 5)
        super().kill()

    def close(self) -> None:
        super().kill()
        if self._epmd:
            self._epmd.kill()
        super().close()

    def _launch(self) -> Process:
        self._first._start_epmd()
        return Process([self._script], log=self._log_file, env=self.env, cwd=self.folder)

    def _start_epmd(self) -> None:
        # Left to Erlang, it would be a daemon that outlives the node.
        if self._epmd is None:
            self._epmd = Process(["epmd"], log=self._log_file, env=self.env, cwd=self.folder)
            wait_until(lambda: is_listening(self._epmd_port), 30, self.log)

    def _is_ready(self) -> bool:
        return all(map(is_listening, self._listeners)) and self.eval("rabbit:is_running()")

    def _erl_call(self) -> Path:
        erl = Path(shutil.which("erl", path=self.env["PATH"])).resolve()
        return erl.with_name("erl_call")

    def _run(self, command: list[str | Path], text: str, timeout: float) -> str:
        done = subprocess.run(
            command,
            input=text,
            env=self.env,
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=timeout,
            check=False,
        )
        if done.returncode:
            raise RuntimeError(f"{' '.join(map(str, command))} failed: {done.stdout}{done.stderr}")
        return done.stdout

    def _own_config(self, tls: Certificates | None, require_client_cert: bool) -> list[str]:
        lines = [
            f"listeners.tcp.1 = {self.host}:{self.port}",
            f"vm_memory_high_watermark.relative = {_WATERMARK}",
            "log.console = true",
            "log.console.use_colors = off",
            "log.file = false",
        ]
        if tls:
            lines += [
                f"listeners.ssl.1 = {self.host}:{self.tls_port}",
                f"ssl_options.cacertfile = {tls.ca_cert}",
                f"ssl_options.certfile = {tls.server_cert}",
                f"ssl_options.keyfile = {tls.server_key}",
                "ssl_options.verify = verify_peer",
                f"ssl_options.fail_if_no_peer_cert = {str(require_client_cert).lower()}",
            ]
        if self.mqtt_port:
            lines.append(f"mqtt.listeners.tcp.1 = {self.host}:{self.mqtt_port}")
        if self.http_port:
            lines += [f"management.tcp.ip = {self.host}", f"management.tcp.port = {self.http_port}"]
        return lines

    def _environment(self) -> dict[str, str]:
        erlang = self._script.parents[3] / "bin"  # The conda environment's, or else the system's.
        return {
            "PATH": os.pathsep.join([str(erlang), "/usr/bin", *os.get_exec_path()]),
            "LANG": "C.UTF-8",
            "HOME": str(self.folder),
            "RABBITMQ_NODENAME": self.node,
            "RABBITMQ_CONF_ENV_FILE": str(self.folder / "absent.conf"),
            "RABBITMQ_CONFIG_FILE": str(self.folder / "rabbitmq.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(self.folder / "advanced.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.folder / "enabled_plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.folder / "data"),
            "RABBITMQ_LOG_BASE": str(self.folder / "log"),
            "RABBITMQ_PID_FILE": str(self.folder / "pid"),
            "RABBITMQ_DIST_PORT": str(self._dist_port),
            # A quorum queue refreshes its message counts once a tick, by default every 5 s.
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": (
                f"{_LIGHT} {_LOOPBACK} -start_epmd false -rabbit quorum_tick_interval 500"
            ),
            "RABBITMQ_CTL_ERL_ARGS": f"{_LIGHT} {_LOOPBACK}",
            "ERL_EPMD_ADDRESS": self.host,
            "ERL_EPMD_PORT": str(self._epmd_port),
            "ERL_CRASH_DUMP_SECONDS": "0",
            # Makes the script exec the Erlang machine, so that our signals reach it.
            "RUNNING_UNDER_SYSTEMD": "true",
        }


def _grant(user: str, vhost: str, configure: str, write: str, read: str) -> str:
    arguments = ", ".join(map(_binary, (user, vhost, configure, write, read, "tests")))
    return f"ok = rabbit_auth_backend_internal:set_permissions({arguments})"


class VirtualHost:
    """One test's share of a node, and an operator's view of it. Leaving `with` deletes it."""

    def __init__(self, broker: RabbitMQ, name: str) -> None:
        self.broker = broker
        self.name = name
        self._name = _binary(name)

    @property
    def url(self) -> str:
        return f"amqp://guest:guest@{self.broker.host}:{self.broker.port}/{self.name}"

    @property
    def tls_url(self) -> str:
        assert self.broker.tls_port, "Pass tls= for a TLS listener."
        return f"amqps://guest:guest@localhost:{self.broker.tls_port}/{self.name}"

    def queues(self) -> dict[str, Row]:
        """By name. A quorum queue's counts may be half a second old; a classic one's are exact."""
        rows = self.broker.eval(
            f"rabbit_amqqueue:info_all({self._name}, [name, type, durable, auto_delete, exclusive, "
            "arguments, messages, messages_ready, messages_unacknowledged, consumers, leader])"
        )
        return {row["name"]: _with_arguments(row) for row in rows if row}

    def exchanges(self) -> dict[str, Row]:
        rows = self.broker.eval(
            f"rabbit_exchange:info_all({self._name}, [name, type, durable, auto_delete, arguments])"
        )
        return {row["name"]: _with_arguments(row) for row in rows}

    def bindings(self) -> list[Row]:
        """All but the default exchange's: `source_name`, `destination_name`, `routing_key`."""
        rows = self.broker.eval(f"rabbit_binding:info_all({self._name})")
        return [_with_arguments(row) for row in rows if row["source_name"]]

    def consumers(self) -> list[Row]:
        """Each with `queue_name`, `consumer_tag`, `prefetch_count` and `ack_required`."""
        return self.broker.eval(f"rabbit_amqqueue:consumers_all({self._name})")

    def connections(self) -> list[Row]:
        return [row for row in self.broker.connections() if row["vhost"] == self.name]

    def close_connections(self, reason: str = "closed by the test") -> None:
        """Close every connection as an operator does, with CONNECTION_FORCED."""
        self.broker.eval(
            f"[catch rabbit_networking:close_connection(C, binary_to_list({_binary(reason)})) "
            "|| C <- rabbit_networking:local_connections(), "
            f"(catch rabbit_networking:connection_info(C, [vhost])) =:= [{{vhost, {self._name}}}]]"
        )

    def delete_queue(self, name: str) -> None:
        """Delete a queue as an operator does, even one that is exclusive."""
        self.broker.eval(
            f"{{ok, Q}} = rabbit_amqqueue:lookup({self._resource('queue', name)}), "
            '{ok, _} = rabbit_amqqueue:delete(Q, false, false, <<"tests">>)'
        )

    def delete_exchange(self, name: str) -> None:
        resource = self._resource("exchange", name)
        self.broker.eval(f'ok = rabbit_exchange:delete({resource}, false, <<"tests">>)')

    def set_policy(self, pattern: str, definition: Mapping[str, Any]) -> None:
        """Set the one policy for the queues whose names match."""
        policy = {"vhost": self.name, "name": "policy", "apply-to": "queues", "priority": 0}
        self.broker.import_definitions(
            {"policies": [policy | {"pattern": pattern, "definition": definition}]}
        )

    def set_default_queue_type(self, kind: str) -> None:
        metadata = f"#{{default_queue_type => {_binary(kind)}}}"
        self.broker.eval(
            f'ok = rabbit_vhost:update_metadata({self._name}, {metadata}, <<"tests">>)'
        )

    def grant(self, user: str, configure: str = ".*", write: str = ".*", read: str = ".*") -> None:
        self.broker.eval(_grant(user, self.name, configure, write, read))

    def delete(self) -> None:
        self.broker.eval(f'rabbit_vhost:delete({self._name}, <<"tests">>)')

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self.broker.running:
            self.delete()

    def _resource(self, kind: str, name: str) -> str:
        return f"rabbit_misc:r({self._name}, {kind}, {_binary(name)})"


def _with_arguments(row: Row) -> Row:
    """Erlang cannot tell an empty table from an empty list."""
    return {**row, "arguments": row.get("arguments") or {}}


class RabbitCluster:
    """`size` joined nodes, each with the `options` of `RabbitMQ`. Use it as a context manager."""

    def __init__(self, version: int = 4, size: int = 3, **options: Any) -> None:
        first = RabbitMQ(version, **options)
        others = (RabbitMQ(version, sibling_of=first, **options) for _ in range(size - 1))
        self.nodes = [first, *others]
        for node in self.nodes:
            node.configure(
                "cluster_formation.peer_discovery_backend = classic_config",
                *(
                    f"cluster_formation.classic_config.nodes.{number} = {peer.node}"
                    for number, peer in enumerate(self.nodes, 1)
                ),
            )

    def start(self) -> Self:
        for node in self.nodes:
            node.start(wait=False)
        for node in self.nodes:
            node.start()
        count = "length(rabbit_nodes:all_running())"
        wait_until(lambda: self.nodes[0].eval(count) == len(self.nodes), 60, "no cluster formed")
        return self

    def urls(self, vhost: VirtualHost) -> list[str]:
        """The URL of `vhost` on each node."""
        return [VirtualHost(node, vhost.name).url for node in self.nodes]

    def leader(self, vhost: VirtualHost, queue: str) -> RabbitMQ | None:
        """The node that leads a quorum queue, as a running node sees it."""
        witness = next(node for node in self.nodes if node.running)
        name = VirtualHost(witness, vhost.name).queues()[queue]["leader"]
        return next((node for node in self.nodes if node.node == name), None)

    def close(self) -> None:
        for node in reversed(self.nodes):
            node.close()

    def __enter__(self) -> Self:
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *error: object) -> None:
        self.close()

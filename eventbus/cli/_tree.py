"""The actor tree as `/status` carries it, and its rates between two looks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from eventbus._status._drawing import Node, draw

if TYPE_CHECKING:
    from eventbus._status._picture import Status

_FLOWS = ("published", "confirmed", "received", "acked", "forwarded", "failed", "retried", "dead")


def report(status: Status) -> dict[str, Any]:
    """The body of `/status`."""
    return status.as_dict() | {"tree": [_plain(node) for node in status._tree]}


def picture(now: dict[str, Any], before: dict[str, Any] | None = None, seconds: float = 1) -> str:
    """A report drawn as a tree, with the rates since an earlier one."""
    nodes = _nodes(now["tree"], before["tree"] if before else [], seconds)
    return draw(Node(f"Bus: {now['message']}", nodes, {"pending": now["pending"]}))


def _plain(node: Node) -> dict[str, Any]:
    children = [_plain(child) for child in node.children]
    return {"text": node.text, "counters": dict(node.counters), "children": children}


def _nodes(now: list[Any], before: list[Any], seconds: float) -> tuple[Node, ...]:
    earlier = {_name(node): node for node in before}
    nodes = []
    for node in now:
        old, counters = earlier.get(_name(node)), dict(node["counters"])
        for flow in _FLOWS if old else ():
            # A counter that fell belongs to a process that was restarted.
            if old and (gain := counters.get(flow, 0) - old["counters"].get(flow, 0)) > 0:
                rate = gain / seconds
                counters[f"{flow}/s"] = round(rate) if rate >= 10 else round(rate, 1)
        children = _nodes(node["children"], old["children"] if old else [], seconds)
        nodes.append(Node(node["text"], children, counters))
    return tuple(nodes)


def _name(node: dict[str, Any]) -> str:
    """What stays the same when its state changes."""
    return str(node["text"]).partition(": ")[0]

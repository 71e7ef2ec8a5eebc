"""Connectors to brokers that others run, and forwarders that move events to and from them."""

from eventbus.bridges._model import Address, Connector, Forwarder

__all__ = ["Address", "Connector", "Forwarder"]

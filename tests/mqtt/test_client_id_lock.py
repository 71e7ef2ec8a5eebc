"""Taking turns at a session."""

from eventbus import Broker
from eventbus.transports._network import Dialer
from eventbus.transports.mqtt import _client_id_lock, _topology
from eventbus.transports.mqtt._connection import MqttContext
from eventbus.transports.mqtt._state import MqttState


def test_a_late_echo_of_a_claim_is_not_taken_for_a_refusal(mosquitto, monkeypatch):
    monkeypatch.setattr(_client_id_lock, "_ANSWER_SECONDS", 0)
    broker = Broker(mosquitto.url)
    context = MqttContext(MqttState(broker, None), Dialer(broker), broker._endpoints[0])
    session = _topology.DEFAULT.primary("g")
    with _client_id_lock.LockReader(context) as reader:
        reader.connack = reader.connack._replace(qos=0)  # No ack to wait for first.
        reader.watch(session.lock)
        assert (
            reader.claim(session, _client_id_lock.ClientIdLock("held", "me"), lambda _: True)
            is None
        )
    assert reader.reliable

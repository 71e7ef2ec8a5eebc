"""Taking turns at a session."""

from eventbus import Broker
from eventbus.transports._network import Dialer
from eventbus.transports.mqtt import _client_id_lock, _topology
from eventbus.transports.mqtt._client_id_lock import MqttState
from eventbus.transports.mqtt._sessions import Sessions


def test_a_late_echo_of_a_claim_is_not_taken_for_a_refusal(mosquitto, monkeypatch):
    monkeypatch.setattr(_client_id_lock, "_ANSWER_SECONDS", 0)
    broker = Broker(mosquitto.url)
    memory, session = MqttState(broker, None), _topology.primary("g")
    with Sessions(memory, Dialer(broker), broker._endpoints[0]).connect() as client:
        reader = _client_id_lock.LockReader(client, memory)
        reader.connack = reader.connack._replace(qos=0)  # No ack to wait for first.
        reader.watch(session.lock)
        assert (
            reader.claim(session, _client_id_lock.ClientIdLock("held", "me"), lambda _: True)
            is None
        )
    assert reader.reliable

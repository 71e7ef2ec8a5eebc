"""Taking turns at a session."""

from eventbus import Broker
from eventbus.transports._dial import Dialer
from eventbus.transports.mqtt import _marks, _names
from eventbus.transports.mqtt._memory import Memory
from eventbus.transports.mqtt._sessions import Sessions


def test_a_late_echo_of_a_claim_is_not_taken_for_a_refusal(mosquitto, monkeypatch):
    monkeypatch.setattr(_marks, "_ANSWER_SECONDS", 0)
    broker = Broker(mosquitto.url)
    memory, session = Memory(broker, None), _names.home("g")
    with Sessions(memory, Dialer(broker), broker._endpoints[0]).connect() as client:
        lookout = _marks.Lookout(client, memory)
        lookout.terms = lookout.terms._replace(qos=0)  # No ack to wait for first.
        lookout.watch(session.mark)
        assert lookout.claim(session, _marks.Mark("held", "me"), lambda _: True) is None
    assert lookout.reliable

"""The SQL function by which a trigger or another language publishes."""

import json

import psycopg
import pytest

from eventbus import Bus
from tests.sql.helpers import Heard

TRIGGER = """
    CREATE TABLE orders (id integer);
    CREATE FUNCTION announce() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        PERFORM eventbus.publish('orders.created', to_jsonb(NEW));
        RETURN NULL;
    END $$;
    CREATE TRIGGER announce AFTER INSERT ON orders FOR EACH ROW EXECUTE FUNCTION announce();
"""


def test_a_trigger_publishes_what_commits(pg, start):
    heard = Heard(start(pg.url), group="billing")
    pg.query(TRIGGER)
    with pg.connect() as connection:
        connection.execute("INSERT INTO orders VALUES (0)")
        connection.rollback()
        connection.execute("INSERT INTO orders VALUES (1), (2)")
    assert heard.data(2) == [{"id": 1}, {"id": 2}]
    assert len({event.id for event in heard}) == 2
    assert all(event.time for event in heard)


def test_it_takes_headers_an_id_and_any_topic_that_the_bus_does(pg, start):
    heard, headers = Heard(start(pg.url)), {"by": "it's me", "n": 1, "tags": ("a", None)}
    call = "SELECT eventbus.publish(%s, headers => %s, id => 'seven')"
    assert pg.query(call, ["orders.c++.é 😀", json.dumps(headers)]) == [("seven",)]
    assert heard.data(1) == [None]
    assert (heard[0].topic, heard[0].id, heard[0].headers) == ("orders.c++.é 😀", "seven", headers)


def test_it_refuses_bad_arguments(pg):
    Bus(pg.url).migrate()
    topics = None, "", "a..b", ".a", "a.", "a.*", "a.#", "a/b", "a\n", "a\x7f", "$bus.a", "é" * 128
    topics += "+", "a.+.b"
    headers = "[]", "1", json.dumps({"a": "x" * 70_000}), '{"eventbus-outbox": "x"}'
    cases = [("topic", topic, None, None) for topic in topics]
    cases += [("headers", "a", one, None) for one in headers]
    cases += [("id", "a", None, id) for id in ("", "x" * 256, "a\n")]
    with pg.connect(autocommit=True) as connection:
        for wrong, *arguments in cases:
            with pytest.raises(psycopg.errors.InvalidParameterValue, match=f"The {wrong}"):
                connection.execute("SELECT eventbus.publish(%s, '1', %s, %s)", arguments)


def test_with_outbox_the_bus_of_that_name_passes_it_on(pg, mqtt_url, start):
    heard = Heard(start(mqtt_url))
    start(mqtt_url, name="shop", database=pg.url)
    for n, name in enumerate(["shop", "other", "shop"]):
        call = """SELECT eventbus.publish('orders.new', %s, '{"by": "sql"}', outbox => %s)"""
        pg.query(call, [str(n), name])
    assert heard.data(2) == [0, 2]
    assert heard[0].headers == {"by": "sql"}

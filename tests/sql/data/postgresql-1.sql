SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
CREATE SCHEMA eventbus;
CREATE FUNCTION eventbus.now() RETURNS double precision
    LANGUAGE sql
    AS $$ SELECT date_part('epoch', clock_timestamp()) $$;
CREATE SEQUENCE eventbus.deliveries_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE eventbus.deliveries (
    seq bigint DEFAULT nextval('eventbus.deliveries_seq'::regclass) NOT NULL,
    created double precision DEFAULT eventbus.now() NOT NULL,
    "time" double precision,
    expires double precision,
    queue text NOT NULL COLLATE pg_catalog."C",
    owner text COLLATE pg_catalog."C",
    returned_to text COLLATE pg_catalog."C",
    topic text NOT NULL,
    id text,
    content_type text,
    properties text,
    body bytea NOT NULL
)
WITH (fillfactor='50', autovacuum_vacuum_scale_factor='0.02', autovacuum_vacuum_threshold='10000');
CREATE FUNCTION eventbus.claim(claimant text, names text[], floors bigint[], rooms integer[], releases boolean) RETURNS SETOF eventbus.deliveries
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    AS $$
BEGIN
    IF releases THEN
        PERFORM "eventbus".release_timers();
    END IF;
    RETURN QUERY WITH picked AS MATERIALIZED (
        SELECT place FROM unnest(names, floors, rooms) AS wanted (name, floor, room), LATERAL (
            SELECT * FROM (
                SELECT ctid AS place FROM "eventbus".deliveries WHERE returned_to = name AND owner IS NULL
                ORDER BY seq LIMIT room FOR UPDATE SKIP LOCKED
            ) AS returned
            UNION ALL
            SELECT * FROM (
                SELECT ctid FROM "eventbus".deliveries
                WHERE queue = name AND seq > floor AND owner IS NULL AND returned_to IS NULL
                ORDER BY seq LIMIT room FOR UPDATE SKIP LOCKED
            ) AS fresh
            LIMIT room
        ) AS oldest
    )
    UPDATE "eventbus".deliveries SET owner = claimant
    WHERE ctid = ANY (ARRAY(SELECT place FROM picked)) AND EXISTS (
        SELECT FROM "eventbus".members WHERE members.id = claimant AND EXISTS (SELECT FROM picked)
        FOR KEY SHARE
    )
    RETURNING *;
END
$$;
CREATE FUNCTION eventbus.enqueue(topic text, body bytea, id text, content_type text, sent double precision, properties text, ttl double precision, queues json, routed boolean) RETURNS integer
    LANGUAGE plpgsql
    AS $$
DECLARE
    copies integer;
BEGIN
    INSERT INTO "eventbus".deliveries (queue, topic, body, id, content_type, time, properties, expires)
    SELECT queue || CASE WHEN partitions IS NULL THEN '' ELSE chr(9) || (coalesce(
    CAST(substring(properties FROM '^."hash".([0-9]+)') AS integer), CAST(random() * 1e6 AS integer)
) & (partitions - 1)) END, topic, body, id, content_type, sent, properties, "eventbus".now() + ttl
    FROM (
        SELECT json_array_elements_text(queues) COLLATE "C" AS queue
        UNION
        SELECT queue FROM "eventbus".route(topic) AS queue WHERE routed
    ) AS targets LEFT JOIN "eventbus".queues AS known ON known.name = queue;
    GET DIAGNOSTICS copies = ROW_COUNT;
    RETURN copies;
END
$$;
CREATE FUNCTION eventbus.next_timer() RETURNS double precision
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    AS $$
BEGIN
    RETURN (SELECT min(due) FROM "eventbus".timers) - "eventbus".now();
END
$$;
CREATE FUNCTION eventbus.publish(topic text, data jsonb DEFAULT NULL::jsonb, headers jsonb DEFAULT NULL::jsonb, id text DEFAULT NULL::text, outbox text DEFAULT NULL::text, key text DEFAULT NULL::text) RETURNS text
    LANGUAGE plpgsql
    AS $_$
BEGIN
    IF topic IS NULL OR topic ~ '[/*#[.NUL.]-[.US.][.DEL.]]'
        OR '.' || topic || '.' ~ '[.][+]?[.]'
        OR octet_length(topic) > 255 OR split_part(topic, '.', 1) = '$bus' THEN
        RAISE invalid_parameter_value USING MESSAGE = 'The topic must be words joined by dots, '
            || 'such as orders.created, with no wildcard and at most 255 bytes.';
    END IF;
    IF jsonb_typeof(headers) <> 'object' OR octet_length(CAST(headers AS text)) > 65536 THEN
        RAISE invalid_parameter_value
            USING MESSAGE = 'The headers must be a JSON object of at most 64 KiB.';
    END IF;
    IF EXISTS (SELECT FROM jsonb_object_keys(headers) AS name WHERE name ^@ 'eventbus-') THEN
        RAISE invalid_parameter_value
            USING MESSAGE = 'The headers whose names start with eventbus- belong to the bus.';
    END IF;
    id = coalesce(id, replace(CAST(gen_random_uuid() AS text), '-', ''));
    IF octet_length(id) NOT BETWEEN 1 AND 255 OR id ~ '[[.NUL.]-[.US.][.DEL.]]' THEN
        RAISE invalid_parameter_value
            USING MESSAGE = 'The id must have 1 to 255 bytes, and no control character.';
    END IF;
    IF octet_length(key) NOT BETWEEN 1 AND 255 OR key ~ '[[.NUL.]-[.US.][.DEL.]]' THEN
        RAISE invalid_parameter_value
            USING MESSAGE = 'The key must have 1 to 255 bytes, and no control character.';
    END IF;
    PERFORM "eventbus".enqueue(
        topic, convert_to(coalesce(CAST(data AS text), 'null'), 'UTF8'), id, 'application/json',
        "eventbus".now(), '{' || nullif(concat_ws(
            ',', '"hash":' || get_byte(sha256(convert_to(key, 'UTF8')), 0),
            '"key":' || CAST(to_json(key) AS text), '"headers": ' || CAST(headers AS text)
        ), '') || '}', NULL,
        CASE WHEN outbox IS NULL THEN '[]' ELSE json_build_array('queue:$outbox.' || outbox) END,
        outbox IS NULL
    );
    RETURN id;
END
$_$;
CREATE FUNCTION eventbus.release_timers() RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    AS $$
DECLARE
    moment double precision = "eventbus".now();
BEGIN
    WITH ripe AS (
        DELETE FROM "eventbus".timers WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM "eventbus".timers WHERE due <= moment
            ORDER BY due, seq LIMIT 1000 FOR UPDATE SKIP LOCKED
        )) RETURNING *
    )
    INSERT INTO "eventbus".deliveries (queue, topic, body, id, content_type, time, properties, expires)
    SELECT target || CASE WHEN partitions IS NULL THEN '' ELSE chr(9) || (coalesce(
    CAST(substring(properties FROM '^."hash".([0-9]+)') AS integer), CAST(random() * 1e6 AS integer)
) & (partitions - 1)) END, topic, body, id, content_type, time, properties, expires
    FROM ripe CROSS JOIN LATERAL (
        SELECT queue WHERE queue IS NOT NULL
        UNION ALL
        SELECT routed COLLATE "C" FROM "eventbus".route(topic) AS routed WHERE queue IS NULL
    ) AS targets (target) LEFT JOIN "eventbus".queues ON name = target
    ORDER BY due, seq;
    IF FOUND THEN
        NOTIFY "eventbus";
    END IF;
END
$$;
CREATE FUNCTION eventbus.route(topic text) RETURNS SETOF text
    LANGUAGE sql STABLE
    AS $$
    SELECT queue FROM "eventbus".bindings WHERE pattern = topic
    UNION
    SELECT queue FROM "eventbus".bindings
    WHERE CASE WHEN starts_with(topic, prefix)
        THEN coalesce('.' || nullif(topic, ''), '') COLLATE "C" ~ regex END
$$;
CREATE FUNCTION eventbus.settle(claimant text, name text, done bigint[], returned bigint[]) RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    AS $$
BEGIN
    DELETE FROM "eventbus".deliveries WHERE queue = name AND seq = ANY (done) AND owner = claimant;
    UPDATE "eventbus".deliveries SET owner = NULL, returned_to = queue
    WHERE queue = name AND seq = ANY (returned) AND owner = claimant;
END
$$;
CREATE FUNCTION eventbus.writers(OUT highest bigint, OUT transactions text[]) RETURNS record
    LANGUAGE plpgsql
    AS $$
BEGIN
    SELECT CASE WHEN is_called THEN last_value ELSE 0 END INTO highest FROM "eventbus".deliveries_seq;
    transactions = ARRAY(
        SELECT virtualtransaction FROM pg_locks
        WHERE relation = CAST('"eventbus".deliveries' AS regclass) AND mode = 'RowExclusiveLock'
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
    );
END
$$;
CREATE TABLE eventbus.bindings (
    pattern text NOT NULL COLLATE pg_catalog."C",
    queue text NOT NULL COLLATE pg_catalog."C",
    prefix text COLLATE pg_catalog."C",
    regex text
);
CREATE TABLE eventbus.crashes (
    queue text NOT NULL COLLATE pg_catalog."C",
    event text NOT NULL COLLATE pg_catalog."C",
    crashes integer NOT NULL,
    expires double precision NOT NULL
);
CREATE TABLE eventbus.group_members (
    queue text NOT NULL COLLATE pg_catalog."C",
    name text NOT NULL COLLATE pg_catalog."C",
    member text NOT NULL COLLATE pg_catalog."C",
    active boolean NOT NULL
);
CREATE TABLE eventbus.inbox (
    queue text NOT NULL COLLATE pg_catalog."C",
    event text NOT NULL COLLATE pg_catalog."C",
    expires double precision NOT NULL
);
CREATE TABLE eventbus.leases (
    queue text NOT NULL COLLATE pg_catalog."C",
    partition integer NOT NULL,
    name text NOT NULL COLLATE pg_catalog."C",
    member text NOT NULL COLLATE pg_catalog."C",
    token text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE eventbus.members (
    id text NOT NULL COLLATE pg_catalog."C",
    expires double precision NOT NULL,
    wants text DEFAULT '[]'::text NOT NULL
);
CREATE TABLE eventbus.queues (
    name text NOT NULL COLLATE pg_catalog."C",
    transient boolean NOT NULL,
    member text COLLATE pg_catalog."C",
    max_events bigint,
    max_bytes bigint,
    overflow_to text,
    partitions integer
);
CREATE TABLE eventbus.schedules (
    scope text NOT NULL COLLATE pg_catalog."C",
    name text NOT NULL COLLATE pg_catalog."C",
    destination text NOT NULL COLLATE pg_catalog."C",
    definition text NOT NULL,
    through double precision NOT NULL,
    last double precision
);
CREATE TABLE eventbus.timers (
    due double precision NOT NULL,
    seq bigint DEFAULT nextval('eventbus.deliveries_seq'::regclass) NOT NULL,
    "time" double precision,
    expires double precision,
    replaces boolean DEFAULT false NOT NULL,
    queue text COLLATE pg_catalog."C",
    scope text COLLATE pg_catalog."C",
    topic text NOT NULL,
    id text COLLATE pg_catalog."C",
    content_type text,
    properties text,
    body bytea NOT NULL
)
WITH (autovacuum_vacuum_scale_factor='0.02', autovacuum_vacuum_threshold='10000');
CREATE TABLE eventbus.version (
    version integer NOT NULL
);
INSERT INTO eventbus.bindings (pattern, queue, prefix, regex) VALUES ('orders.#', 'queue:billing', 'orders', '^\.orders(\.[^.]*)*$');
INSERT INTO eventbus.deliveries (seq, created, "time", expires, queue, owner, returned_to, topic, id, content_type, properties, body) VALUES (5, 1798760551.55717, 1798760551.4625099, NULL, 'dead:billing', NULL, NULL, 'orders.new', 'order-4', 'application/json', '{"headers":{"eventbus-dead-group":"billing","eventbus-dead-error":"no stock","eventbus-dead-attempts":1,"eventbus-dead-traceback":"Traceback (most recent call last):%0A  File \"eventbus/_executors/thread.py\", line 80, in _run%0A    value = self._complete(self._handler, call.argument)%0A            ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^%0A  File \"eventbus/_executors/thread.py\", line 139, in _complete%0A    return self._awaited(function(event))%0A                         ^^^^^^^^^^^^^^^%0A  File \"eventbus/_executors/middleware.py\", line 57, in _through%0A    return layer(event, inner)%0A           ^^^^^^^^^^^^^^^^^^^%0A  File \"eventbus/_transactions/inbox.py\", line 108, in __call__%0A    value = call_next(argument) if call.events else None%0A            ^^^^^^^^^^^^^^^^^^^%0A  File \"eventbus/_executors/thread.py\", line 139, in _complete%0A    return self._awaited(function(event))%0A                         ^^^^^^^^^^^^^^^%0A  File \"tests/sql/make_dumps.py\", line 28, in bill%0A    raise Reject(\"no stock\")%0Aeventbus._errors.Reject: no stock","eventbus-dead-reason":"rejected","eventbus-dead-time":"1798760551.5412807"}}', '\x7b226964223a347d');
INSERT INTO eventbus.deliveries (seq, created, "time", expires, queue, owner, returned_to, topic, id, content_type, properties, body) VALUES (6, 1798760551.624138, 1798760551.6213982, NULL, 'queue:billing', NULL, NULL, 'orders.new', 'order-5', 'application/json', NULL, '\x7b226964223a357d');
INSERT INTO eventbus.deliveries (seq, created, "time", expires, queue, owner, returned_to, topic, id, content_type, properties, body) VALUES (7, 1798760551.624194, 1798760551.6214619, NULL, 'queue:billing', NULL, NULL, 'orders.new', 'order-1', 'application/json', '{"headers":{"text":"é","n":1}}', '\x7b226964223a317d');
INSERT INTO eventbus.deliveries (seq, created, "time", expires, queue, owner, returned_to, topic, id, content_type, properties, body) VALUES (8, 1798760551.624199, 1798760551.6215155, NULL, 'queue:billing', NULL, NULL, 'orders.new', 'order-2', 'application/json', '{"packed_headers":"gqRsaXN0kss/+AAAAAAAAMClYnl0ZXPEAgD/","correlation_id":"c","priority":3}', '\x7b226964223a327d');
INSERT INTO eventbus.deliveries (seq, created, "time", expires, queue, owner, returned_to, topic, id, content_type, properties, body) VALUES (9, 1798760551.67832, 1798760551.6558251, NULL, 'queue:$outbox.shop', NULL, NULL, 'orders.new', 'order-6', 'application/json', NULL, '\x7b226964223a367d');
INSERT INTO eventbus.inbox (queue, event, expires) VALUES ('billing', 'af95788807ba906d71f49e1cbcc01e0d', 32000000000);
INSERT INTO eventbus.queues (name, transient, member, max_events, max_bytes, overflow_to, partitions) VALUES ('queue:billing', false, NULL, NULL, NULL, NULL, NULL);
INSERT INTO eventbus.timers (due, seq, "time", expires, replaces, queue, scope, topic, id, content_type, properties, body) VALUES (1700000000, 4, 1798760551.4468746, NULL, false, 'queue:billing', NULL, 'orders.new', 'order-3', 'application/json', '{"attempt":2}', '\x7b226964223a337d');
INSERT INTO eventbus.version (version) VALUES (1);
SELECT pg_catalog.setval('eventbus.deliveries_seq', 9, true);
ALTER TABLE ONLY eventbus.bindings
    ADD CONSTRAINT bindings_pkey PRIMARY KEY (pattern, queue);
ALTER TABLE ONLY eventbus.crashes
    ADD CONSTRAINT crashes_pkey PRIMARY KEY (queue, event);
ALTER TABLE ONLY eventbus.deliveries
    ADD CONSTRAINT deliveries_pkey PRIMARY KEY (queue, seq);
ALTER TABLE ONLY eventbus.group_members
    ADD CONSTRAINT group_members_pkey PRIMARY KEY (queue, name);
ALTER TABLE ONLY eventbus.inbox
    ADD CONSTRAINT inbox_pkey PRIMARY KEY (queue, event);
ALTER TABLE ONLY eventbus.leases
    ADD CONSTRAINT leases_pkey PRIMARY KEY (queue, partition);
ALTER TABLE ONLY eventbus.leases
    ADD CONSTRAINT leases_token_key UNIQUE (token);
ALTER TABLE ONLY eventbus.members
    ADD CONSTRAINT members_pkey PRIMARY KEY (id);
ALTER TABLE ONLY eventbus.queues
    ADD CONSTRAINT queues_pkey PRIMARY KEY (name);
ALTER TABLE ONLY eventbus.schedules
    ADD CONSTRAINT schedules_pkey PRIMARY KEY (scope, name, destination);
ALTER TABLE ONLY eventbus.timers
    ADD CONSTRAINT timers_pkey PRIMARY KEY (due, seq);
CREATE INDEX deliveries_returned ON eventbus.deliveries USING btree (returned_to, seq) WHERE (returned_to IS NOT NULL);
CREATE INDEX inbox_expires ON eventbus.inbox USING btree (expires);
CREATE INDEX timers_id ON eventbus.timers USING btree (id, scope) WHERE (scope IS NOT NULL);
CREATE UNIQUE INDEX timers_replaces ON eventbus.timers USING btree (id, scope) WHERE replaces;
ALTER TABLE ONLY eventbus.group_members
    ADD CONSTRAINT group_members_member_fkey FOREIGN KEY (member) REFERENCES eventbus.members(id);
ALTER TABLE ONLY eventbus.leases
    ADD CONSTRAINT leases_member_fkey FOREIGN KEY (member) REFERENCES eventbus.members(id);
ALTER TABLE ONLY eventbus.queues
    ADD CONSTRAINT queues_member_fkey FOREIGN KEY (member) REFERENCES eventbus.members(id);

"""The tables, as the migrations that make them. A released migration never changes.

deliveries   one row for each event and queue, with its own body, removed at the ack
timers       retries and delayed events that are not due. With no queue, one is routed by its
             topic; with a scope, it can be cancelled
schedules    how far each schedule has come
queues       limits, partitions; and the member that owns a transient queue, or forwards an outbox
bindings     the patterns of each queue
members      one row for each connection that claims rows
group_members, leases
             the subscriptions to partitioned groups, and which has which partition. A partition's
             deliveries have its number after their queue's name and a tab
inbox        the events that each group has committed
crashes      how often a process has died in the call of an event
version      one row

`{t}` stands before each name: the schema on PostgreSQL, and a prefix on SQLite. Times are seconds
since the epoch, by the database's clock. The text has no percent sign and no `:name`, which the
tools that may run it would take for parameters.
"""

POSTGRESQL = (
    """
CREATE SCHEMA IF NOT EXISTS {schema};

CREATE TABLE {t}version (version integer NOT NULL);
INSERT INTO {t}version VALUES (1);

CREATE FUNCTION {t}now() RETURNS double precision LANGUAGE sql
AS $$ SELECT date_part('epoch', clock_timestamp()) $$;

CREATE TABLE {t}members (
    id text COLLATE "C" PRIMARY KEY,
    expires double precision NOT NULL,
    wants text NOT NULL DEFAULT '[]'
);

CREATE TABLE {t}queues (
    name text COLLATE "C" PRIMARY KEY,
    transient boolean NOT NULL,
    member text COLLATE "C" REFERENCES {t}members,
    max_events bigint,
    max_bytes bigint,
    overflow_to text,
    partitions integer
);

CREATE TABLE {t}group_members (
    queue text COLLATE "C" NOT NULL,
    name text COLLATE "C" NOT NULL,
    member text COLLATE "C" NOT NULL REFERENCES {t}members,
    active boolean NOT NULL,
    PRIMARY KEY (queue, name)
);

CREATE TABLE {t}leases (
    queue text COLLATE "C" NOT NULL,
    partition integer NOT NULL,
    name text COLLATE "C" NOT NULL,
    member text COLLATE "C" NOT NULL REFERENCES {t}members,
    token text COLLATE "C" NOT NULL UNIQUE,
    PRIMARY KEY (queue, partition)
);

CREATE TABLE {t}bindings (
    pattern text COLLATE "C" NOT NULL,
    queue text COLLATE "C" NOT NULL,
    prefix text COLLATE "C",
    regex text,
    PRIMARY KEY (pattern, queue)
);

CREATE SEQUENCE {t}deliveries_seq;
CREATE TABLE {t}deliveries (
    seq bigint NOT NULL DEFAULT nextval('{t}deliveries_seq'),
    created double precision NOT NULL DEFAULT {t}now(),
    time double precision,
    expires double precision,
    queue text COLLATE "C" NOT NULL,
    owner text COLLATE "C",
    returned_to text COLLATE "C",
    topic text NOT NULL,
    id text,
    content_type text,
    properties text,
    body bytea NOT NULL,
    PRIMARY KEY (queue, seq)
) WITH (
    fillfactor = 50, autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 10000
);
CREATE INDEX deliveries_returned ON {t}deliveries (returned_to, seq) WHERE returned_to IS NOT NULL;

CREATE TABLE {t}timers (
    due double precision NOT NULL,
    seq bigint NOT NULL DEFAULT nextval('{t}deliveries_seq'),
    time double precision,
    expires double precision,
    replaces boolean NOT NULL DEFAULT false,
    queue text COLLATE "C",
    scope text COLLATE "C",
    topic text NOT NULL,
    id text COLLATE "C",
    content_type text,
    properties text,
    body bytea NOT NULL,
    PRIMARY KEY (due, seq)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 10000);
CREATE INDEX timers_id ON {t}timers (id, scope) WHERE scope IS NOT NULL;
CREATE UNIQUE INDEX timers_replaces ON {t}timers (id, scope) WHERE replaces;

CREATE TABLE {t}schedules (
    scope text COLLATE "C" NOT NULL,
    name text COLLATE "C" NOT NULL,
    destination text COLLATE "C" NOT NULL,
    definition text NOT NULL,
    through double precision NOT NULL,
    last double precision,
    PRIMARY KEY (scope, name, destination)
);

CREATE TABLE {t}inbox (
    queue text COLLATE "C" NOT NULL,
    event text COLLATE "C" NOT NULL,
    expires double precision NOT NULL,
    PRIMARY KEY (queue, event)
);
CREATE INDEX inbox_expires ON {t}inbox (expires);

CREATE TABLE {t}crashes (
    queue text COLLATE "C" NOT NULL,
    event text COLLATE "C" NOT NULL,
    crashes integer NOT NULL,
    expires double precision NOT NULL,
    PRIMARY KEY (queue, event)
);

CREATE FUNCTION {t}route(topic text) RETURNS SETOF text LANGUAGE sql STABLE AS $$
    SELECT queue FROM {t}bindings WHERE pattern = topic
    UNION
    SELECT queue FROM {t}bindings
    WHERE CASE WHEN starts_with(topic, prefix)
        THEN coalesce('.' || nullif(topic, ''), '') COLLATE "C" ~ regex END
$$;

CREATE FUNCTION {t}enqueue(
    topic text, body bytea, id text, content_type text, sent double precision, properties text,
    ttl double precision, queues json, routed boolean
) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    copies integer;
BEGIN
    INSERT INTO {t}deliveries (queue, topic, body, id, content_type, time, properties, expires)
    SELECT queue || {partition}, topic, body, id, content_type, sent, properties, {t}now() + ttl
    FROM (
        SELECT json_array_elements_text(queues) COLLATE "C" AS queue
        UNION
        SELECT queue FROM {t}route(topic) AS queue WHERE routed
    ) AS targets LEFT JOIN {t}queues AS known ON known.name = queue;
    GET DIAGNOSTICS copies = ROW_COUNT;
    RETURN copies;
END
$$;

CREATE FUNCTION {t}publish(
    topic text, data jsonb DEFAULT NULL, headers jsonb DEFAULT NULL, id text DEFAULT NULL,
    outbox text DEFAULT NULL, key text DEFAULT NULL
) RETURNS text LANGUAGE plpgsql AS $$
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
    PERFORM {t}enqueue(
        topic, convert_to(coalesce(CAST(data AS text), 'null'), 'UTF8'), id, 'application/json',
        {t}now(), '{' || nullif(concat_ws(
            ',', '"hash":' || get_byte(sha256(convert_to(key, 'UTF8')), 0),
            '"key":' || CAST(to_json(key) AS text), '"headers": ' || CAST(headers AS text)
        ), '') || '}', NULL,
        CASE WHEN outbox IS NULL THEN '[]' ELSE json_build_array('queue:$outbox.' || outbox) END,
        outbox IS NULL
    );
    RETURN id;
END
$$;

-- The tables fill and empty faster than their statistics follow, so the plans are fixed.
CREATE FUNCTION {t}next_timer() RETURNS double precision LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    RETURN (SELECT min(due) FROM {t}timers) - {t}now();
END
$$;

CREATE FUNCTION {t}release_timers() RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    moment double precision = {t}now();
BEGIN
    WITH ripe AS (
        DELETE FROM {t}timers WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM {t}timers WHERE due <= moment
            ORDER BY due, seq LIMIT 1000 FOR UPDATE SKIP LOCKED
        )) RETURNING *
    )
    INSERT INTO {t}deliveries (queue, topic, body, id, content_type, time, properties, expires)
    SELECT target || {partition}, topic, body, id, content_type, time, properties, expires
    FROM ripe CROSS JOIN LATERAL (
        SELECT queue WHERE queue IS NOT NULL
        UNION ALL
        SELECT routed COLLATE "C" FROM {t}route(topic) AS routed WHERE queue IS NULL
    ) AS targets (target) LEFT JOIN {t}queues ON name = target
    ORDER BY due, seq;
    IF FOUND THEN
        NOTIFY {schema};
    END IF;
END
$$;

CREATE FUNCTION {t}claim(
    claimant text, names text[], floors bigint[], rooms integer[], releases boolean
) RETURNS SETOF {t}deliveries LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    IF releases THEN
        PERFORM {t}release_timers();
    END IF;
    RETURN QUERY WITH picked AS MATERIALIZED (
        SELECT place FROM unnest(names, floors, rooms) AS wanted (name, floor, room), LATERAL (
            SELECT * FROM (
                SELECT ctid AS place FROM {t}deliveries WHERE returned_to = name AND owner IS NULL
                ORDER BY seq LIMIT room FOR UPDATE SKIP LOCKED
            ) AS returned
            UNION ALL
            SELECT * FROM (
                SELECT ctid FROM {t}deliveries
                WHERE queue = name AND seq > floor AND owner IS NULL AND returned_to IS NULL
                ORDER BY seq LIMIT room FOR UPDATE SKIP LOCKED
            ) AS fresh
            LIMIT room
        ) AS oldest
    )
    UPDATE {t}deliveries SET owner = claimant
    WHERE ctid = ANY (ARRAY(SELECT place FROM picked)) AND EXISTS (
        SELECT FROM {t}members WHERE members.id = claimant AND EXISTS (SELECT FROM picked)
        FOR KEY SHARE
    )
    RETURNING *;
END
$$;

CREATE FUNCTION {t}settle(claimant text, name text, done bigint[], returned bigint[])
RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    DELETE FROM {t}deliveries WHERE queue = name AND seq = ANY (done) AND owner = claimant;
    UPDATE {t}deliveries SET owner = NULL, returned_to = queue
    WHERE queue = name AND seq = ANY (returned) AND owner = claimant;
END
$$;

-- In this order: whoever has drawn a number up to the highest has ended, or is among the writers.
CREATE FUNCTION {t}writers(OUT highest bigint, OUT transactions text[]) LANGUAGE plpgsql AS $$
BEGIN
    SELECT CASE WHEN is_called THEN last_value ELSE 0 END INTO highest FROM {t}deliveries_seq;
    transactions = ARRAY(
        SELECT virtualtransaction FROM pg_locks
        WHERE relation = CAST('{t}deliveries' AS regclass) AND mode = 'RowExclusiveLock'
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
    );
END
$$;
""",
)

SQLITE = (
    """
CREATE TABLE {t}version (version INTEGER NOT NULL);
INSERT INTO {t}version VALUES (1);

CREATE TABLE {t}members (id TEXT PRIMARY KEY, wants TEXT NOT NULL DEFAULT '[]');

CREATE TABLE {t}queues (
    name TEXT PRIMARY KEY,
    transient INTEGER NOT NULL,
    member TEXT,
    max_events INTEGER,
    max_bytes INTEGER,
    overflow_to TEXT,
    partitions INTEGER
);

CREATE TABLE {t}group_members (
    queue TEXT NOT NULL,
    name TEXT NOT NULL,
    member TEXT NOT NULL,
    active INTEGER NOT NULL,
    PRIMARY KEY (queue, name)
);

CREATE TABLE {t}leases (
    queue TEXT NOT NULL,
    partition INTEGER NOT NULL,
    name TEXT NOT NULL,
    member TEXT NOT NULL,
    token TEXT NOT NULL UNIQUE,
    PRIMARY KEY (queue, partition)
);

CREATE TABLE {t}bindings (
    pattern TEXT NOT NULL,
    queue TEXT NOT NULL,
    prefix TEXT,
    regex TEXT,
    PRIMARY KEY (pattern, queue)
);

CREATE TABLE {t}deliveries (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    created REAL NOT NULL DEFAULT ((julianday('now') - 2440587.5) * 86400),
    time TEXT,
    expires REAL,
    queue TEXT NOT NULL,
    owner TEXT,
    returned_to TEXT,
    topic TEXT NOT NULL,
    id TEXT,
    content_type TEXT,
    properties TEXT,
    body BLOB NOT NULL
);
CREATE INDEX {t}deliveries_queue ON {t}deliveries (queue, seq);

CREATE TABLE {t}timers (
    seq INTEGER PRIMARY KEY,
    queue TEXT,
    scope TEXT,
    replaces INTEGER NOT NULL DEFAULT 0,
    due REAL NOT NULL,
    time TEXT,
    expires REAL,
    topic TEXT NOT NULL,
    id TEXT,
    content_type TEXT,
    properties TEXT,
    body BLOB NOT NULL
);
CREATE INDEX {t}timers_due ON {t}timers (due);
CREATE INDEX {t}timers_id ON {t}timers (id, scope) WHERE scope IS NOT NULL;
CREATE UNIQUE INDEX {t}timers_replaces ON {t}timers (id, scope) WHERE replaces;

CREATE TABLE {t}schedules (
    scope TEXT NOT NULL,
    name TEXT NOT NULL,
    destination TEXT NOT NULL,
    definition TEXT NOT NULL,
    through REAL NOT NULL,
    last REAL,
    PRIMARY KEY (scope, name, destination)
);

CREATE TABLE {t}inbox (
    queue TEXT NOT NULL,
    event TEXT NOT NULL,
    expires REAL NOT NULL,
    PRIMARY KEY (queue, event)
) WITHOUT ROWID;
CREATE INDEX {t}inbox_expires ON {t}inbox (expires);

CREATE TABLE {t}crashes (
    queue TEXT NOT NULL,
    event TEXT NOT NULL,
    crashes INTEGER NOT NULL,
    expires REAL NOT NULL,
    PRIMARY KEY (queue, event)
);
""",
)

VERSION = len(POSTGRESQL)

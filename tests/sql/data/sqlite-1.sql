PRAGMA foreign_keys=OFF;
BEGIN TRANSACTION;
CREATE TABLE eventbus_version (version INTEGER NOT NULL);
INSERT INTO eventbus_version VALUES(1);
CREATE TABLE eventbus_members (id TEXT PRIMARY KEY, wants TEXT NOT NULL DEFAULT '[]');
CREATE TABLE eventbus_queues (
    name TEXT PRIMARY KEY,
    transient INTEGER NOT NULL,
    member TEXT,
    max_events INTEGER,
    max_bytes INTEGER,
    overflow_to TEXT,
    partitions INTEGER
);
INSERT INTO eventbus_queues VALUES('queue:billing',0,NULL,NULL,NULL,NULL,NULL);
CREATE TABLE eventbus_group_members (
    queue TEXT NOT NULL,
    name TEXT NOT NULL,
    member TEXT NOT NULL,
    active INTEGER NOT NULL,
    PRIMARY KEY (queue, name)
);
CREATE TABLE eventbus_leases (
    queue TEXT NOT NULL,
    partition INTEGER NOT NULL,
    name TEXT NOT NULL,
    member TEXT NOT NULL,
    token TEXT NOT NULL UNIQUE,
    PRIMARY KEY (queue, partition)
);
CREATE TABLE eventbus_bindings (
    pattern TEXT NOT NULL,
    queue TEXT NOT NULL,
    prefix TEXT,
    regex TEXT,
    PRIMARY KEY (pattern, queue)
);
INSERT INTO eventbus_bindings VALUES('orders.#','queue:billing','orders','^\.orders(\.[^.]*)*$');
CREATE TABLE eventbus_deliveries (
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
INSERT INTO eventbus_deliveries VALUES(4,1798760550.3420040607,'1798760550.3232095',NULL,'dead:billing',NULL,NULL,'orders.new','order-4','application/json','{"headers":{"eventbus-dead-group":"billing","eventbus-dead-error":"no stock","eventbus-dead-attempts":1,"eventbus-dead-traceback":"Traceback (most recent call last):%0A  File \"eventbus/_executors/thread.py\", line 80, in _run%0A    value = self._complete(self._handler, call.argument)%0A            ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^%0A  File \"eventbus/_executors/thread.py\", line 139, in _complete%0A    return self._awaited(function(event))%0A                         ^^^^^^^^^^^^^^^%0A  File \"eventbus/_executors/middleware.py\", line 57, in _through%0A    return layer(event, inner)%0A           ^^^^^^^^^^^^^^^^^^^%0A  File \"eventbus/_transactions/inbox.py\", line 108, in __call__%0A    value = call_next(argument) if call.events else None%0A            ^^^^^^^^^^^^^^^^^^^%0A  File \"eventbus/_executors/thread.py\", line 139, in _complete%0A    return self._awaited(function(event))%0A                         ^^^^^^^^^^^^^^^%0A  File \"tests/sql/make_dumps.py\", line 28, in bill%0A    raise Reject(\"no stock\")%0Aeventbus._errors.Reject: no stock","eventbus-dead-reason":"rejected","eventbus-dead-time":"1798760550.3354173"}}',X'7b226964223a347d');
INSERT INTO eventbus_deliveries VALUES(5,1798760550.351016283,'1798760550.3508987',NULL,'queue:billing',NULL,NULL,'orders.new','order-5','application/json',NULL,X'7b226964223a357d');
INSERT INTO eventbus_deliveries VALUES(6,1798760550.351016283,'1798760550.3509805',NULL,'queue:billing',NULL,NULL,'orders.new','order-1','application/json','{"headers":{"text":"é","n":1}}',X'7b226964223a317d');
INSERT INTO eventbus_deliveries VALUES(7,1798760550.351016283,'1798760550.3510277',NULL,'queue:billing',NULL,NULL,'orders.new','order-2','application/json','{"packed_headers":"gqRsaXN0kss/+AAAAAAAAMClYnl0ZXPEAgD/","correlation_id":"c","priority":3}',X'7b226964223a327d');
INSERT INTO eventbus_deliveries VALUES(8,1798760550.4229931831,'1798760550.4218013',NULL,'queue:$outbox.shop',NULL,NULL,'orders.new','order-6','application/json',NULL,X'7b226964223a367d');
CREATE TABLE eventbus_timers (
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
INSERT INTO eventbus_timers VALUES(1,'queue:billing',NULL,0,1700000000.0,'1798760550.320832',NULL,'orders.new','order-3','application/json','{"attempt":2}',X'7b226964223a337d');
CREATE TABLE eventbus_schedules (
    scope TEXT NOT NULL,
    name TEXT NOT NULL,
    destination TEXT NOT NULL,
    definition TEXT NOT NULL,
    through REAL NOT NULL,
    last REAL,
    PRIMARY KEY (scope, name, destination)
);
CREATE TABLE eventbus_inbox (
    queue TEXT NOT NULL,
    event TEXT NOT NULL,
    expires REAL NOT NULL,
    PRIMARY KEY (queue, event)
) WITHOUT ROWID;
INSERT INTO eventbus_inbox VALUES('billing','af95788807ba906d71f49e1cbcc01e0d',32000000000.0);
CREATE TABLE eventbus_crashes (
    queue TEXT NOT NULL,
    event TEXT NOT NULL,
    crashes INTEGER NOT NULL,
    expires REAL NOT NULL,
    PRIMARY KEY (queue, event)
);
DELETE FROM sqlite_sequence;
INSERT INTO sqlite_sequence VALUES('eventbus_deliveries',8);
CREATE INDEX eventbus_deliveries_queue ON eventbus_deliveries (queue, seq);
CREATE INDEX eventbus_timers_due ON eventbus_timers (due);
CREATE INDEX eventbus_timers_id ON eventbus_timers (id, scope) WHERE scope IS NOT NULL;
CREATE UNIQUE INDEX eventbus_timers_replaces ON eventbus_timers (id, scope) WHERE replaces;
CREATE INDEX eventbus_inbox_expires ON eventbus_inbox (expires);
COMMIT;

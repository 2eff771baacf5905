-- The columns beside each JSON value are there to be indexed.
CREATE TABLE threads (
    n INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    parent TEXT,
    -- Rises with every write to any thread, and follows the clock in nanoseconds.
    revision INTEGER NOT NULL,
    status INTEGER NOT NULL,
    live_root TEXT,
    unmet_graph TEXT,
    unmet_need INTEGER,
    claimed_by BLOB,
    thread TEXT NOT NULL
) STRICT;
CREATE INDEX threads_by_parent ON threads (parent) WHERE parent IS NOT NULL;
CREATE INDEX threads_by_revision ON threads (revision);
CREATE INDEX threads_not_idle ON threads (status, revision) WHERE status != 0;
CREATE INDEX threads_by_live_root ON threads (live_root) WHERE live_root IS NOT NULL;
CREATE INDEX threads_unclaimed ON threads (unmet_graph, unmet_need, revision) WHERE unmet_graph IS NOT NULL;
CREATE INDEX threads_claimed ON threads (claimed_by) WHERE claimed_by IS NOT NULL;

CREATE TABLE tags (thread INTEGER, tag INTEGER, PRIMARY KEY (thread, tag)) STRICT, WITHOUT ROWID;
CREATE INDEX tags_by_tag ON tags (tag);

-- A key is the thread's `n` shifted left by 24 bits, plus the message's position or run's number.
CREATE TABLE messages (key INTEGER PRIMARY KEY, message TEXT NOT NULL) STRICT;
CREATE TABLE runs (key INTEGER PRIMARY KEY, id TEXT NOT NULL, run TEXT NOT NULL) STRICT;
CREATE INDEX runs_by_id ON runs (id);

CREATE TABLE state (
    thread INTEGER NOT NULL,
    key TEXT NOT NULL,
    entry TEXT NOT NULL,
    value TEXT NOT NULL,
    UNIQUE (thread, key, entry)
) STRICT;

CREATE TABLE webhooks (
    id TEXT PRIMARY KEY,
    due INTEGER NOT NULL,
    attempts INTEGER NOT NULL,
    run TEXT NOT NULL
) STRICT;
CREATE INDEX webhooks_by_due ON webhooks (due);

-- The last revision at which each process wrote, and at which it deleted a thread.
CREATE TABLE writers (node BLOB PRIMARY KEY, wrote INTEGER NOT NULL, deleted INTEGER NOT NULL) STRICT, WITHOUT ROWID;

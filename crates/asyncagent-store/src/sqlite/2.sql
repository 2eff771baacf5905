-- No JSON is rewritten: a row of format 1 is a row with no parts.
ALTER TABLE threads ADD COLUMN parts TEXT;
ALTER TABLE runs ADD COLUMN parts TEXT;

-- What is written once and may be large. A name begins with its kind, such as `part/`.
CREATE TABLE blobs (thread INTEGER NOT NULL, name TEXT NOT NULL, value BLOB NOT NULL, UNIQUE (thread, name)) STRICT;

-- Its keys are as for messages.
CREATE TABLE inbox (key INTEGER PRIMARY KEY, letter TEXT NOT NULL) STRICT;

ALTER TABLE state ADD COLUMN shelf TEXT;
ALTER TABLE state ADD COLUMN place INTEGER;
CREATE INDEX state_by_shelf ON state (thread, shelf, key, place);

-- In nanoseconds. A damaged row sorts last.
ALTER TABLE runs ADD COLUMN created INTEGER;
UPDATE runs SET created = CAST(unixepoch(run ->> 'created_at', 'subsec') * 1000 AS INTEGER) * 1000000 WHERE json_valid(run);
CREATE INDEX runs_by_creation ON runs (created);

-- The operator's threads have no name here.
ALTER TABLE threads ADD COLUMN owner TEXT NOT NULL DEFAULT '';
CREATE INDEX threads_by_owner ON threads (owner, revision) WHERE owner != '';
DROP INDEX threads_unclaimed;
CREATE INDEX threads_unclaimed ON threads (unmet_graph, unmet_need, owner, revision) WHERE unmet_graph IS NOT NULL;

-- No JSON is rewritten: a row of format 1 is a row with no parts.
LOCK TABLE asyncagent_threads, asyncagent_runs, asyncagent_state, asyncagent_nodes;

-- A node of format 1 would write a thread back without its parts. With these two names gone it can
-- neither write nor renew its lease, and its runs are taken over.
ALTER TABLE asyncagent_threads RENAME thread TO record;
ALTER TABLE asyncagent_nodes RENAME expires TO lease_end;

-- The operator's threads have an empty `owner`.
ALTER TABLE asyncagent_threads ADD parts text, ADD owner bytea NOT NULL DEFAULT '';
CREATE INDEX ON asyncagent_threads (owner, updated) WHERE owner != '';
DROP INDEX asyncagent_threads_unmet_graph_unmet_need_updated_idx;
CREATE INDEX ON asyncagent_threads (unmet_graph, unmet_need, owner, updated) WHERE unmet_graph IS NOT NULL;

-- What is written once and may be large. A name begins with its kind, such as `part/`.
CREATE TABLE asyncagent_blobs (thread bytea, name text COLLATE "C", value bytea NOT NULL, PRIMARY KEY (thread, name));

CREATE TABLE asyncagent_inbox (thread bytea, position bigint, letter text NOT NULL, PRIMARY KEY (thread, position));

-- `shelf` is the JSON of [key, label].
ALTER TABLE asyncagent_state ADD shelf bytea, ADD place bigint;
CREATE INDEX ON asyncagent_state (thread, shelf, place);

-- In nanoseconds. It is read with a pattern, since one damaged row would fail a cast to `json`.
ALTER TABLE asyncagent_runs ADD parts text, ADD created bigint NOT NULL DEFAULT 0;
UPDATE asyncagent_runs SET created = coalesce((
    SELECT extract(epoch FROM (left(at, 8) || '01')::date + (substr(at, 9, 2)::int - 1) + substr(at, 12)::time) * 1e9
    FROM substring(run FROM '"created_at":"(2[01]\d\d-(?:0[1-9]|1[0-2])-[0-3]\dT(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d(?:\.\d{1,9})?)Z","started_at":') AS at
), 0);
CREATE INDEX ON asyncagent_runs (created);

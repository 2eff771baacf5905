-- The columns beside each JSON value are there to be indexed. The JSON is text and the keys are
-- bytes, since `jsonb` and `text` both refuse a NUL.
CREATE TABLE asyncagent_threads (
    id bytea PRIMARY KEY,
    parent bytea,
    created bigint NOT NULL,
    updated bigint NOT NULL,
    status bigint NOT NULL,
    live_root bytea,
    unmet_graph bytea,
    unmet_need bigint,
    claimed_by bytea,
    thread text NOT NULL
);
CREATE INDEX ON asyncagent_threads (parent) WHERE parent IS NOT NULL;
CREATE INDEX ON asyncagent_threads (created);
CREATE INDEX ON asyncagent_threads (updated);
CREATE INDEX ON asyncagent_threads (status, updated) WHERE status != 0;
CREATE INDEX ON asyncagent_threads (live_root) WHERE live_root IS NOT NULL;
CREATE INDEX ON asyncagent_threads (unmet_graph, unmet_need, updated) WHERE unmet_graph IS NOT NULL;
CREATE INDEX ON asyncagent_threads (claimed_by) WHERE claimed_by IS NOT NULL;

CREATE TABLE asyncagent_tags (thread bytea, tag bigint, PRIMARY KEY (thread, tag));
CREATE INDEX ON asyncagent_tags (tag);

CREATE TABLE asyncagent_messages (thread bytea, position bigint, message text NOT NULL, PRIMARY KEY (thread, position));

CREATE TABLE asyncagent_runs (thread bytea, number bigint, id bytea NOT NULL, run text NOT NULL, PRIMARY KEY (thread, number));
CREATE INDEX ON asyncagent_runs (id);

-- `entry` is the JSON of [key, entry, value].
CREATE TABLE asyncagent_state (thread bytea, slot bytea, entry text NOT NULL, PRIMARY KEY (thread, slot));

CREATE TABLE asyncagent_webhooks (slot bytea PRIMARY KEY, due bigint NOT NULL, attempts bigint NOT NULL, delivery text NOT NULL);
CREATE INDEX ON asyncagent_webhooks (due);

CREATE TABLE asyncagent_nodes (id bytea PRIMARY KEY, expires timestamptz NOT NULL, graphs text NOT NULL, closed boolean NOT NULL DEFAULT false);

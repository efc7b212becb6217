-- In any other, one character of a key or an error could fail every write of a follower's progress.
DO $$
BEGIN
    IF current_setting('server_encoding') <> 'UTF8' THEN
        RAISE 'the database''s encoding is %, and sendoff needs UTF8', current_setting('server_encoding')
        USING HINT = 'Use a database that was created with ENCODING UTF8.';
    END IF;
END $$;

-- Append only: delivery never updates an entry.
CREATE TABLE @schema@.entries (
    seq            bigint PRIMARY KEY, -- the order of writing, which is not the order of commits
    occurred_at    timestamptz NOT NULL,
    created_at     timestamptz NOT NULL,
    version        integer NOT NULL,
    ingested       boolean NOT NULL DEFAULT false, -- from another service, so never relayed
    id             text COLLATE "C" NOT NULL CONSTRAINT entries_id UNIQUE,
    event_type     text COLLATE "C" NOT NULL,
    topic          text COLLATE "C" NOT NULL,
    key            text COLLATE "C",
    aggregate_type text COLLATE "C",
    metadata       json,
    principal      json,
    observability  json,
    payload        bytea NOT NULL,
    content_type   text -- NULL for JSON
);
-- Never cache it: cuts rely on numbers being drawn in rising order across connections.
CREATE SEQUENCE @schema@.entries_seq CACHE 1 OWNED BY @schema@.entries.seq;

-- A cut gives consecutive positions to at most 1,000 committed entries, in seq order.
CREATE TABLE @schema@.cuts (
    last_position  bigint PRIMARY KEY,
    first_position bigint NOT NULL,
    cut_at         timestamptz NOT NULL DEFAULT clock_timestamp(),
    -- The next three matter on the newest cut, the head. An entry with a seq up to high_water has
    -- a position, unless its transaction is in open_xids and its seq is above that one's open_after.
    high_water     bigint NOT NULL,
    open_xids      xid8[] NOT NULL,
    open_after     bigint[] NOT NULL,
    bytes          integer NOT NULL,
    remaining      integer NOT NULL, -- entries that are not pruned
    seqs           int8multirange NOT NULL,
    kept_for       integer -- a hash of the kept event types, if they are why its entries remain
);
-- A copy of the head's high_water that is cheap to read.
CREATE SEQUENCE @schema@.high_water_seq MINVALUE 0;
CREATE INDEX cuts_seqs ON @schema@.cuts USING gist (seqs);
INSERT INTO @schema@.cuts VALUES (0, 0, DEFAULT, 0, '{}', '{}', 0, 0, '{}');

-- Updated only when the lease changes hands or a person steps in. Its row lock is the fence.
CREATE TABLE @schema@.followers (
    name        text COLLATE "C" PRIMARY KEY,
    kind        text NOT NULL DEFAULT 'relay' CHECK (kind IN ('relay', 'group', 'projection')),
    began_after bigint NOT NULL,
    epoch       bigint NOT NULL DEFAULT 0,
    owner       text,
    -- Of the server that gave the lease. Another one may have given the same positions to other entries.
    server_start timestamptz,
    topics      text[], -- a group's
    revision    bigint NOT NULL DEFAULT 0 -- rises with each retry or discard
);

-- One live row per follower, replaced under a higher step by each write. A row updated in place
-- would get slower to find for as long as any old snapshot keeps its versions alive.
CREATE TABLE @schema@.progress (
    follower    text COLLATE "C" NOT NULL,
    step        bigint NOT NULL,
    position    bigint NOT NULL,
    claimed     bigint NOT NULL,
    lease_until timestamptz NOT NULL,
    PRIMARY KEY (follower, step)
);

-- A key's held entries form a line, by turn. Only the first in line is due or dead. One that its key
-- does not wait for has no key here.
CREATE TABLE @schema@.held (
    position   bigint NOT NULL,
    seq        bigint NOT NULL,
    turn       bigint GENERATED ALWAYS AS IDENTITY,
    due_at     timestamptz,
    attempts   integer NOT NULL DEFAULT 0,
    dead       boolean NOT NULL DEFAULT false,
    follower   text COLLATE "C" NOT NULL,
    key        text COLLATE "C",
    last_error text,
    reason     text, -- a consumer's
    cause      text COLLATE "C", -- of death: the reason and the error, without what differs between entries
    failed_at  timestamptz,
    PRIMARY KEY (position, follower)
);
CREATE INDEX held_line ON @schema@.held (follower, key, turn) WHERE key IS NOT NULL;
CREATE INDEX held_dead ON @schema@.held (follower, position) WHERE dead;
CREATE INDEX held_cause ON @schema@.held (follower, cause, position) WHERE cause IS NOT NULL;
-- Its condition is always true. It keeps the planner from taking this index for other lookups.
CREATE INDEX held_seq ON @schema@.held (follower, dead, seq) WHERE seq > 0;
CREATE INDEX held_due ON @schema@.held (follower, due_at, position) WHERE due_at IS NOT NULL;

-- The topic's entries after this position are pending, wherever the follower itself stands.
CREATE TABLE @schema@.waiting_topics (
    follower text COLLATE "C" NOT NULL,
    topic    text COLLATE "C" NOT NULL,
    position bigint NOT NULL,
    reason   text NOT NULL,
    since    timestamptz NOT NULL DEFAULT clock_timestamp(),
    counted  bigint NOT NULL DEFAULT 0, -- its entries from `position` to `counted_through`
    counted_through bigint NOT NULL DEFAULT 0,
    PRIMARY KEY (follower, topic)
);

-- Entries that a relay finished with although no broker confirmed them.
CREATE TABLE @schema@.outcomes (
    follower   text COLLATE "C" NOT NULL,
    outcome    text NOT NULL CHECK (outcome IN ('discarded', 'dropped', 'journal_only')),
    positions  int8multirange NOT NULL,
    decided_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY
);
CREATE INDEX outcomes_positions ON @schema@.outcomes USING gist (positions);

-- How far retention has gone for each event type.
CREATE TABLE @schema@.pruned (
    event_type text COLLATE "C" PRIMARY KEY,
    through    bigint NOT NULL,
    entries    bigint NOT NULL
);

-- What was erased, and when, but not whose it was. Rebuilds pass over these positions.
CREATE TABLE @schema@.erasures (
    erased_at  timestamptz NOT NULL DEFAULT clock_timestamp(),
    role       text NOT NULL DEFAULT current_user,
    erased_by  text NOT NULL CHECK (erased_by IN ('subject', 'tenant', 'key')),
    entries    integer NOT NULL,
    positioned integer NOT NULL DEFAULT 0,
    positions  int8multirange NOT NULL DEFAULT '{}',
    id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY
);

CREATE VIEW @schema@.head AS
SELECT * FROM @schema@.cuts ORDER BY last_position DESC LIMIT 1;

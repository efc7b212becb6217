-- One row for each group and entry: first a lease, and then the record that it is done. Pages keep
-- room for that one update, which touches no index.
CREATE TABLE @schema@.inbox (
    until     timestamptz NOT NULL, -- the end of the lease, or of the memory
    look_at   timestamptz NOT NULL DEFAULT now() + interval '168 hours', -- when pruning looks at it
    abandoned integer NOT NULL DEFAULT 0,
    key       text COLLATE "C" PRIMARY KEY,
    owner     text -- NULL once it is done
) WITH (fillfactor = 55);
CREATE INDEX inbox_look_at ON @schema@.inbox (look_at);

-- What ordered groups on a broker remember about a key that is in trouble.
CREATE TABLE @schema@.notes (
    key   text COLLATE "C" PRIMARY KEY,
    note  text NOT NULL,
    until timestamptz
);

-- The answers are those of the Rust `Answer`.
CREATE FUNCTION @schema@.claim_one(_key text, _owner text, _until timestamptz, tolerated integer)
RETURNS integer LANGUAGE plpgsql @by_index@ AS $$
DECLARE
    claim @schema@.inbox;
BEGIN
    -- A row that is locked, or has just gone, is about to change. Asking again is cheaper than waiting.
    SELECT * INTO claim FROM @schema@.inbox WHERE key = _key;
    IF NOT FOUND OR claim.owner <> _owner AND claim.until > clock_timestamp() THEN
        RETURN 0;
    ELSIF claim.owner IS NULL AND claim.until > clock_timestamp() THEN
        RETURN 2;
    ELSIF claim.owner <> _owner AND claim.abandoned >= tolerated THEN
        RETURN 3 + claim.abandoned + 1;
    END IF;
    UPDATE @schema@.inbox
    SET owner = _owner, until = _until,
        abandoned = CASE WHEN owner IS NULL THEN 0 WHEN owner = _owner THEN abandoned ELSE abandoned + 1 END
    WHERE key = (SELECT key FROM @schema@.inbox
                 WHERE key = _key AND until = claim.until AND owner IS NOT DISTINCT FROM claim.owner
                 FOR UPDATE SKIP LOCKED);
    RETURN FOUND::integer;
END $$;

-- Applies one of the claimer's steps to each key, and answers for each in order.
CREATE FUNCTION @schema@.claim_steps(action text, keys text[], texts text[], millis bigint, tolerated integer)
RETURNS TABLE (code integer, found_note text) LANGUAGE plpgsql @by_index@ SET lock_timeout = '5s' AS $$
DECLARE
    _until  timestamptz := clock_timestamp() + make_interval(secs => nullif(millis, 0) / 1000.0);
    changed integer;
BEGIN
    IF action IN ('claim', 'renew', 'release') THEN
        -- A lease that a crash loses is only taken again.
        PERFORM set_config('synchronous_commit', 'off', true);
    END IF;
    CASE action
    WHEN 'claim' THEN
        INSERT INTO @schema@.inbox (key, owner, until) SELECT *, _until FROM unnest(keys, texts)
        ON CONFLICT DO NOTHING;
        GET DIAGNOSTICS changed = ROW_COUNT;
        RETURN QUERY
        SELECT CASE WHEN changed = cardinality(keys) THEN 1
                    ELSE @schema@.claim_one(s.key, s.owner, _until, tolerated) END, NULL
        FROM unnest(keys, texts) s(key, owner);
    WHEN 'commit' THEN
        -- A success is worth remembering even if the lease's row has been lost.
        FOR i IN 1 .. cardinality(keys) LOOP
            UPDATE @schema@.inbox SET owner = NULL, until = _until, look_at = least(look_at, _until)
            WHERE key = keys[i] AND owner = texts[i];
            IF NOT FOUND THEN
                INSERT INTO @schema@.inbox (key, until, look_at) VALUES (keys[i], _until, _until)
                ON CONFLICT DO NOTHING;
            END IF;
            code := FOUND::integer;
            RETURN NEXT;
        END LOOP;
    ELSE
        FOR i IN 1 .. cardinality(keys) LOOP
            IF action = 'renew' THEN
                UPDATE @schema@.inbox SET until = _until WHERE key = keys[i] AND owner = texts[i];
            ELSIF action = 'release' THEN
                DELETE FROM @schema@.inbox WHERE key = keys[i] AND owner = texts[i];
            ELSIF action = 'note' THEN
                SELECT note INTO found_note FROM @schema@.notes
                WHERE key = keys[i] AND (until > clock_timestamp()) IS NOT FALSE;
            ELSIF texts[i] = '' THEN
                DELETE FROM @schema@.notes WHERE key = keys[i];
            ELSE
                INSERT INTO @schema@.notes VALUES (keys[i], texts[i], _until)
                ON CONFLICT (key) DO UPDATE SET note = excluded.note, until = excluded.until;
            END IF;
            code := FOUND::integer;
            RETURN NEXT;
        END LOOP;
    END CASE;
END $$;

-- The last statement of a handler's transaction. Whoever holds the lease, only one can mark a key.
CREATE FUNCTION @schema@.mark_done(keys text[], seconds float8) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _until timestamptz := clock_timestamp() + make_interval(secs => seconds);
    marked integer;
BEGIN
    INSERT INTO @schema@.inbox AS i (key, until, look_at) SELECT unnest(keys), _until, _until
    ON CONFLICT (key) DO UPDATE SET owner = NULL, until = _until, look_at = least(i.look_at, _until)
    WHERE i.owner IS NOT NULL OR i.until <= clock_timestamp();
    GET DIAGNOSTICS marked = ROW_COUNT;
    IF marked < cardinality(keys) THEN
        RAISE 'another delivery has handled the entry' USING ERRCODE = 'SO001';
    END IF;
END $$;

-- One step of removing what is forgotten. Returns how many rows it looked at; 5,000 means more are due.
CREATE FUNCTION @schema@.prune_inbox() RETURNS integer LANGUAGE plpgsql @by_index@ AS $$
DECLARE
    due text[] := ARRAY(SELECT key FROM @schema@.inbox WHERE look_at <= now()
                        ORDER BY look_at LIMIT 5000 FOR UPDATE SKIP LOCKED);
BEGIN
    -- A lapsed lease stays for a day, so that the next claim can count it.
    DELETE FROM @schema@.inbox
    WHERE key = ANY (due) AND until <= now() - CASE WHEN owner IS NULL THEN interval '0' ELSE interval '24 hours' END;
    UPDATE @schema@.inbox SET look_at = greatest(until, now() + interval '1 hour') WHERE key = ANY (due);
    IF cardinality(due) < 5000 THEN
        DELETE FROM @schema@.notes WHERE until <= now();
    END IF;
    RETURN cardinality(due);
END $$;

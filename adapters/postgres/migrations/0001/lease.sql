CREATE VIEW @schema@.standings AS
SELECT f.*, p.position, p.claimed, p.lease_until
FROM @schema@.followers f,
     LATERAL (SELECT * FROM @schema@.progress WHERE follower = f.name ORDER BY step DESC LIMIT 1) p;

-- Whatever prunes, or creates or rewinds a position, takes this lock first.
CREATE FUNCTION @schema@.lock_retention() RETURNS void LANGUAGE sql AS $$
    SELECT pg_advisory_xact_lock('@schema@.cuts'::regclass::integer, 1)
$$;

-- `start` is 'beginning', 'now' or NULL. Returns false if it must not be NULL.
CREATE FUNCTION @schema@.register(_follower text, start text) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    after bigint := 0;
BEGIN
    PERFORM @schema@.lock_retention();
    IF EXISTS (SELECT FROM @schema@.followers WHERE name = _follower) THEN
        RETURN true;
    ELSIF start = 'now' THEN
        SELECT last_position INTO after FROM @schema@.head;
    ELSIF start IS NULL AND EXISTS (SELECT FROM @schema@.followers WHERE kind <> 'projection')
                        AND EXISTS (SELECT FROM @schema@.entries) THEN
        RETURN false;
    END IF;
    INSERT INTO @schema@.followers (name, began_after) VALUES (_follower, after) ON CONFLICT DO NOTHING;
    IF FOUND THEN
        INSERT INTO @schema@.progress VALUES (_follower, 0, after, after, '-infinity');
    END IF;
    RETURN true;
END $$;

-- The fenced write: checks the epoch, locks the follower until commit, and sets the lease to end in
-- `ttl` seconds. A NULL position or claim stays as it is.
CREATE FUNCTION @schema@.advance(
    _follower text, _epoch bigint, ttl float8, _position bigint, _claimed bigint
) RETURNS void LANGUAGE plpgsql @by_index@ SET lock_timeout = '5s' AS $$
BEGIN
    PERFORM FROM @schema@.followers
    WHERE name = _follower AND epoch = _epoch AND server_start = pg_postmaster_start_time() FOR NO KEY UPDATE;
    IF NOT FOUND THEN
        RAISE 'another replica has taken over the lease, or another server the database' USING ERRCODE = 'SO001';
    END IF;
    WITH previous AS (
        DELETE FROM @schema@.progress
        WHERE follower = _follower
          AND step = (SELECT step FROM @schema@.progress WHERE follower = _follower
                      ORDER BY step DESC LIMIT 1)
        RETURNING *
    )
    INSERT INTO @schema@.progress
    SELECT follower, step + 1, coalesce(_position, position), coalesce(_claimed, claimed),
           clock_timestamp() + make_interval(secs => ttl)
    FROM previous;
END $$;

-- Returns no row while another owner's lease is live.
CREATE FUNCTION @schema@.acquire(_follower text, _owner text, ttl float8)
RETURNS TABLE (new_epoch bigint, resume_after bigint, reclaimed bigint)
LANGUAGE plpgsql @by_index@ SET lock_timeout = '5s' AS $$
DECLARE
    standing @schema@.standings;
    locked   boolean;
BEGIN
    -- Looks before it locks, so that standing by writes nothing, and looks again after.
    FOREACH locked IN ARRAY ARRAY[false, true] LOOP
        IF locked THEN
            PERFORM FROM @schema@.followers WHERE name = _follower FOR NO KEY UPDATE;
        END IF;
        SELECT * INTO standing FROM @schema@.standings WHERE name = _follower;
        IF NOT FOUND THEN
            RAISE 'the follower "%" is not registered', _follower
            USING HINT = 'Restart the process, which registers it again.';
        ELSIF standing.lease_until > clock_timestamp() AND standing.owner <> _owner THEN
            RETURN;
        END IF;
    END LOOP;
    -- An epoch lost in a crash would be given out twice.
    PERFORM set_config('synchronous_commit', 'on', true);
    -- So would one lost in a failover, if it were only counted.
    UPDATE @schema@.followers
    SET epoch = greatest(epoch + 1, (extract(epoch FROM clock_timestamp()) * 1000000)::bigint),
        owner = _owner, server_start = pg_postmaster_start_time()
    WHERE name = _follower RETURNING epoch INTO new_epoch;
    PERFORM @schema@.advance(_follower, new_epoch, ttl, NULL,
                             CASE WHEN standing.kind <> 'projection' THEN standing.position END);
    resume_after := standing.position;
    reclaimed := standing.claimed - standing.position;
    RETURN NEXT;
END $$;

CREATE FUNCTION @schema@.release(_follower text, _epoch bigint) RETURNS void
LANGUAGE plpgsql @by_index@ AS $$
BEGIN
    -- The new epoch refuses any write that is still on its way.
    UPDATE @schema@.followers SET epoch = epoch + 1, server_start = pg_postmaster_start_time()
    WHERE name = _follower AND epoch = _epoch;
    IF FOUND THEN
        PERFORM @schema@.advance(_follower, _epoch + 1, 0, NULL, NULL);
    END IF;
END $$;

-- Retires a relay, 'group#<name>' or 'projection#<name>' that no longer runs, so that retention stops
-- waiting for it. What it has not published or applied, it never will. Returns whether there was one.
CREATE FUNCTION @schema@.forget(relay text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM @schema@.followers WHERE name = relay FOR UPDATE;
    IF (SELECT lease_until > clock_timestamp() FROM @schema@.standings WHERE name = relay) THEN
        RAISE '"%" is running', relay USING HINT = 'Stop all its replicas first.';
    END IF;
    DELETE FROM @schema@.held WHERE follower = relay;
    DELETE FROM @schema@.held_counts WHERE follower = relay;
    DELETE FROM @schema@.waiting_topics WHERE follower = relay;
    DELETE FROM @schema@.outcomes WHERE follower = relay;
    DELETE FROM @schema@.projections WHERE 'projection#' || name = relay;
    DELETE FROM @schema@.skipped WHERE 'projection#' || projection = relay;
    DELETE FROM @schema@.inlined WHERE 'projection#' || projection = relay;
    DELETE FROM @schema@.progress WHERE follower = relay;
    DELETE FROM @schema@.followers WHERE name = relay;
    RETURN FOUND;
END $$;

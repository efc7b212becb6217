-- Makes the entry that follows a turn due. Returns false if the key's line ends there.
CREATE FUNCTION @schema@.call_next(_follower text, _key text, _turn bigint) RETURNS boolean
LANGUAGE plpgsql @by_index@ AS $$
DECLARE
    behind bigint := (SELECT position FROM @schema@.held
                      WHERE follower = _follower AND key = _key AND turn > _turn ORDER BY turn LIMIT 1);
BEGIN
    UPDATE @schema@.held SET due_at = clock_timestamp()
    WHERE position = behind AND follower = _follower AND due_at IS NULL AND NOT dead;
    RETURN behind IS NOT NULL;
END $$;

-- Removes entries from the front of their lines, makes the next in each line due, and returns the
-- keys whose lines are now empty.
CREATE FUNCTION @schema@.release_held(_follower text, positions bigint[]) RETURNS SETOF text
LANGUAGE plpgsql @by_index@ AS $$
DECLARE
    line record;
BEGIN
    FOR line IN
        WITH gone AS (
            DELETE FROM @schema@.held WHERE position = ANY (positions) AND follower = _follower
            RETURNING key, turn
        )
        SELECT key, max(turn) AS turn FROM gone WHERE key IS NOT NULL GROUP BY key
    LOOP
        IF NOT @schema@.call_next(_follower, line.key, line.turn) THEN
            RETURN NEXT line.key;
        END IF;
    END LOOP;
END $$;

-- Puts entries at the end of their keys' lines. `holds` has the position and id of each, in order.
CREATE FUNCTION @schema@.hold(_follower text, holds jsonb) RETURNS void LANGUAGE plpgsql @by_index@ AS $$
BEGIN
    INSERT INTO @schema@.held (position, seq, follower, key, due_at)
    SELECT h.position, e.seq, _follower, e.key,
           CASE WHEN e.key IS NULL THEN clock_timestamp()
                WHEN row_number() OVER (PARTITION BY e.key ORDER BY h.n) > 1 THEN NULL
                -- From the back of the line, where no removed rows lie in the way.
                WHEN (SELECT turn FROM @schema@.held WHERE follower = _follower AND key = e.key
                      ORDER BY turn DESC LIMIT 1) IS NULL THEN clock_timestamp() END
    FROM ROWS FROM (jsonb_to_recordset(holds) AS (position bigint, id text))
             WITH ORDINALITY AS h(position, id, n),
         LATERAL (SELECT seq, key FROM @schema@.entries WHERE id = h.id OFFSET 0) e
    ORDER BY h.n
    ON CONFLICT DO NOTHING;
END $$;

-- One write of a relay's progress. `changes` holds the lists that are not empty. Returns the keys
-- that have no held entries any more.
CREATE FUNCTION @schema@.save(
    _follower text, _epoch bigint, ttl float8, _position bigint, _claimed bigint, changes jsonb
) RETURNS SETOF text LANGUAGE plpgsql @by_index@ AS $$
DECLARE
    failure record;
    line    record;
BEGIN
    PERFORM @schema@.advance(_follower, _epoch, ttl, _position, _claimed);
    IF changes = '{}' THEN
        RETURN;
    END IF;

    IF changes ? 'holds' THEN
        PERFORM @schema@.hold(_follower, changes -> 'holds');
    END IF;

    FOR failure IN SELECT * FROM jsonb_to_recordset(changes -> 'failures') AS (
        position bigint, attempts integer, retry_in float8, error text, reason text, cause text,
        leaves_line boolean
    ) LOOP
        UPDATE @schema@.held
        SET attempts = failure.attempts, last_error = failure.error, reason = failure.reason, cause = failure.cause,
            dead = failure.retry_in IS NULL, failed_at = clock_timestamp(),
            due_at = clock_timestamp() + make_interval(secs => failure.retry_in)
        WHERE position = failure.position AND follower = _follower
        RETURNING key, turn INTO line;
        IF failure.leaves_line AND line.key IS NOT NULL THEN
            UPDATE @schema@.held SET key = NULL WHERE position = failure.position AND follower = _follower;
            IF NOT @schema@.call_next(_follower, line.key, line.turn) THEN
                RETURN NEXT line.key;
            END IF;
        END IF;
    END LOOP;

    RETURN QUERY SELECT * FROM @schema@.release_held(
        _follower, ARRAY(SELECT jsonb_array_elements(changes -> 'releases')::bigint));

    INSERT INTO @schema@.outcomes (follower, outcome, positions)
    SELECT _follower, outcome, range_agg(int8range(position, position, '[]'))
    FROM jsonb_to_recordset(changes -> 'outcomes') AS (position bigint, outcome text)
    GROUP BY outcome;

    INSERT INTO @schema@.waiting_topics AS w (follower, topic, position, reason)
    SELECT _follower, * FROM jsonb_to_recordset(changes -> 'waiting_topics')
                             AS (topic text, position bigint, reason text)
    ON CONFLICT (follower, topic) DO UPDATE
    SET position = excluded.position, reason = excluded.reason,
        counted = CASE w.position WHEN excluded.position THEN w.counted ELSE 0 END,
        counted_through = CASE w.position WHEN excluded.position THEN w.counted_through ELSE 0 END;

    DELETE FROM @schema@.waiting_topics
    WHERE follower = _follower
      AND topic = ANY (ARRAY(SELECT jsonb_array_elements_text(changes -> 'recovered_topics')));
END $$;

-- The held entries that are due, each followed by some of its line, then a row with the next cursor
-- and the seconds until more are due. A cursor is {revision, due time in microseconds, position}:
-- starting from it passes none of the removed rows that an old snapshot keeps in the index.
CREATE FUNCTION @schema@.due(
    _follower text, since bigint[], skip bigint[], entries bigint, bytes bigint
) RETURNS TABLE (
    at_position bigint, at_seq bigint, spent integer, is_in_line boolean, next_cursor bigint[], next_in float8
) LANGUAGE plpgsql STABLE @by_index@ AS $$
DECLARE
    moment    timestamptz := clock_timestamp();
    _revision bigint := (SELECT revision FROM @schema@.followers WHERE name = _follower);
    after_due timestamptz := timestamptz 'epoch' + since[2] * interval '1 microsecond';
    after_position bigint := since[3];
    firsts    @schema@.held[];
    first     @schema@.held;
    size      integer;
BEGIN
    -- A person's change, or a clock that was set back, can put a row behind the cursor.
    IF since[1] <> _revision OR after_due > moment THEN
        after_due := 'epoch';
    END IF;
    firsts := ARRAY(
        SELECT h FROM @schema@.held h
        WHERE follower = _follower AND (due_at, position) > (after_due, after_position)
          AND due_at <= moment AND position <> ALL (skip)
        ORDER BY due_at, position LIMIT entries);

    FOREACH first IN ARRAY firsts LOOP
        is_in_line := first.key IS NOT NULL;
        FOR at_position, at_seq, spent, size IN
            SELECT h.position, h.seq, h.attempts,
                   (SELECT @schema@.size_of(payload, metadata) FROM @schema@.entries WHERE seq = h.seq)
            FROM (SELECT first.position, first.seq, first.attempts
                  UNION ALL
                  (SELECT position, seq, attempts FROM @schema@.held
                   WHERE follower = _follower AND key = first.key AND turn > first.turn
                   ORDER BY turn LIMIT least(entries / cardinality(firsts), 250) - 1)) h
        LOOP
            RETURN NEXT;
            bytes := bytes - coalesce(size, 0);
            EXIT WHEN bytes <= 0;
        END LOOP;
        after_due := first.due_at;
        after_position := first.position;
        EXIT WHEN bytes <= 0;
    END LOOP;
    IF bytes > 0 AND cardinality(firsts) < entries THEN
        after_due := moment;
        after_position := 9223372036854775807;
    END IF;

    at_position := NULL;
    at_seq := NULL;
    next_cursor := ARRAY[_revision, (extract(epoch FROM after_due) * 1000000)::bigint, after_position];
    SELECT greatest(0, extract(epoch FROM due_at - moment)) INTO next_in FROM @schema@.held
    WHERE follower = _follower AND due_at IS NOT NULL
      AND (due_at, position) > (after_due, after_position)
    ORDER BY due_at, position LIMIT 1;
    RETURN NEXT;
END $$;

-- Locks the relay for a person's change to a dead entry, and returns the entry's position. The
-- relay stands still until that transaction ends.
CREATE FUNCTION @schema@.lock_dead(_id text, _relay text) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    _position bigint := (SELECT @schema@.position_of(seq) FROM @schema@.entries WHERE id = _id);
BEGIN
    UPDATE @schema@.followers SET revision = revision + 1 WHERE name = _relay
      AND EXISTS (SELECT FROM @schema@.held WHERE position = _position AND follower = _relay AND dead);
    -- Someone else may have decided while this waited for the lock.
    RETURN (SELECT position FROM @schema@.held WHERE position = _position AND follower = _relay AND dead);
END $$;

-- Gives a dead entry fresh attempts. Returns whether it was dead.
CREATE FUNCTION @schema@.retry(id text, relay text DEFAULT 'default') RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    _position bigint := @schema@.lock_dead(id, relay);
BEGIN
    UPDATE @schema@.held SET dead = false, cause = NULL, attempts = 0, due_at = clock_timestamp()
    WHERE position = _position AND follower = relay;
    RETURN FOUND;
END $$;

-- Gives a dead entry up, which lets its key go on. Returns whether it was dead.
CREATE FUNCTION @schema@.discard(id text, relay text DEFAULT 'default') RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    _position bigint := @schema@.lock_dead(id, relay);
BEGIN
    IF _position IS NOT NULL THEN
        PERFORM @schema@.release_held(relay, ARRAY[_position]);
        INSERT INTO @schema@.outcomes (follower, outcome, positions)
        VALUES (relay, 'discarded', multirange(int8range(_position, _position, '[]')));
    END IF;
    RETURN _position IS NOT NULL;
END $$;

-- One step of retention, over at most about 5,000 positions after `after`. `retention` is in seconds.
CREATE FUNCTION @schema@.prune(
    is_group boolean, retention float8, after bigint, OUT removed bigint, OUT continue_after bigint
) LANGUAGE plpgsql @by_index@ AS $$
DECLARE
    slowest bigint;
    through bigint := after;
    next    record;
    covered bigint := 0;
    passed  integer := 0;
    kept    text[];
    keeping integer;
    touched bigint[];
BEGIN
    PERFORM @schema@.lock_retention();
    IF is_group AND EXISTS (SELECT FROM @schema@.followers WHERE kind = 'relay') THEN
        removed := 0;
        RETURN;
    END IF;
    kept := ARRAY(SELECT DISTINCT jsonb_array_elements_text(state -> 'event_types') FROM @schema@.projections
                  WHERE state -> 'keeps_history' = 'true' OR state ? 'rebuild' ORDER BY 1);
    keeping := hashtext(kept::text);
    -- One statement, so that a topic which begins to wait is seen with the position that passes it.
    SELECT least((SELECT min(position) FROM @schema@.standings),
                 (SELECT min(position) FROM @schema@.waiting_topics)) INTO slowest;
    FOR next IN SELECT * FROM @schema@.cuts
                WHERE last_position > after AND last_position <= slowest ORDER BY last_position LOOP
        EXIT WHEN next.cut_at > clock_timestamp() - make_interval(secs => retention);
        -- A cut that holds only what projections keep needs no second look.
        IF next.kept_for = keeping AND covered = 0 THEN
            after := next.last_position;
            passed := passed + 1;
        ELSE
            covered := covered + greatest(next.remaining, 5);
        END IF;
        through := next.last_position;
        IF covered >= 5000 OR passed >= 20000 THEN
            continue_after := through;
            EXIT;
        END IF;
    END LOOP;

    WITH due AS MATERIALIZED (
        SELECT s.seq, s.position, s.event_type FROM @schema@.stretch(after, through) s
        WHERE s.event_type <> ALL (kept)
          AND NOT EXISTS (SELECT FROM @schema@.held h WHERE h.position = s.position OFFSET 0)
    ), gone AS (
        DELETE FROM @schema@.entries WHERE seq = ANY (ARRAY(SELECT seq FROM due))
    ), recorded AS (
        INSERT INTO @schema@.pruned AS p
        SELECT event_type, max(position), count(*) FROM due GROUP BY event_type
        ON CONFLICT (event_type) DO UPDATE
        SET through = greatest(p.through, excluded.through), entries = p.entries + excluded.entries
    )
    SELECT count(*), array_agg(DISTINCT seq / 1000 * 1000) INTO removed, touched FROM due;
    DELETE FROM @schema@.blocks WHERE first_seq = ANY (touched)
      AND NOT EXISTS (SELECT FROM @schema@.entries WHERE seq >= first_seq AND seq < first_seq + 1000 OFFSET 0);

    -- A cut goes only after its last entry, and the head never does.
    FOR next IN
        SELECT c.last_position, c.remaining, c.kept_for, rest.*
        FROM @schema@.cuts c,
             LATERAL (SELECT count(*) AS left_over,
                             CASE WHEN bool_and(e.event_type = ANY (kept)) THEN keeping END AS now_kept_for
                      FROM unnest(c.seqs) run,
                           LATERAL (SELECT event_type FROM @schema@.entries
                                    WHERE seq >= lower(run) AND seq < upper(run) OFFSET 0) e) rest
        WHERE c.last_position >= after AND c.last_position <= through
    LOOP
        IF next.left_over = 0 AND next.last_position < (SELECT last_position FROM @schema@.head) THEN
            DELETE FROM @schema@.cuts WHERE last_position = next.last_position;
        ELSIF (next.left_over, next.now_kept_for) IS DISTINCT FROM (next.remaining, next.kept_for) THEN
            UPDATE @schema@.cuts SET remaining = next.left_over, kept_for = next.now_kept_for
            WHERE last_position = next.last_position;
        END IF;
    END LOOP;

    DELETE FROM @schema@.outcomes o
    WHERE o.positions && int8range(after, through, '(]') AND upper(o.positions) <= through + 1
      AND NOT EXISTS (SELECT FROM @schema@.stretch(lower(o.positions) - 1, upper(o.positions) - 1) s
                      WHERE o.positions @> s.position OFFSET 0);
END $$;

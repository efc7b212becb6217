-- One step of choosing what a replay sends: entries that `follower`, or else some relay, is done with,
-- and was meant to deliver. With `hold`, they are also given to `follower` again.
CREATE FUNCTION @schema@.op_replay(args jsonb) RETURNS json LANGUAGE plpgsql @by_index@ AS $$
DECLARE
    _follower text := args ->> 'follower';
    low     bigint := coalesce((args ->> 'from')::bigint, 0);
    high    bigint := coalesce((args ->> 'to')::bigint, 9223372036854775807);
    _topics text[] := (SELECT array_agg(topic) FROM jsonb_array_elements_text(nullif(args -> 'topics', 'null')) topic);
    _pattern text := @schema@.wildcards(_topics);
    top     bigint := @schema@.highest_seq_through(high);
    step    record := @schema@.scan(@schema@.filter_of(args -> 'filter'),
                                    coalesce((args ->> 'cursor')::bigint, @schema@.lowest_seq_after(low - 1) - 1));
    chosen  record;
BEGIN
    IF args -> 'hold' = 'true' THEN
        -- Or pruning could take an entry as it is held.
        PERFORM @schema@.lock_retention();
        UPDATE @schema@.followers SET revision = revision + 1 WHERE name = _follower;
    END IF;
    SELECT coalesce(array_agg(e.seq ORDER BY e.seq), '{}') AS seqs,
           coalesce(array_agg(octet_length(e.payload) ORDER BY e.seq), '{}') AS sizes,
           jsonb_agg(jsonb_build_object('position', p.position, 'id', e.id) ORDER BY e.seq) AS holds,
           count(*) FILTER (WHERE @schema@.age_of(e.created_at) > (args ->> 'remembered_seconds')::float8) AS forgotten
    INTO chosen
    FROM @schema@.entries e, LATERAL (SELECT @schema@.position_of(e.seq) AS position OFFSET 0) p
    WHERE e.seq = ANY (step.seqs) AND p.position BETWEEN low AND high AND @schema@.takes(_topics, _pattern, e.topic)
      -- A relay that began later says nothing about an entry that another one has kept back.
      AND (SELECT bool_or(s.outcome IN ('confirmed', 'dropped')) OR bool_and(s.outcome IS NOT DISTINCT FROM 'skipped')
           FROM @schema@.relays r, @schema@.state_of(r, p.position, e.topic) s
           WHERE coalesce(r.name = _follower, r.topics IS NULL AND NOT e.ingested));
    IF args -> 'hold' = 'true' THEN
        PERFORM @schema@.hold(_follower, chosen.holds);
    END IF;
    RETURN json_build_object('seqs', chosen.seqs, 'sizes', chosen.sizes, 'forgotten', chosen.forgotten,
                             'next', CASE WHEN step.next < top THEN step.next END);
END $$;

-- What pruning would look at. Held entries, and the types that projections keep, would stay.
CREATE FUNCTION @schema@.op_prunable(args jsonb) RETURNS json LANGUAGE sql STABLE AS $$
    WITH slowest AS (
        SELECT name, position FROM @schema@.standings
        UNION ALL
        SELECT follower, position FROM @schema@.waiting_topics
        ORDER BY position, name LIMIT 1
    ), old AS (
        SELECT coalesce(sum(remaining) FILTER (WHERE last_position <= (SELECT position FROM slowest)), 0) AS free,
               coalesce(sum(remaining), 0) AS entries
        FROM @schema@.cuts WHERE cut_at <= statement_timestamp() - make_interval(secs => (args ->> 'seconds')::float8)
    )
    SELECT json_build_object('entries', free, 'held_back', entries - free,
                             'held_back_by', (SELECT name FROM slowest WHERE entries > free))
    FROM old
$$;

CREATE FUNCTION @schema@.op_forget(args jsonb) RETURNS json LANGUAGE sql AS $$
    SELECT to_json(@schema@.forget(args ->> 'follower'))
$$;

-- Deletes entries, with all that refers to them, and lets whatever waited behind them go on.
CREATE FUNCTION @schema@.erase(seqs bigint[], _by text) RETURNS void LANGUAGE plpgsql @by_index@ AS $$
DECLARE
    positions bigint[];
    ids       text[];
    line      record;
BEGIN
    -- No cut and no save runs meanwhile, so neither refers to an entry as it goes.
    PERFORM @schema@.lock_retention();
    PERFORM pg_advisory_xact_lock('@schema@.cuts'::regclass::integer, 0);
    UPDATE @schema@.followers SET revision = revision + 1 WHERE kind <> 'projection';

    WITH gone AS (DELETE FROM @schema@.entries WHERE seq = ANY (seqs) RETURNING id, @schema@.position_of(seq))
    SELECT array_agg(id), array_remove(array_agg(position_of), NULL) INTO ids, positions FROM gone;
    INSERT INTO @schema@.erasures (erased_by, entries, positioned, positions)
    SELECT _by, cardinality(ids), count(*), coalesce(range_agg(int8range(one, one, '[]')), '{}')
    FROM unnest(positions) one HAVING ids IS NOT NULL;
    UPDATE @schema@.cuts c SET remaining = remaining - lost.entries
    FROM (SELECT (SELECT min(last_position) FROM @schema@.cuts WHERE last_position >= one) AS last, count(*) AS entries
          FROM unnest(positions) one GROUP BY 1) lost
    WHERE c.last_position = lost.last;

    FOR line IN WITH gone AS (DELETE FROM @schema@.held WHERE position = ANY (positions) RETURNING follower, key)
                SELECT DISTINCT * FROM gone WHERE key IS NOT NULL LOOP
        PERFORM @schema@.call_next(line.follower, line.key, 0);
    END LOOP;
    UPDATE @schema@.waiting_topics SET counted = 0, counted_through = 0;
    DELETE FROM @schema@.inlined WHERE id = ANY (ids);
    DELETE FROM @schema@.skipped WHERE position = ANY (positions);
    -- A projection that is stuck on one loses its lease, and with it the copy that it has read.
    PERFORM @schema@.replace_projection(name, revision, cleared, true)
    FROM @schema@.projections,
         LATERAL (SELECT CASE WHEN state -> 'fault' ->> 'id' = ANY (ids) THEN state - 'fault' ELSE state END AS live) l,
         LATERAL (SELECT CASE WHEN live -> 'rebuild' -> 'fault' ->> 'id' = ANY (ids)
                              THEN live #- '{rebuild,fault}' ELSE live END AS cleared) r
    WHERE cleared <> state;
END $$;

-- One step of an erasure, or with `dry_run` of counting it. An entry that the subject only acted in is
-- someone else's, so it stays, without its actor and session.
CREATE FUNCTION @schema@.op_erase(args jsonb) RETURNS json LANGUAGE plpgsql @by_index@ AS $$
DECLARE
    f      @schema@.filter := @schema@.filter_of(args -> 'filter');
    relays @schema@.relays[] := ARRAY(SELECT r FROM @schema@.relays r);
    step   record := @schema@.scan(f, coalesce((args ->> 'cursor')::bigint, -1));
    own    bigint[] := ARRAY(SELECT seq FROM @schema@.entries WHERE seq = ANY (step.seqs)
                               AND (f.subject IS NULL OR principal ->> 'subjectId' = f.subject));
    answer json;
BEGIN
    SELECT json_build_object(
        'next', step.next, 'anonymised', cardinality(step.seqs) - cardinality(own),
        'undelivered', coalesce(sum(undelivered), 0), 'event_types', coalesce(json_object_agg(event_type, entries), '{}'))
    INTO answer
    FROM (SELECT event_type, count(*) AS entries,
                 count(*) FILTER (WHERE (@schema@.worst_state(relays, seq, topic)).state <> 'published') AS undelivered
          FROM @schema@.entries WHERE seq = ANY (own) GROUP BY event_type) types;
    IF args -> 'dry_run' = 'false' AND step.seqs <> '{}' THEN
        PERFORM @schema@.erase(own, args ->> 'by');
        UPDATE @schema@.entries SET principal = principal::jsonb - 'actorId' - 'sessionId' WHERE seq = ANY (step.seqs);
        PERFORM @schema@.index_block(first_seq) FROM @schema@.blocks WHERE first_seq = step.seqs[1] / 1000 * 1000;
    END IF;
    RETURN answer;
END $$;

-- The same for entries that are not due, all at once. It comes first, since one may join the journal.
CREATE FUNCTION @schema@.op_erase_scheduled(args jsonb) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    f      @schema@.filter := @schema@.filter_of(args -> 'filter');
    ids    text[];
    own    text[];
    answer json;
BEGIN
    SELECT coalesce(array_agg(id), '{}'),
           coalesce(array_agg(id) FILTER (WHERE f.subject IS NULL OR principal ->> 'subjectId' = f.subject), '{}')
    INTO ids, own FROM @schema@.scheduled WHERE @schema@.fits(f, topic, key, principal, created_at);
    SELECT json_build_object('anonymised', cardinality(ids) - cardinality(own), 'undelivered', cardinality(own),
                             'event_types', coalesce(json_object_agg(event_type, entries), '{}'))
    INTO answer
    FROM (SELECT event_type, count(*) AS entries FROM @schema@.scheduled WHERE id = ANY (own) GROUP BY event_type) types;
    IF args -> 'dry_run' = 'false' THEN
        DELETE FROM @schema@.scheduled WHERE id = ANY (own);
        UPDATE @schema@.scheduled SET principal = principal::jsonb - 'actorId' - 'sessionId' WHERE id = ANY (ids);
        INSERT INTO @schema@.erasures (erased_by, entries) SELECT args ->> 'by', cardinality(own) WHERE own <> '{}';
        DELETE FROM @schema@.notes WHERE f.topic IS NULL AND f.pattern IS NULL AND substr(key, strpos(key, '@') + 1) = f.key;
    END IF;
    RETURN answer;
END $$;

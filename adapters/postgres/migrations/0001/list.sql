-- Each `op_` function is one call of the library's `Operator`: it takes a JSON object, and returns JSON.

-- Whose view of the entries an operator gets: the one that is named, or else the relays', or else the groups'.
CREATE FUNCTION @schema@.viewpoints(_name text) RETURNS @schema@.relays[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    chosen @schema@.relays[] := ARRAY(
        SELECT r FROM @schema@.relays r
        WHERE coalesce(name IN (_name, 'group#' || _name),
                       topics IS NULL OR NOT EXISTS (SELECT FROM @schema@.followers WHERE kind = 'relay'))
        ORDER BY name);
BEGIN
    IF chosen = '{}' THEN
        RAISE 'no relay, and no group that follows the journal, is named "%"', _name USING ERRCODE = 'SO004',
        HINT = (SELECT 'There are: ' || string_agg(name, ', ') FROM @schema@.relays);
    END IF;
    RETURN chosen;
END $$;

-- Where an entry stands with the one of the relays that has got least far with it.
CREATE FUNCTION @schema@.worst_state(
    relays @schema@.relays[], _seq bigint, _topic text,
    OUT at_position bigint, OUT state text, OUT attempts integer, OUT last_error text
) LANGUAGE plpgsql STABLE AS $$
BEGIN
    at_position := @schema@.position_of(_seq);
    SELECT s.state, s.attempts, s.last_error INTO state, attempts, last_error
    FROM unnest(relays) r, @schema@.state_of(r, at_position, _topic) s
    WHERE @schema@.takes(r.topics, r.pattern, _topic)
    ORDER BY array_position('{dead,pending,claiming}', s.state) LIMIT 1;
    IF NOT FOUND THEN
        state := 'published';
        attempts := 0;
    END IF;
END $$;

-- The newest entries below a seq that fit and are in a state. It gives up after `patience`, and `next`
-- says where to go on.
CREATE FUNCTION @schema@.newest(
    f @schema@.filter, relays @schema@.relays[], wanted text, before bigint, most integer, patience interval,
    OUT seqs bigint[], OUT next bigint
) LANGUAGE plpgsql STABLE @by_index@ AS $$
DECLARE
    deadline timestamptz := clock_timestamp() + patience;
    names    text[] := ARRAY(SELECT name FROM unnest(relays));
    fitting  int8multirange := @schema@.candidates(f, NULL);
    -- Where the state can be found, apart from held entries.
    anywhere int8multirange := '{}';
    by_topic int8multirange := '{}';
    topics   text[];
    is_dead  boolean := CASE wanted WHEN 'dead' THEN true WHEN 'pending' THEN false END;
    held     bigint[];
    top      bigint;
    bottom   bigint;
BEGIN
    IF wanted IS NULL THEN
        anywhere := '{[0,)}';
    ELSIF wanted <> 'dead' THEN
        SELECT range_agg(int8range(low, CASE WHEN high IS NOT NULL THEN greatest(low, high + 1) END)) INTO anywhere
        FROM unnest(relays) r,
             coalesce(CASE WHEN wanted <> 'published' THEN @schema@.lowest_seq_after(r.position) END, 0) low,
             LATERAL (SELECT CASE WHEN wanted <> 'pending' THEN @schema@.highest_seq_through(r.claimed) END AS high) h;
    END IF;
    IF wanted = 'pending' THEN
        SELECT array_agg(topic), min(@schema@.lowest_seq_after(position)) INTO topics, bottom
        FROM @schema@.waiting_topics WHERE follower = ANY (names);
        IF topics IS NOT NULL THEN
            by_topic := @schema@.candidates(f, topics) * multirange(int8range(bottom, NULL));
        END IF;
    END IF;

    seqs := '{}';
    next := before;
    LOOP
        top := upper(fitting * multirange(int8range(NULL, next))) - 1;
        top := greatest(upper((anywhere + by_topic) * multirange(int8range(NULL, coalesce(top + 1, 0)))) - 1,
                        (SELECT max((SELECT seq FROM @schema@.held WHERE follower = name AND dead = is_dead
                                       AND seq > 0 AND seq <= top ORDER BY seq DESC LIMIT 1))
                         FROM unnest(names) name WHERE is_dead IS NOT NULL));
        top := (SELECT max(seq) FROM @schema@.entries WHERE seq <= top);
        bottom := top / 1000 * 1000;
        next := bottom;
        EXIT WHEN top IS NULL;
        IF fitting @> top THEN
            held := ARRAY(SELECT h.seq FROM unnest(names) name, LATERAL (
                              SELECT seq FROM @schema@.held WHERE follower = name AND dead = is_dead
                                AND seq > 0 AND seq BETWEEN bottom AND top OFFSET 0) h
                          WHERE is_dead IS NOT NULL);
            seqs := seqs || ARRAY(
                SELECT seq FROM (SELECT seq, topic FROM @schema@.entries
                                 WHERE seq BETWEEN bottom AND top
                                   AND (anywhere @> seq OR topic = ANY (topics) OR seq = ANY (held))
                                   AND @schema@.fits(f, topic, key, principal, created_at)
                                 ORDER BY seq DESC OFFSET 0) e
                WHERE wanted IS NULL OR (@schema@.worst_state(relays, seq, topic)).state = wanted
                LIMIT most - cardinality(seqs));
        END IF;
        IF cardinality(seqs) >= most THEN
            next := seqs[most];
            EXIT;
        END IF;
        EXIT WHEN clock_timestamp() > deadline;
    END LOOP;
END $$;

CREATE FUNCTION @schema@.summaries(relays @schema@.relays[], seqs bigint[]) RETURNS json
LANGUAGE plpgsql STABLE @by_index@ AS $$
BEGIN
    RETURN (
        SELECT coalesce(json_agg(summary ORDER BY n), '[]')
        FROM unnest(seqs) WITH ORDINALITY AS chosen(seq, n),
             LATERAL (SELECT e.id, s.at_position AS position, s.state, e.topic, e.event_type, e.key,
                             e.principal ->> 'tenantId' AS tenant, e.created_at, s.attempts, s.last_error
                      FROM @schema@.entries e, @schema@.worst_state(relays, e.seq, e.topic) s
                      WHERE e.seq = chosen.seq OFFSET 0) summary);
END $$;

CREATE FUNCTION @schema@.op_list(args jsonb) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    relays @schema@.relays[] := @schema@.viewpoints(args ->> 'follower');
    page   record := @schema@.newest(
        @schema@.filter_of(args -> 'filter'), relays, args ->> 'state',
        coalesce((args ->> 'cursor')::bigint, 4611686018427387904), (args ->> 'limit')::integer, '100 ms');
BEGIN
    RETURN json_build_object('entries', @schema@.summaries(relays, page.seqs), 'next', page.next);
END $$;

-- Newest first, like the journal's.
CREATE FUNCTION @schema@.op_list_scheduled(args jsonb) RETURNS json LANGUAGE plpgsql STABLE @by_index@ AS $$
DECLARE
    f      @schema@.filter := @schema@.filter_of(args -> 'filter');
    most   integer := args ->> 'limit';
    before bigint := coalesce((args ->> 'cursor')::bigint, 9223372036854775807);
BEGIN
    RETURN (
        WITH seen AS (
            SELECT turn, id, topic, event_type, key, principal, created_at, last_error, deliver_at
            FROM @schema@.scheduled WHERE turn < before ORDER BY turn DESC LIMIT 50000
        ), page AS (
            SELECT turn, id, 'scheduled' AS state, topic, event_type, key, principal ->> 'tenantId' AS tenant,
                   created_at, 0 AS attempts, last_error, deliver_at
            FROM seen WHERE @schema@.fits(f, topic, key, principal, created_at) LIMIT most
        )
        SELECT json_build_object(
            'entries', coalesce(json_agg(page), '[]'),
            'next', CASE WHEN count(*) = most THEN min(turn) ELSE (SELECT min(turn) FROM seen HAVING count(*) = 50000) END)
        FROM page);
END $$;

-- The entries after a position, in the journal's order. Without a position, it only finds the head.
CREATE FUNCTION @schema@.op_tail(args jsonb) RETURNS json LANGUAGE plpgsql STABLE @by_index@ AS $$
DECLARE
    f       @schema@.filter := @schema@.filter_of(args -> 'filter');
    after   bigint := coalesce((args ->> 'cursor')::bigint, (SELECT last_position FROM @schema@.head));
    through bigint := @schema@.reach(after, 1000, 1 << 30);
BEGIN
    RETURN json_build_object('next', through, 'entries', @schema@.summaries(@schema@.viewpoints(NULL), ARRAY(
        SELECT seq FROM @schema@.stretch(after, through)
        WHERE @schema@.fits(f, topic, key, principal, created_at) ORDER BY position)));
END $$;

-- What lets operators find entries by topic, key, tenant, subject and time. An index on `entries` would
-- slow every writer, so followers fill this later, with a row for each 1,000 seqs.
CREATE TABLE @schema@.blocks (
    first_seq bigint PRIMARY KEY,
    earliest  timestamptz NOT NULL,
    latest    timestamptz NOT NULL,
    terms     integer[] NOT NULL
);
CREATE INDEX blocks_terms ON @schema@.blocks USING gin (terms) WITH (gin_pending_list_limit = 512);

CREATE FUNCTION @schema@.terms_of(topic text, key text, tenant text, subject text, actor text) RETURNS integer[]
LANGUAGE sql IMMUTABLE AS $$
    SELECT array_remove(ARRAY[hashtext('t' || topic), hashtext('k' || key), hashtext('n' || tenant),
                              hashtext('s' || subject), hashtext('s' || actor)], NULL)
$$;

-- Every entry below this seq is in a block.
CREATE VIEW @schema@.indexed AS SELECT coalesce(max(first_seq) + 1000, 0) AS below FROM @schema@.blocks;

-- The lowest seq that an entry after this position can have.
CREATE FUNCTION @schema@.lowest_seq_after(_position bigint) RETURNS bigint LANGUAGE plpgsql STABLE @by_index@ AS $$
DECLARE
    next @schema@.cuts;
BEGIN
    SELECT * INTO next FROM @schema@.cuts WHERE last_position > _position ORDER BY last_position LIMIT 1;
    IF NOT FOUND THEN
        SELECT * INTO next FROM @schema@.head;
        next.seqs := '{}';
    END IF;
    RETURN least(lower(next.seqs), next.high_water + 1, (SELECT min(after) + 1 FROM unnest(next.open_after) after));
END $$;

-- The highest seq that an entry up to this position can have.
CREATE FUNCTION @schema@.highest_seq_through(_position bigint) RETURNS bigint LANGUAGE sql STABLE AS $$
    SELECT coalesce((SELECT high_water FROM @schema@.cuts WHERE last_position >= _position ORDER BY last_position LIMIT 1),
                    (SELECT high_water FROM @schema@.head))
$$;

CREATE FUNCTION @schema@.index_block(first bigint) RETURNS void LANGUAGE plpgsql @by_index@ AS $$
BEGIN
    DELETE FROM @schema@.blocks WHERE first_seq = first;
    WITH e AS MATERIALIZED (
        SELECT created_at, topic, key, principal::jsonb FROM @schema@.entries WHERE seq >= first AND seq < first + 1000
    )
    INSERT INTO @schema@.blocks
    SELECT first, min(created_at), max(created_at), ARRAY(
        SELECT DISTINCT unnest(@schema@.terms_of(
            topic, key, principal ->> 'tenantId', principal ->> 'subjectId', principal ->> 'actorId')) FROM e)
    FROM e HAVING count(*) > 0;
END $$;

-- One step of the work that only operators' questions need. Returns whether there may be more.
CREATE FUNCTION @schema@.keep_up() RETURNS boolean LANGUAGE plpgsql @by_index@ AS $$
DECLARE
    settled bigint := @schema@.lowest_seq_after(9223372036854775807);
    first   bigint;
BEGIN
    PERFORM @schema@.lock_retention();
    FOR step IN 1 .. 20 LOOP
        first := (SELECT min(seq) / 1000 * 1000 FROM @schema@.entries WHERE seq >= (TABLE @schema@.indexed));
        IF (first + 1000 <= settled) IS NOT TRUE THEN
            RETURN @schema@.count_waiting_topics();
        END IF;
        PERFORM @schema@.index_block(first);
    END LOOP;
    RETURN true;
END $$;

-- Each field that is not NULL narrows it. `topic` may have wildcards, and `subject` matches an actor too.
CREATE TYPE @schema@.filter AS (
    topic text, key text, tenant text, subject text, since timestamptz, until timestamptz, pattern text
);

CREATE FUNCTION @schema@.filter_of(fields jsonb, OUT f @schema@.filter) LANGUAGE plpgsql STABLE AS $$
BEGIN
    f := jsonb_populate_record(f, fields);
    f.pattern := @schema@.wildcards(ARRAY[f.topic]);
    f.topic := CASE WHEN f.pattern IS NULL THEN f.topic END;
END $$;

CREATE FUNCTION @schema@.fits(f @schema@.filter, topic text, key text, principal json, created_at timestamptz)
RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT (f.topic IS NULL OR topic = f.topic) AND (f.key IS NULL OR key = f.key)
       AND (f.pattern IS NULL OR topic ~ f.pattern)
       AND (f.since IS NULL OR created_at >= f.since) AND (f.until IS NULL OR created_at < f.until)
       AND (f.tenant IS NULL OR principal ->> 'tenantId' = f.tenant)
       AND (f.subject IS NULL OR f.subject IN (principal ->> 'subjectId', principal ->> 'actorId'))
$$;

-- The seqs that may fit, and have one of the topics if any are given.
CREATE FUNCTION @schema@.candidates(f @schema@.filter, topics text[]) RETURNS int8multirange
LANGUAGE plpgsql STABLE SET jit = off SET enable_seqscan = off SET enable_bitmapscan = on
SET plan_cache_mode = force_custom_plan AS $$
DECLARE
    all_of integer[] := @schema@.terms_of(f.topic, f.key, f.tenant, f.subject, NULL);
    one_of integer[] := ARRAY(SELECT unnest(@schema@.terms_of(topic, NULL, NULL, NULL, NULL)) FROM unnest(topics) topic);
BEGIN
    IF all_of || one_of = '{}' AND coalesce(f.since, f.until) IS NULL THEN
        RETURN '{[0,)}';
    END IF;
    RETURN multirange(int8range((TABLE @schema@.indexed), NULL)) + (
        SELECT coalesce(range_agg(int8range(first_seq, first_seq + 1000)), '{}') FROM @schema@.blocks
        WHERE (all_of = '{}' OR terms @> all_of) AND (one_of = '{}' OR terms && one_of)
          AND (f.since IS NULL OR latest >= f.since) AND (f.until IS NULL OR earliest < f.until));
END $$;

-- The next entries after a seq that fit, from one block. `next` is NULL once there are no more.
CREATE FUNCTION @schema@.scan(f @schema@.filter, after bigint, OUT seqs bigint[], OUT next bigint)
LANGUAGE plpgsql STABLE @by_index@ AS $$
DECLARE
    places int8multirange := @schema@.candidates(f, NULL);
    first  bigint;
BEGIN
    next := after;
    FOR step IN 1 .. 200 LOOP
        first := lower(places * multirange(int8range(next + 1, NULL)));
        first := (SELECT min(seq) FROM @schema@.entries WHERE seq >= first);
        next := first / 1000 * 1000 + 999;
        seqs := ARRAY(SELECT seq FROM @schema@.entries WHERE seq BETWEEN first AND next
                        AND @schema@.fits(f, topic, key, principal, created_at) ORDER BY seq);
        EXIT WHEN next IS NULL OR seqs <> '{}';
    END LOOP;
END $$;

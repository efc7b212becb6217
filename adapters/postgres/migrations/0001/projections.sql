-- A projection's checkpoints are its follower's: `position` is the live one, `claimed` a rebuild's.
CREATE TABLE @schema@.projections (
    name     text COLLATE "C" PRIMARY KEY,
    state    jsonb NOT NULL,
    revision bigint NOT NULL DEFAULT 0 -- must rise with each change of the state
);
CREATE UNIQUE INDEX projections_table ON @schema@.projections ((state ->> 'table'));

CREATE TABLE @schema@.skipped (
    projection text COLLATE "C" NOT NULL,
    position   bigint NOT NULL,
    fault      jsonb NOT NULL,
    skipped_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    PRIMARY KEY (projection, position)
);

-- Entries that an inline projection applied, until its coordinator has passed them.
CREATE TABLE @schema@.inlined (
    id         text COLLATE "C" NOT NULL,
    projection text COLLATE "C" NOT NULL,
    version    integer NOT NULL,
    PRIMARY KEY (id, projection)
);

CREATE FUNCTION @schema@.refuse_projection(name text, problem text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE USING MESSAGE = problem, ERRCODE = 'SO003', CONSTRAINT = name;
END $$;

CREATE FUNCTION @schema@.pruned_through(event_types text[]) RETURNS bigint LANGUAGE sql STABLE AS $$
    SELECT coalesce(max(through), 0) FROM @schema@.pruned WHERE event_type = ANY (event_types)
$$;

CREATE FUNCTION @schema@.create_projection(_name text, _state jsonb, after bigint, needs text[])
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM @schema@.lock_retention();
    IF EXISTS (SELECT FROM @schema@.projections WHERE name = _name) THEN
        RETURN;
    ELSIF @schema@.pruned_through(needs) > after THEN
        PERFORM @schema@.refuse_projection(_name, format(
            'needs events that are pruned, up to position %s; call `accept_pruned_history` to do without them',
            @schema@.pruned_through(needs)));
    END IF;
    PERFORM @schema@.refuse_projection(_name, format(
        'shares its table with `%s`; join the two with `together_with`, so they are rebuilt together', name))
    FROM @schema@.projections WHERE state ->> 'table' = _state ->> 'table';

    INSERT INTO @schema@.projections VALUES (_name, _state);
    INSERT INTO @schema@.followers (name, kind, began_after) VALUES ('projection#' || _name, 'projection', after);
    INSERT INTO @schema@.progress VALUES ('projection#' || _name, 0, after, 0, '-infinity');
END $$;

CREATE FUNCTION @schema@.replace_projection(_name text, _revision bigint, _state jsonb, fence boolean)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    -- The state says which events are kept.
    PERFORM @schema@.lock_retention();
    UPDATE @schema@.projections SET state = _state, revision = revision + 1
    WHERE name = _name AND revision = _revision;
    IF NOT FOUND THEN
        RETURN false;
    ELSIF fence THEN
        PERFORM @schema@.release(name, epoch) FROM @schema@.followers
        WHERE name = 'projection#' || _name FOR NO KEY UPDATE;
    END IF;
    RETURN true;
END $$;

-- Asks a running coordinator for a rebuild. Returns false if the name is unknown or one is running.
-- If the rebuild is refused, the reason appears as `last_error` in the projection's state.
CREATE FUNCTION @schema@.request_rebuild(projection text, in_place boolean DEFAULT false, tenant text DEFAULT NULL)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM @schema@.lock_retention();
    UPDATE @schema@.projections
    SET state = state || jsonb_build_object('rebuild', jsonb_build_object(
            'phase', 'stopped', 'strategy', CASE WHEN in_place THEN 'in_place' END, 'tenant', tenant)),
        revision = revision + 1
    WHERE name = projection AND NOT state ? 'rebuild';
    RETURN FOUND;
END $$;

CREATE FUNCTION @schema@.mark_inlined(_name text, _version integer, ids jsonb) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM @schema@.projections WHERE name = _name AND state ->> 'mode' = 'inline') THEN
        PERFORM @schema@.refuse_projection(_name, 'no longer runs inline; deploy this process without it');
    END IF;
    INSERT INTO @schema@.inlined SELECT jsonb_array_elements_text(ids), _name, _version;
END $$;

-- Like read(), for the entries that a projection selects.
CREATE FUNCTION @schema@.replay(
    after bigint, until bigint, entries bigint, bytes bigint, event_types text[], tenant text,
    inline_name text, inline_version integer
) RETURNS SETOF @schema@.positioned LANGUAGE plpgsql STABLE @by_index@ SET work_mem = '32MB' AS $$
DECLARE
    ending @schema@.positioned;
BEGIN
    ending.position := greatest(after, least(until, @schema@.reach(after, entries, bytes)));
    RETURN QUERY
    SELECT * FROM @schema@.stretch(after, ending.position) s
    WHERE s.event_type = ANY (event_types)
      AND (tenant IS NULL OR s.principal ->> 'tenantId' = tenant)
      AND (inline_name IS NULL OR NOT EXISTS (
          SELECT FROM @schema@.inlined i
          WHERE i.id = s.id AND i.projection = inline_name AND i.version = inline_version OFFSET 0));
    RETURN NEXT ending;
END $$;

-- Moves the live or the rebuild checkpoint from where the caller last saw it.
CREATE FUNCTION @schema@.checkpoint(
    _name text, _epoch bigint, ttl float8, is_live boolean, was bigint, becomes bigint
) RETURNS void LANGUAGE plpgsql @by_index@ AS $$
DECLARE
    follower text := 'projection#' || _name;
BEGIN
    IF NOT is_live THEN
        PERFORM @schema@.check_rebuild_writes(_name);
    END IF;
    PERFORM FROM @schema@.followers WHERE name = follower FOR NO KEY UPDATE;
    -- It differs after a commit whose answer was lost.
    IF was <> (SELECT CASE WHEN is_live THEN position ELSE claimed END
               FROM @schema@.standings WHERE name = follower) THEN
        RAISE 'the checkpoint has moved' USING ERRCODE = 'SO001';
    END IF;
    PERFORM @schema@.advance(follower, _epoch, ttl, CASE WHEN is_live THEN becomes END,
                             CASE WHEN NOT is_live THEN becomes END);
    IF is_live AND (SELECT state ->> 'mode' = 'inline' FROM @schema@.projections WHERE name = _name) THEN
        DELETE FROM @schema@.inlined
        WHERE projection = _name AND id = ANY (ARRAY(SELECT id FROM @schema@.stretch(was, becomes)));
    END IF;
END $$;

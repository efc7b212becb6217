CREATE FUNCTION @schema@.op_overview(args jsonb) RETURNS json LANGUAGE plpgsql STABLE @by_index@ AS $$
DECLARE
    uncut record := @schema@.count_uncut();
    head  bigint := (SELECT last_position + uncut.entries FROM @schema@.head);
    names text[] := ARRAY(SELECT name FROM unnest(@schema@.viewpoints(args ->> 'follower')));
BEGIN
    RETURN (
        WITH counts AS MATERIALIZED (
            SELECT r.name, s.* FROM @schema@.relays r, @schema@.status(r.name) s
        ), followers AS (
            SELECT regexp_replace(f.name, '^.*#', '') AS name, f.kind, running, CASE WHEN running THEN split_part(f.owner, '/', 1) END AS owner,
                   f.position, greatest(0, head - f.position) AS behind, f.topics,
                   CASE WHEN f.kind <> 'projection' THEN c.oldest ELSE @schema@.age_of(coalesce(
                       (SELECT s.created_at FROM @schema@.read(f.position, 1, 1) s LIMIT 1), uncut.oldest)) END AS lag_seconds,
                   @schema@.held_count(f.name, 'waiting') AS held, coalesce(c.dead, 0) AS dead
            FROM @schema@.standings f LEFT JOIN counts c USING (name),
                 LATERAL (SELECT f.lease_until > statement_timestamp() AS running) lease
            ORDER BY f.kind = 'projection', f.kind DESC, f.name
        )
        SELECT json_build_object(
            'written', head,
            'outbox', (SELECT json_build_object(
                           'pending', max(pending), 'claiming', max(claiming), 'published', min(published),
                           'dead', sum(dead), 'oldest_pending_seconds', max(oldest),
                           'scheduled', (SELECT count(*) FROM (SELECT FROM @schema@.scheduled ORDER BY turn DESC LIMIT 10000) s))
                       FROM counts WHERE name = ANY (names)),
            'followers', ARRAY(SELECT to_json(followers) FROM followers),
            'waiting_topics', ARRAY(
                SELECT json_build_object('relay', follower, 'topic', topic, 'reason', reason, 'since', since)
                FROM @schema@.waiting_topics ORDER BY follower, topic)));
END $$;

-- The followers alone, which is quicker.
CREATE FUNCTION @schema@.op_followers(args jsonb) RETURNS json LANGUAGE sql STABLE @by_index@ AS $$
    SELECT coalesce(json_agg(json_build_object(
               'name', regexp_replace(name, '^.*#', ''), 'kind', kind, 'topics', topics, 'position', position,
               'running', lease_until > statement_timestamp(),
               'behind', (SELECT greatest(0, last_position - position) FROM @schema@.head),
               'held', @schema@.held_count(name, 'waiting'), 'dead', @schema@.held_count(name, 'dead')) ORDER BY name), '[]')
    FROM @schema@.standings
$$;

CREATE FUNCTION @schema@.op_head(args jsonb) RETURNS json LANGUAGE sql STABLE AS $$
    SELECT to_json(last_position + (@schema@.count_uncut()).entries) FROM @schema@.head
$$;

CREATE FUNCTION @schema@.op_causes(args jsonb) RETURNS json LANGUAGE sql STABLE AS $$
    SELECT coalesce(json_agg(top), '[]')
    FROM (SELECT substr(what, 2) AS cause, entries AS count FROM @schema@.held_counts
          WHERE follower = args ->> 'follower' AND what LIKE '>%'
          ORDER BY entries DESC, what LIMIT (args ->> 'limit')::integer) top
$$;

-- The groups whose inbox has the entry. Each group is one jump in the inbox's index.
CREATE FUNCTION @schema@.handled_by(_id text) RETURNS SETOF text LANGUAGE plpgsql STABLE @by_index@ AS $$
DECLARE
    _group text := '';
BEGIN
    LOOP
        _group := (SELECT split_part(key, '#', 1) FROM @schema@.inbox WHERE key > _group || '$' ORDER BY key LIMIT 1);
        EXIT WHEN _group IS NULL;
        RETURN QUERY SELECT _group FROM @schema@.inbox WHERE key = _group || '#' || _id;
    END LOOP;
END $$;

CREATE FUNCTION @schema@.op_story(args jsonb) RETURNS json LANGUAGE plpgsql STABLE @by_index@ AS $$
DECLARE
    _id text := args ->> 'id';
    e   record;
BEGIN
    SELECT * INTO e FROM (
        SELECT id, @schema@.position_of(seq) AS position, event_type, version, topic, key, aggregate_type, metadata,
               principal, observability, occurred_at, created_at, NULL::timestamptz AS deliver_at, ingested,
               content_type, translate(encode(payload, 'base64'), E'\n', '') AS payload
        FROM @schema@.entries WHERE id = _id
        UNION ALL
        SELECT id, NULL, event_type, version, topic, key, aggregate_type, metadata, principal, observability,
               occurred_at, created_at, deliver_at, false, content_type, translate(encode(payload, 'base64'), E'\n', '')
        FROM @schema@.scheduled WHERE id = _id) anywhere;
    IF NOT FOUND THEN
        RETURN 'null';
    END IF;
    e.metadata := coalesce(e.metadata, '{}');
    e.principal := coalesce(e.principal, '{}');
    e.observability := coalesce(e.observability, '{}');
    RETURN json_build_object(
        'entry', e,
        'handled_by', ARRAY(SELECT @schema@.handled_by(_id)),
        'deliveries', ARRAY(
            SELECT to_json(delivery) FROM @schema@.relays r, @schema@.state_of(r, e.position, e.topic) s,
            LATERAL (SELECT regexp_replace(r.name, '^.*#', '') AS name,
                            CASE WHEN r.topics IS NULL THEN 'relay' ELSE 'group' END AS kind, s.*,
                            CASE WHEN s.state = 'pending' THEN @schema@.obstacle(r, e.position, e.topic, e.deliver_at)
                            END AS waits_for) delivery
            WHERE @schema@.takes(r.topics, r.pattern, e.topic) ORDER BY r.topics IS NOT NULL, r.name),
        'projections', ARRAY(
            SELECT json_build_object('name', p.name, 'error', coalesce(skip.fault, stuck.fault) ->> 'error', 'progress', CASE
                WHEN skip.fault IS NOT NULL THEN 'skipped'
                WHEN stuck.fault IS NOT NULL THEN 'stuck'
                WHEN e.position <= f.began_after THEN 'before_its_start'
                WHEN EXISTS (SELECT FROM @schema@.inlined i WHERE i.id = _id AND i.projection = p.name) THEN 'applied'
                WHEN p.state ->> 'needs_rebuild' IS NOT NULL THEN 'needs_rebuild'
                WHEN e.position <= CASE WHEN p.state -> 'rebuild' ->> 'strategy' = 'in_place'
                                         AND p.state -> 'rebuild' ->> 'phase' IN ('replay', 'catchup')
                                        THEN f.claimed ELSE f.position END THEN 'applied'
                ELSE 'pending' END)
            FROM @schema@.projections p
            JOIN @schema@.standings f ON f.name = 'projection#' || p.name
            LEFT JOIN @schema@.skipped skip ON skip.projection = p.name AND skip.position = e.position
            LEFT JOIN LATERAL (SELECT fault FROM unnest(ARRAY[p.state -> 'fault', p.state -> 'rebuild' -> 'fault']) fault
                               WHERE fault ->> 'id' = _id LIMIT 1) stuck ON true
            WHERE p.state -> 'event_types' ? e.event_type ORDER BY p.name));
END $$;

-- What a pending entry waits for.
CREATE FUNCTION @schema@.obstacle(relay @schema@.relays, _position bigint, _topic text, deliver_at timestamptz)
RETURNS json LANGUAGE plpgsql STABLE @by_index@ AS $$
DECLARE
    own   @schema@.held := (SELECT h FROM @schema@.held h WHERE position = _position AND follower = relay.name);
    first @schema@.held := (SELECT h FROM @schema@.held h WHERE follower = relay.name AND key = own.key ORDER BY turn LIMIT 1);
BEGIN
    RETURN CASE
        WHEN deliver_at IS NOT NULL THEN json_build_object('what', 'its_time', 'at', deliver_at)
        WHEN first.position <> _position THEN json_build_object(
            'what', 'earlier_entry', 'id', (SELECT id FROM @schema@.entries WHERE seq = first.seq),
            'is_dead', first.dead, 'error', first.last_error)
        WHEN NOT relay.leased THEN json_build_object('what', 'running_replica')
        ELSE coalesce(
            (SELECT json_build_object('what', 'its_topic', 'reason', reason) FROM @schema@.waiting_topics
             WHERE follower = relay.name AND topic = _topic),
            CASE WHEN own.due_at IS NOT NULL THEN json_build_object('what', 'next_attempt', 'at', own.due_at) END,
            json_build_object('what', 'backlog', 'entries', greatest(
                0, coalesce(_position - 1, (SELECT last_position FROM @schema@.head)) - relay.position))) END;
END $$;

CREATE FUNCTION @schema@.op_checkup(args jsonb) RETURNS json LANGUAGE sql STABLE AS $$
    SELECT json_build_object(
        'role', current_user,
        'is_standby', pg_is_in_recovery(),
        'unsafe_settings', ARRAY(SELECT name FROM unnest('{fsync,synchronous_commit}'::text[]) name
                                 WHERE current_setting(name) = 'off'),
        'may_write', has_table_privilege('@schema@.entries', 'INSERT'),
        'may_follow', has_table_privilege('@schema@.cuts', 'INSERT') AND has_table_privilege('@schema@.entries', 'DELETE'),
        'may_operate', has_table_privilege('@schema@.held', 'UPDATE') AND has_table_privilege('@schema@.projections', 'UPDATE'),
        -- A role sees only its own sessions' times, unless it has pg_read_all_stats.
        'long_transactions', ARRAY(
            SELECT json_build_object('pid', pid, 'role', usename, 'application', application_name,
                                     'seconds', @schema@.age_of(xact_start))
            FROM pg_stat_activity
            WHERE datname = current_database() AND backend_type = 'client backend' AND pid <> pg_backend_pid()
              AND coalesce(backend_xid, backend_xmin) IS NOT NULL
              AND @schema@.age_of(xact_start) >= (args ->> 'long_seconds')::float8
            ORDER BY xact_start LIMIT 5),
        'sees_all_sessions', pg_has_role('pg_read_all_stats', 'USAGE'))
$$;

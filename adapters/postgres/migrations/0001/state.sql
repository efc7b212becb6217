-- The standing of each relay and group. Before any has run, `default` stands in, at the beginning.
CREATE VIEW @schema@.relays AS
SELECT name, began_after, position, claimed, lease_until > statement_timestamp() AS leased, topics,
       @schema@.wildcards(topics) AS pattern
FROM @schema@.standings WHERE kind <> 'projection'
UNION ALL
SELECT 'default', 0, 0, 0, false, NULL, NULL
WHERE NOT EXISTS (SELECT FROM @schema@.followers WHERE kind <> 'projection');

-- Where the entry at a position stands with a relay. The position is NULL before the entry's cut.
CREATE FUNCTION @schema@.state_of(relay @schema@.relays, _position bigint, _topic text)
RETURNS TABLE (state text, outcome text, attempts integer, last_error text, next_attempt_at timestamptz)
LANGUAGE sql STABLE AS $$
    SELECT state,
           CASE WHEN state = 'published' THEN coalesce(
               outcome, CASE WHEN _position <= relay.began_after THEN 'skipped' ELSE 'confirmed' END) END,
           coalesce(attempts, 0), coalesce(last_error, CASE WHEN state = 'pending' THEN reason END), due_at
    FROM (
        SELECT CASE WHEN h.dead THEN 'dead'
                    WHEN h.position IS NOT NULL THEN 'pending'
                    WHEN o.outcome IS NOT NULL THEN 'published'
                    WHEN _position > w.position THEN 'pending'
                    WHEN _position <= relay.position THEN 'published'
                    WHEN _position <= relay.claimed AND relay.leased THEN 'claiming'
                    ELSE 'pending' END AS state,
               o.outcome, h.attempts, h.last_error, h.due_at, w.reason
        FROM (SELECT) entry
        LEFT JOIN (SELECT * FROM @schema@.held
                   WHERE position = _position AND follower = relay.name LIMIT 1) h ON true
        LEFT JOIN (SELECT * FROM @schema@.outcomes
                   WHERE positions @> _position AND follower = relay.name LIMIT 1) o ON true
        LEFT JOIN (SELECT * FROM @schema@.waiting_topics
                   WHERE follower = relay.name AND topic = _topic LIMIT 1) w ON true
    ) standing
$$;

-- A function, so that the view finds each entry's cut by index whatever the statistics say.
CREATE FUNCTION @schema@.position_of(_seq bigint) RETURNS bigint
LANGUAGE plpgsql STABLE COST 10 @by_index@ AS $$
BEGIN
    RETURN (SELECT _seq + r.shift FROM @schema@.cuts c, @schema@.runs(c.first_position, c.seqs) r
            WHERE c.seqs @> _seq AND r.run @> _seq LIMIT 1);
END $$;

-- One row for each entry and each relay or group that takes it. One that is not due yet is pending.
CREATE VIEW @schema@.outbox AS
SELECT e.id, s.state, s.outcome, r.name AS relay, p.position, e.event_type, e.version, e.topic,
       e.key AS aggregate_id, e.aggregate_type, s.attempts, s.last_error, s.next_attempt_at,
       e.occurred_at, e.created_at, e.metadata, e.principal, e.observability, e.payload, e.content_type,
       e.ingested
FROM @schema@.entries e,
     @schema@.relays r,
     LATERAL (SELECT @schema@.position_of(e.seq) AS position OFFSET 0) p,
     @schema@.state_of(r, p.position, e.topic) s
WHERE @schema@.takes(r.topics, r.pattern, e.topic)
UNION ALL
SELECT e.id, 'pending', NULL, r.name, NULL, e.event_type, e.version, e.topic,
       e.key, e.aggregate_type, 0, e.last_error, e.deliver_at,
       e.occurred_at, e.created_at, e.metadata, e.principal, e.observability, e.payload, e.content_type,
       false
FROM @schema@.scheduled e, @schema@.relays r
WHERE @schema@.takes(r.topics, r.pattern, e.topic);

-- Draws a seq, unless the sequence has gone back: no cut would ever find that entry.
CREATE FUNCTION @schema@.checked_draw() RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    mark  bigint := (SELECT high_water FROM @schema@.head);
    drawn bigint := nextval('@schema@.entries_seq');
BEGIN
    IF drawn <= mark THEN
        RAISE 'the journal''s sequence has gone back, as after a move by logical replication'
        USING ERRCODE = 'SO002', HINT = format(
            'Run: SELECT setval(%L, greatest(%s, max(seq))) FROM %s',
            '@schema@.entries_seq', mark, '@schema@.entries');
    END IF;
    RETURN drawn;
END $$;

-- Marked IMMUTABLE so that it runs when a statement is planned, and not each time that it runs.
CREATE FUNCTION @schema@.high_water_when_planned() RETURNS bigint LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN (SELECT high_water FROM @schema@.head);
END $$;

-- The first seq of a write; a view, so that it is part of the insert's plan.
--
-- Reading the head for each write would cost a twentieth of a small transaction, so two cheaper marks
-- stand in for it. The plan's catches a move to another server, where every plan is new. The
-- sequence's catches a `setval` on this one. Cuts assume that a transaction has its id before its seq.
CREATE VIEW @schema@.draw AS
SELECT CASE WHEN pg_current_xact_id() IS NOT NULL THEN
           CASE WHEN greatest(@schema@.high_water_when_planned(), pg_sequence_last_value('@schema@.high_water_seq'))
                     < nextval('@schema@.entries_seq')
                THEN currval('@schema@.entries_seq') ELSE @schema@.checked_draw() END
       END AS seq;

-- The library's way in. It trusts its arguments, which an `Entry` has validated; SQL uses emit().
CREATE FUNCTION @schema@.append(
    _id text, _event_type text, _topic text, _key text, _aggregate_type text, _metadata json,
    _principal json, _observability json, _occurred_at timestamptz, _created_at timestamptz,
    _version integer, _payload bytea
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO @schema@.entries (
        seq, id, event_type, topic, key, aggregate_type, metadata, principal, observability,
        occurred_at, created_at, version, payload)
    VALUES (
        (TABLE @schema@.draw), _id, _event_type, _topic, _key, _aggregate_type, _metadata,
        _principal, _observability, _occurred_at, _created_at, _version, _payload);
END $$;

-- The same for a batch, with one array per column.
CREATE FUNCTION @schema@.append_all(
    text[], text[], text[], text[], text[], json[], json[], json[], timestamptz[], timestamptz[],
    integer[], bytea[]
) RETURNS void LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    first_seq bigint := (TABLE @schema@.draw);
BEGIN
    INSERT INTO @schema@.entries (
        seq, id, event_type, topic, key, aggregate_type, metadata, principal, observability,
        occurred_at, created_at, version, payload)
    SELECT CASE n WHEN 1 THEN first_seq ELSE nextval('@schema@.entries_seq') END,
           id, event_type, topic, key, aggregate_type, metadata, principal, observability,
           occurred_at, created_at, version, payload
    FROM unnest($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12)
         WITH ORDINALITY AS entry(id, event_type, topic, key, aggregate_type, metadata, principal,
                                  observability, occurred_at, created_at, version, payload, n)
    ORDER BY n;
END $$;

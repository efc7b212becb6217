CREATE FUNCTION @schema@.sequence_went_back(mark bigint) RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    RAISE 'the journal''s sequence has gone back, as after a move by logical replication'
    USING ERRCODE = 'SO002', HINT = format(
        'Run: SELECT setval(%L, greatest(%s, max(seq))) FROM %s',
        '@schema@.entries_seq', mark, '@schema@.entries');
END $$;

-- Draws the first seq of a write; a view, because it then runs in the plan of the insert. Cuts
-- assume that a transaction has its id before it has a seq.
CREATE VIEW @schema@.draw AS
SELECT CASE WHEN pg_current_xact_id() IS NOT NULL THEN
           CASE WHEN nextval('@schema@.entries_seq') > high_water THEN currval('@schema@.entries_seq')
                ELSE @schema@.sequence_went_back(high_water) END
       END AS seq
FROM @schema@.cuts ORDER BY last_position DESC LIMIT 1;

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

-- A shadow is a table of the same name in a schema of its own. During a rebuild that schema leads
-- the search path, so the handlers' SQL needs no change.
CREATE FUNCTION @schema@.shadow_schema(projection text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT 'sendoff_shadow_' || left(encode(sha256(convert_to('@schema@.' || projection, 'UTF8')), 'hex'), 24)
$$;

CREATE FUNCTION @schema@.prepare_batch(projection text, ttl float8, shadow boolean) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    -- So that a frozen owner's locks are gone when its lease is.
    PERFORM set_config('idle_in_transaction_session_timeout', least(ttl * 900, 2e9)::integer::text, true);
    IF shadow THEN
        PERFORM set_config('sendoff.shadow', 'on', true), set_config('search_path', concat_ws(
            ', ', @schema@.shadow_schema(projection), nullif(current_setting('search_path'), '')), true);
    END IF;
END $$;

-- An emit, or during a shadow rebuild a write to any other table, would be made twice: once live,
-- and once by the rebuild.
CREATE FUNCTION @schema@.check_rebuild_writes(projection text) RETURNS void LANGUAGE sql AS $$
    SELECT @schema@.refuse_projection(projection, CASE
        WHEN c.oid IN ('@schema@.entries'::regclass, '@schema@.scheduled'::regclass)
        THEN 'emits events, which a rebuild would emit again; move that to a consumer'
        ELSE format('writes to %s.%s, outside its shadow; name its table without a schema, or rebuild it in place',
                    n.nspname, c.relname) END)
    FROM pg_locks l JOIN pg_class c ON c.oid = l.relation JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE l.pid = pg_backend_pid() AND l.mode = 'RowExclusiveLock'
      AND (c.oid IN ('@schema@.entries'::regclass, '@schema@.scheduled'::regclass)
           OR current_setting('sendoff.shadow', true) = 'on'
              AND c.relkind IN ('r', 'p', 'f') AND c.relpersistence <> 't'
              AND n.nspname <> @schema@.shadow_schema(projection) AND c.oid <> '@schema@.skipped'::regclass)
$$;

CREATE FUNCTION @schema@.has_rows(relation regclass, condition text, OUT found_any boolean)
LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format('SELECT EXISTS (SELECT FROM %s WHERE %s)', relation, condition) INTO found_any;
END $$;

CREATE FUNCTION @schema@.live_table(projection text, name text) RETURNS regclass LANGUAGE plpgsql AS $$
DECLARE
    live regclass;
BEGIN
    SELECT c.oid INTO live
    FROM unnest(current_schemas(false)) WITH ORDINALITY path(nspname, place)
    JOIN pg_namespace n USING (nspname) JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = name
    WHERE n.nspname <> @schema@.shadow_schema(projection) ORDER BY place LIMIT 1;
    IF live IS NULL THEN
        PERFORM @schema@.refuse_projection(projection, format(
            'has no table `%s`; create it with `Projection::migrate`', name));
    END IF;
    RETURN live;
END $$;

CREATE FUNCTION @schema@.clear_table(live regclass, tenant_column text, tenant text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    -- Not TRUNCATE, which would block readers, and show an empty table to older snapshots.
    IF tenant IS NULL THEN
        EXECUTE format('DELETE FROM %s', live);
    ELSE
        EXECUTE format('DELETE FROM %s WHERE %I = %L', live, tenant_column, tenant);
    END IF;
END $$;

CREATE FUNCTION @schema@.drop_shadow(projection text) RETURNS void
LANGUAGE plpgsql SET client_min_messages = warning AS $$
BEGIN
    EXECUTE format('DROP SCHEMA IF EXISTS %I CASCADE', @schema@.shadow_schema(projection));
END $$;

CREATE FUNCTION @schema@.create_shadow(projection text, name text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    live     regclass := @schema@.live_table(projection, name);
    obstacle text;
BEGIN
    SELECT CASE
        WHEN NOT pg_has_role(relowner, 'USAGE') THEN format('the role %I does not own the table', current_user)
        WHEN NOT has_database_privilege(current_database(), 'CREATE')
            THEN format('the role %I may not create a schema for the shadow', current_user)
        WHEN relkind NOT IN ('r', 'p') THEN 'it is not a table'
        WHEN relforcerowsecurity THEN 'the table forces row security'
        WHEN EXISTS (SELECT FROM pg_constraint WHERE confrelid = live) THEN 'a foreign key refers to the table'
        WHEN EXISTS (SELECT FROM pg_trigger WHERE tgrelid = live AND NOT tgisinternal) THEN 'the table has a trigger'
        WHEN EXISTS (SELECT FROM pg_attribute WHERE attrelid = live AND attidentity <> '')
            THEN 'the table has an identity column'
    END INTO obstacle FROM pg_class WHERE oid = live;
    IF obstacle IS NOT NULL THEN
        PERFORM @schema@.refuse_projection(projection, format(
            'cannot be rebuilt in a shadow: %s; change that, or run it async and rebuild it in place', obstacle));
    END IF;
    PERFORM @schema@.drop_shadow(projection);
    EXECUTE format('CREATE SCHEMA %1$I; CREATE TABLE %1$I.%2$I (LIKE %3$s INCLUDING ALL)',
                   @schema@.shadow_schema(projection), name, live);
END $$;

-- The rows move rather than the table, so its grants, indexes and views stay, and a reader with an
-- older snapshot still sees the whole old model.
CREATE FUNCTION @schema@.swap_shadow(projection text, name text, tenant_column text, tenant text)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    live    regclass := @schema@.live_table(projection, name);
    shadow  regclass := to_regclass(format('%I.%I', @schema@.shadow_schema(projection), name));
    columns text;
BEGIN
    IF shadow IS NULL THEN
        PERFORM @schema@.refuse_projection(projection, 'has lost its shadow; rebuild it again');
    END IF;
    PERFORM @schema@.check_rebuild_writes(projection);
    PERFORM set_config('sendoff.shadow', 'off', true);
    IF tenant IS NOT NULL THEN
        IF @schema@.has_rows(shadow, format('%I IS DISTINCT FROM %L', tenant_column, tenant))
           OR NOT @schema@.has_rows(shadow, 'true')
              AND @schema@.has_rows(live, format('%I = %L', tenant_column, tenant)) THEN
            PERFORM @schema@.refuse_projection(
                projection, 'has rows whose tenant is not that of their entries; rebuild it for all tenants');
        END IF;
    END IF;
    SELECT string_agg(quote_ident(attname), ', ') INTO columns FROM pg_attribute
    WHERE attrelid = shadow AND attnum > 0 AND NOT attisdropped AND attgenerated = '';
    PERFORM @schema@.clear_table(live, tenant_column, tenant);
    EXECUTE format('INSERT INTO %1$s (%2$s) SELECT %2$s FROM %3$s', live, columns, shadow);
    PERFORM @schema@.drop_shadow(projection);
EXCEPTION WHEN integrity_constraint_violation OR undefined_column THEN
    PERFORM @schema@.refuse_projection(projection, 'has a rebuilt model that its table refuses: ' || SQLERRM);
END $$;

-- The transactions that have emitted and are still open.
CREATE VIEW @schema@.open_writers AS
SELECT virtualtransaction FROM pg_locks
WHERE relation = '@schema@.entries'::regclass AND mode = 'RowExclusiveLock' AND granted
  AND database = (SELECT oid FROM pg_database WHERE datname = current_database());

-- New writers queue behind this while it waits, so it waits only briefly, and not at all for a
-- transaction that looks slow. Cuts go on.
CREATE FUNCTION @schema@.lock_out_writers() RETURNS void LANGUAGE plpgsql SET lock_timeout = '500ms' AS $$
DECLARE
    earlier text[] := ARRAY(TABLE @schema@.open_writers);
BEGIN
    IF earlier <> '{}' THEN
        PERFORM pg_sleep(0.25);
    END IF;
    IF earlier && ARRAY(TABLE @schema@.open_writers) THEN
        RAISE lock_not_available;
    END IF;
    -- In the order in which pruning takes them.
    PERFORM @schema@.lock_retention();
    LOCK TABLE @schema@.entries IN SHARE MODE;
EXCEPTION WHEN lock_not_available THEN
    RAISE 'the rebuild waits for a long transaction that has emitted' USING ERRCODE = 'lock_not_available';
END $$;
